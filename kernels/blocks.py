"""What a layer computes, written once for every back end, for tensor parallelism and for the reference.

A layer is a mixer, through which tokens see each other, and then a feed-forward. Each is the body of a
residual block. A body is a function of `Operations`, and holds its weights: first as the checkpoint stores
them, and after `pack` in a back end's own form.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from radixserve.kernels.interface import (
    AttentionSpec,
    Backend,
    HeadNorms,
    LayerCache,
    LayerStack,
    Matrix,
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
    def spec(self) -> AttentionSpec:
        """What it keeps in the cache."""

    def __call__(self, ops: Operations, x: Value, cache: LayerCache) -> Value: ...


@dataclass(frozen=True)
class Attention:
    spec: AttentionSpec
    qkv: Matrix
    output: Matrix
    norms: HeadNorms | None = None

    def __call__(self, ops: Operations, x: Value, cache: LayerCache) -> Value:
        attended = ops.attend(ops.linear(x, self.qkv), self.spec, cache, self.norms)
        return ops.linear(attended, self.output)


@dataclass(frozen=True)
class GatedMLP:
    gate_up: Matrix
    down: Matrix

    def __call__(self, ops: Operations, x: Value) -> Value:
        return ops.linear(ops.linear(x, self.gate_up), self.down)


@dataclass(frozen=True)
class Residual(Generic[Body]):
    """x += scale * output_norm(body(norm(x))), skipping the norms that are None."""

    norm: Norm | None
    body: Body
    output_norm: Norm | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class Layer:
    mixer: Residual[Mixer]
    feed_forward: Residual[FeedForward]


def run_layers(
    layers: Sequence[Layer],
    caches: Sequence[LayerCache],
    sum_over_ranks: SumOverRanks | None,
    ops: Operations,
    hidden: Value,
    normed: Value | None,
) -> Value:
    def add(block: Residual[object], update: Value, next_norm: Norm | None) -> tuple[Value, Value]:
        if sum_over_ranks:
            update = ops.call(sum_over_ranks, update)
        return ops.add_and_norm(hidden, update, block.scale, block.output_norm, next_norm)

    if normed is None:
        normed = ops.rms_norm(hidden, layers[0].mixer.norm) if layers[0].mixer.norm else hidden
    for layer, cache, following in zip(layers, caches, [*layers[1:], None], strict=True):
        hidden = hidden if following else ops.select(hidden)
        hidden, normed = add(layer.mixer, layer.mixer.body(ops, normed, cache), layer.feed_forward.norm)
        update = layer.feed_forward.body(ops, normed)
        hidden, normed = add(layer.feed_forward, update, following.mixer.norm if following else None)
    return hidden


def stack(
    backend: Backend,
    layers: Sequence[Layer],
    caches: Sequence[LayerCache],
    sum_over_ranks: SumOverRanks | None = None,
) -> LayerStack:
    """Bind packed layers, whose mixers have one shape, to their caches."""
    return backend.fuse(partial(run_layers, layers, caches, sum_over_ranks))


def pack(part: Any, backend: Backend, quantization: Quantization | None = None) -> Any:
    """Copy a layer or a part of one to the device, keeping no reference to the checkpoint's tensors."""
    if hasattr(part, "pack"):
        return part.pack(backend, quantization)
    if isinstance(part, Projection):
        return backend.pack_matrix(part, quantization)
    if isinstance(part, Tensor):
        return part.to(backend.device, torch.float32, copy=True).contiguous()
    if is_dataclass(part) and not isinstance(part, AttentionSpec | type):  # layers share their RoPE table
        return replace(part, **{name: pack(each, backend, quantization) for name, each in vars(part).items()})
    return part


def count_bytes(part: Any) -> int:
    """Of the tensors in a layer that isn't packed yet."""
    if isinstance(part, Tensor):
        return part.nbytes
    members = vars(part).values() if is_dataclass(part) else part if isinstance(part, tuple) else ()
    return sum(map(count_bytes, members))
