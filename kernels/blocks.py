"""What a layer computes, written once for every back end, for tensor parallelism and for the reference.

A layer is a run of residual blocks: as a rule a mixer, through which tokens see each other, and then a
feed-forward. A block's body is a function of `Operations`, and holds its weights: first as the checkpoint
stores them, and after `pack` in a back end's own form.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from radixserve.kernels.formats.rows import MatrixRows
from radixserve.kernels.interface import (
    AttentionSpec,
    Backend,
    HeadNorms,
    LayerCache,
    LayerStack,
    Matrix,
    MixerSpec,
    Norm,
    Operations,
    Projection,
    Quantization,
    Value,
)

Body = TypeVar("Body", covariant=True)
FeedForward = Callable[[Operations, Value], Value]
SumOverRanks = Callable[[Tensor], Tensor]


class Mixer(Protocol):
    @property
    def spec(self) -> MixerSpec:
        """What it keeps in the cache."""

    def __call__(self, ops: Operations, x: Value, cache: LayerCache) -> Value: ...


@dataclass(frozen=True)
class Attention:
    spec: AttentionSpec
    qkv: Matrix
    output: Matrix
    norms: HeadNorms | None = None
    sinks: Tensor | None = None

    def __call__(self, ops: Operations, x: Value, cache: LayerCache) -> Value:
        attended = ops.attend(ops.linear(x, self.qkv), self.spec, cache, self.norms, self.sinks)
        return ops.linear(attended, self.output)


@dataclass(frozen=True)
class CrossAttention:
    """Attention to an encoder's output, whose keys and values `store` has put in the cache."""

    spec: AttentionSpec  # which `shares_kv`
    query: Matrix
    key_value: Matrix
    output: Matrix

    def __call__(self, ops: Operations, x: Value, cache: LayerCache) -> Value:
        return ops.linear(ops.attend(ops.linear(x, self.query), self.spec, cache, None), self.output)

    def store(self, ops: Operations, encoded: Value, cache: LayerCache) -> Value:
        """Once no row is selected nothing attends, so the keys can stand in for queries."""
        key_value, spec = ops.linear(encoded, self.key_value), replace(self.spec, shares_kv=False)
        queries = ops.columns(key_value, 0, spec.qkv_widths[0])
        return ops.attend(ops.join(queries, key_value), spec, cache, None)


@dataclass(frozen=True)
class GatedMLP:
    gate_up: Matrix
    down: Matrix

    def __call__(self, ops: Operations, x: Value) -> Value:
        return ops.linear(ops.linear(x, self.gate_up), self.down)


@dataclass(frozen=True)
class PerLayerInput:
    """The hidden state gates this layer's columns of the per-layer embeddings."""

    start: int
    stop: int
    gate: Matrix
    activation: Any  # a `Gate`
    output: Matrix
    is_whole = True

    def __call__(self, ops: Operations, x: Value, per_layer: Value) -> Value:
        own = ops.columns(per_layer, self.start, self.stop)
        return ops.linear(ops.gate(own, ops.linear(x, self.gate), self.activation), self.output)


class Identity:
    """Its block multiplies the hidden state by 1 + scale."""

    is_whole = True

    def __call__(self, ops: Operations, x: Value) -> Value:
        return x


@dataclass(frozen=True)
class Residual(Generic[Body]):
    """x = sum_norm(x + scale * output_norm(body(norm(x)))), skipping the norms that are None."""

    norm: Norm | None
    body: Body
    output_norm: Norm | None = None
    scale: float = 1.0
    sum_norm: Norm | None = None

    @property
    def is_mixer(self) -> bool:
        return hasattr(self.body, "spec")

    @property
    def is_whole(self) -> bool:
        """Whether every rank gets the body's whole result, and not a part of a sum."""
        return getattr(self.body, "is_whole", False)


class Layer(tuple[Residual[Any], ...]):
    def __new__(cls, *blocks: Residual[Mixer | FeedForward | PerLayerInput]) -> "Layer":
        return super().__new__(cls, blocks)


def mixer_specs(layers: Sequence[Layer]) -> list[MixerSpec]:
    return [block.body.spec for layer in layers for block in layer if block.is_mixer]


def run_layers(
    layers: Sequence[Layer],
    caches: Sequence[LayerCache],
    sum_over_ranks: SumOverRanks | None,
    ops: Operations,
    hidden: Value,
    normed: Value | None,
) -> Value:
    """Once the last mixer has seen every token, only the rows that the call asked for go on.

    Layers with a `PerLayerInput` are given the per-layer embeddings as `normed`, and keep every row.
    """
    blocks = [block for layer in layers for block in layer]
    bound: dict[int, Any] = dict(
        zip((index for index, block in enumerate(blocks) if block.is_mixer), caches, strict=True)
    )
    last = max(bound, default=-1)
    if takers := [index for index, block in enumerate(blocks) if isinstance(block.body, PerLayerInput)]:
        bound, normed = bound | dict.fromkeys(takers, normed), None
    attends_last = last >= 0 and isinstance(blocks[last].body.spec, AttentionSpec)
    if not bound:
        hidden = ops.select(hidden)
    for index, (block, following) in enumerate(zip(blocks, [*blocks[1:], None], strict=True)):
        if normed is None:
            normed = ops.normalize(hidden, block.norm) if block.norm else hidden
        if index == last and attends_last:
            hidden = ops.select(hidden)
        update = block.body(ops, normed, bound[index]) if index in bound else block.body(ops, normed)
        if sum_over_ranks and not block.is_whole:
            update = ops.call(sum_over_ranks, update)
        next_norm = following.norm if following and not block.sum_norm else None
        hidden, normed = ops.add_and_norm(hidden, update, block.scale, block.output_norm, next_norm)
        if block.sum_norm:
            hidden, normed = ops.normalize_hidden(hidden, block.sum_norm), None
        if index == last and not attends_last:
            hidden, normed = ops.select(hidden), None
    return hidden


def stack(
    backend: Backend,
    layers: Sequence[Layer],
    caches: Sequence[LayerCache],
    sum_over_ranks: SumOverRanks | None = None,
) -> LayerStack:
    """Bind packed layers to a cache for each of their mixers."""
    return backend.fuse(partial(run_layers, layers, caches, sum_over_ranks))


def pack(part: Any, backend: Backend, quantization: Quantization | None = None) -> Any:
    """Copy a layer or a part of one to the device, keeping no reference to the checkpoint's tensors."""
    if hasattr(part, "pack"):
        return part.pack(backend, quantization)
    if isinstance(part, Layer):
        return Layer(*(pack(block, backend, quantization) for block in part))
    if isinstance(part, Projection):
        return backend.pack_matrix(part, quantization)
    if isinstance(part, Tensor):
        return part.to(backend.device, torch.float32, copy=True).contiguous()
    if is_dataclass(part) and not isinstance(part, AttentionSpec | type):  # layers share their RoPE table
        return replace(part, **{name: pack(each, backend, quantization) for name, each in vars(part).items()})
    return part


def count_bytes(part: Any) -> int:
    """Of the tensors in a layer that isn't packed yet."""
    if isinstance(part, Tensor | MatrixRows):
        return part.nbytes
    members = vars(part).values() if is_dataclass(part) else part if isinstance(part, tuple) else ()
    return sum(map(count_bytes, members))
