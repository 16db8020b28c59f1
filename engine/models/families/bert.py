"""BERT, and the encoders that differ from it in names and positions."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from radixserve.engine.models.families.encoders import EncoderFamily, Stack, bucketed_bias
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import Layer, Residual
from radixserve.kernels.interface import AttentionSpec, Norm, Projection


class Bert(EncoderFamily):
    body, embeddings, eps_key = "bert", "embeddings.word_embeddings.weight", "layer_norm_eps"
    unused: tuple[str, ...] = ("pooler.", "cls.", "lm_head.", "vocab_")
    follows: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "hidden_act": ("gelu",),
        "activation": ("gelu",),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
    }
    layers, width_key = "encoder.layer", "intermediate_size"
    attention_modules: Sequence[str] = ("self.query", "self.key", "self.value", "output.dense")
    mlp_modules = "intermediate.dense", "output.dense"
    norm_modules = "attention.output.LayerNorm", "output.LayerNorm"

    def encoder(self, tensors: Tensors, max_positions: int, device: torch.device) -> Stack:
        config, tables = self.config, tensors.at("embeddings")
        spec, size = self.encoder_spec(tensors, max_positions, device), config.hidden_size
        num_types = getattr(config, "type_vocab_size", 0) if "token_type_embeddings.weight" in tables else 0
        return Stack(
            (self.layer(tensors.at(f"{self.layers}.{i}"), i, spec) for i in range(config.num_hidden_layers)),
            tables.take("position_embeddings.weight", config.max_position_embeddings, size),
            tables.take("token_type_embeddings.weight", num_types, size) if num_types else None,
            self.layer_norm(tables, "LayerNorm"),
        )

    def encoder_spec(self, tensors: Tensors, max_positions: int, device: torch.device) -> AttentionSpec:
        return self.spec(bidirectional=True)

    def layer(self, tensors: Tensors, index: int, spec: Any) -> Layer:
        sizes, (up, down) = (self.config.hidden_size, getattr(self.config, self.width_key)), self.mlp_modules
        first, second = (self.layer_norm(tensors, module) for module in self.norm_modules)
        return Layer(
            Residual(
                None, self.attention(tensors.at("attention"), spec, self.attention_modules), sum_norm=first
            ),
            Residual(None, tensors.gated_mlp(*sizes, "gelu", [up], down), sum_norm=second),
        )

    def classifier(self, whole: Tensors, body: Tensors) -> Sequence[Projection | Norm]:
        return self.dense(body, "pooler.dense", "tanh"), self.labels(whole, "classifier")


class DistilBert(Bert):
    body, default_eps, layers, width_key = "distilbert", 1e-12, "transformer.layer", "hidden_dim"
    attention_modules = "q_lin", "k_lin", "v_lin", "out_lin"
    mlp_modules = "ffn.lin1", "ffn.lin2"
    norm_modules = "sa_layer_norm", "output_layer_norm"

    def classifier(self, whole: Tensors, body: Tensors) -> Sequence[Projection | Norm]:
        return self.dense(whole, "pre_classifier", "relu"), self.labels(whole, "classifier")


class Roberta(Bert):
    """And XLM-R. Positions count on from the id of the padding token, which takes none itself."""

    body = "roberta"

    @property
    def padding_id(self) -> int:
        return int(self.config.pad_token_id)

    @property
    def max_positions(self) -> int:
        return super().max_positions - self.padding_id - 1

    def position_ids(self, token_ids: Sequence[int]) -> NDArray[Any]:
        counts = np.not_equal(token_ids, self.padding_id)
        return np.asarray(counts.cumsum() * counts + self.padding_id)

    def classifier(self, whole: Tensors, body: Tensors) -> Sequence[Projection | Norm]:
        return self.dense(whole, "classifier.dense", "tanh"), self.labels(whole, "classifier.out_proj")


class MPNet(Roberta):
    body, padding_id = "mpnet", 1
    follows: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "hidden_act": ("gelu",),
        "relative_attention_num_buckets": (32,),
    }
    attention_modules = "attn.q", "attn.k", "attn.v", "attn.o"
    norm_modules = "attention.LayerNorm", "output.LayerNorm"

    def encoder_spec(self, tensors: Tensors, max_positions: int, device: torch.device) -> AttentionSpec:
        table = tensors.take("encoder.relative_attention_bias.weight", 32, self.config.num_attention_heads)
        bias = bucketed_bias(table, max_positions, 128, bidirectional=True)
        return self.spec(bidirectional=True, position_bias=bias.to(device))
