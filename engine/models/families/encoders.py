"""What the engine asks of a family that has an encoder, alone or with a decoder."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixserve.engine.models.families.base import Family
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import Attention, CrossAttention, Layer
from radixserve.kernels.interface import Activation, AttentionSpec, MixerSpec, Norm, Projection


@dataclass(frozen=True)
class Stack:
    """An encoder or a decoder, from its tokens' embeddings to its output. Layers are read one by one."""

    layers: Iterable[Layer]
    positions: Tensor | None = None  # a table of embeddings, like the next
    token_types: Tensor | None = None
    input_norm: Norm | None = None
    output_norm: Norm | None = None


class EncoderFamily(Family):
    """Its tensors are named as in a checkpoint without a head."""

    body = ""  # the module that a checkpoint with a head keeps the rest in
    unused: tuple[str, ...] = ()  # the starts of the names of tensors that only other heads need
    default_eps = 1e-5  # if the config has no `eps_key`
    classifier_pooling = "cls"

    def find_activation(self) -> Activation:
        return "gelu"

    @abstractmethod
    def encoder(self, tensors: Tensors, max_positions: int, device: torch.device) -> Stack: ...

    def classifier(self, whole: Tensors, body: Tensors) -> Sequence[Projection | Norm]:
        """What takes the pooled state to the logits of the labels."""
        raise NotImplementedError

    @property
    def max_positions(self) -> int:
        return int(self.config.max_position_embeddings)

    def position_ids(self, token_ids: Sequence[int]) -> NDArray[Any]:
        return np.arange(len(token_ids))

    def body_of(self, whole: Tensors) -> Tensors:
        return whole.at(self.body) if self.body and f"{self.body}.{self.embeddings}" in whole else whole

    def spec(self, **fields: Any) -> AttentionSpec:
        heads = self.config.num_attention_heads
        return AttentionSpec(heads, heads, self.head_dim, self.score_scale, **fields)

    def mixer_specs(self, context_length: int, device: torch.device) -> list[MixerSpec]:
        """An encoder keeps no KV, so its layers take turns with one layer's pages."""
        return [self.spec()]

    def layer_norm(self, tensors: Tensors, module: str) -> Norm:
        size = self.config.hidden_size
        weight, bias = ("gamma", "beta") if f"{module}.gamma" in tensors else ("weight", "bias")
        shift = tensors.take(f"{module}.{bias}", size) if f"{module}.{bias}" in tensors else torch.zeros(size)
        return Norm(
            tensors.take(f"{module}.{weight}", size),
            getattr(self.config, self.eps_key, self.default_eps),
            shift,
        )

    def attention(self, tensors: Tensors, spec: AttentionSpec, modules: Sequence[str]) -> Attention:
        """The last of `modules` is the output's."""
        return tensors.attention(spec, self.config.hidden_size, modules[:-1], output=modules[-1])

    def dense(self, tensors: Tensors, module: str, activation: Activation) -> Projection:
        return tensors.projection([module], [self.config.hidden_size], self.config.hidden_size, activation)

    def labels(self, tensors: Tensors, module: str) -> Projection:
        return tensors.projection([module], [self.config.num_labels], self.config.hidden_size)


class EncoderDecoderFamily(EncoderFamily):
    head = "lm_head.weight"

    @abstractmethod
    def decoder(self, tensors: Tensors, max_positions: int, device: torch.device) -> Stack:
        """Each layer has attention, cross-attention and a feed-forward."""

    def stem(self, tensors: Tensors) -> Sequence[Projection]:
        """The convolutions of width 3 that turn audio features into the encoder's input."""
        return ()

    def logit_bias(self, whole: Tensors) -> Tensor | None:
        return None

    @property
    def num_decoder_layers(self) -> int:
        return int(self.config.decoder_layers)

    def limits(self, requested: int | None) -> tuple[int, int]:
        """The most tokens of the encoder and of the decoder, under the setting `max_model_len`."""
        return requested or self.max_positions, requested or self.max_positions

    def mixer_specs(self, context_length: int, device: torch.device) -> list[MixerSpec]:
        """A sequence's first pages hold the KV for cross-attention, and the rest the decoder's own."""
        return [self.spec()] * self.num_decoder_layers

    def cross_attention(self, tensors: Tensors, modules: Sequence[str]) -> CrossAttention:
        whole = self.attention(tensors, self.spec(), modules)
        (query, *rest), bias = whole.qkv.parts, whole.qkv.bias
        biases = (None, None) if bias is None else bias.tensor_split([len(query)])
        projections = Projection((query,), biases[0]), Projection(tuple(rest), biases[1])
        return CrossAttention(replace(whole.spec, shares_kv=True), *projections, whole.output)


def bucketed_bias(table: Tensor, max_positions: int, max_distance: int, bidirectional: bool) -> Tensor:
    """An `AttentionSpec.position_bias` from T5's table [buckets, heads].

    Of the buckets for one direction, half hold one distance each, and the rest grow logarithmically.
    """
    offsets, count = torch.arange(1 - max_positions, max_positions), len(table) // (1 + bidirectional)
    distances, exact = offsets.abs(), count // 2
    growth = (distances.clamp(min=1) / exact).log() / math.log(max_distance / exact) * (count - exact)
    buckets = torch.where(distances < exact, distances, (exact + growth.long()).clamp(max=count - 1))
    return table[buckets + (offsets > 0) * count * bidirectional].T.float().contiguous()
