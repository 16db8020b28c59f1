"""ModernBERT: RoPE, gated feed-forwards, and a window to both sides in most layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch

from radixserve.engine.models.families.encoders import EncoderFamily, Stack
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import Layer, Residual
from radixserve.kernels.interface import Norm, Projection


class ModernBert(EncoderFamily):
    body, embeddings, eps_key = "model", "embeddings.tok_embeddings.weight", "norm_eps"
    unused = "head.", "decoder."
    follows: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "hidden_activation": ("gelu",),
        "classifier_activation": ("gelu",),
        "mlp_bias": (False,),
    }

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.classifier_pooling = config.classifier_pooling

    def encoder(self, tensors: Tensors, max_positions: int, device: torch.device) -> Stack:
        types, reach = self.config.layer_types, self.config.local_attention // 2
        specs = {
            each: self.spec(bidirectional=True, rope=self.rope(each, max_positions, device))
            for each in set(types)
        }
        if local := specs.get("sliding_attention"):
            specs["sliding_attention"] = replace(local, window=reach + 1, lookahead=reach)
        return Stack(
            (self.layer(tensors.at(f"layers.{i}"), i, specs[each]) for i, each in enumerate(types)),
            input_norm=self.layer_norm(tensors, "embeddings.norm"),
            output_norm=self.layer_norm(tensors, "final_norm"),
        )

    def layer(self, tensors: Tensors, index: int, spec: Any) -> Layer:
        sizes = self.config.hidden_size, self.config.intermediate_size
        first = self.layer_norm(tensors, "attn_norm") if index else None
        return Layer(
            Residual(first, self.attention(tensors.at("attn"), spec, ["Wqkv", "Wo"])),
            Residual(
                self.layer_norm(tensors, "mlp_norm"),
                tensors.at("mlp").gated_mlp(*sizes, "geglu", ["Wi"], "Wo"),
            ),
        )

    def classifier(self, whole: Tensors, body: Tensors) -> Sequence[Projection | Norm]:
        hidden = self.dense(whole, "head.dense", "gelu"), self.layer_norm(whole, "head.norm")
        return *hidden, self.labels(whole, "classifier")
