"""The recurrent mixers: gated delta net, Mamba-2 and gated short convolution."""

from dataclasses import dataclass

import torch
from torch import Tensor

from radixserve.kernels.blocks import SumOverRanks
from radixserve.kernels.interface import (
    LayerCache,
    Matrix,
    Norm,
    Operations,
    Recurrence,
    RecurrentSpec,
    Value,
)


@dataclass(frozen=True)
class GroupNorm:
    """RMSNorm of each run of `size` elements."""

    norm: Norm
    size: int

    def __call__(self, ops: Operations, x: Value) -> Value:
        return ops.norm_groups(x, self.norm, self.size)


@dataclass(frozen=True)
class SplitNorm:
    """One rank's part of a `GroupNorm` whose groups are spread over several ranks."""

    norm: Norm
    size: int
    group: int
    num_groups: int
    sum_over_ranks: SumOverRanks | None

    def __call__(self, ops: Operations, x: Value) -> Value:
        return ops.call(self._normalize, x)

    def _normalize(self, x: Tensor) -> Tensor:
        assert self.sum_over_ranks is not None
        squares = x.new_zeros(len(x), self.num_groups, dtype=torch.float32)
        squares[:, self.group] = x.float().square().cumsum(1)[:, -1]  # a sum's order would follow the batch
        mean = self.sum_over_ranks(squares)[:, self.group, None] / self.size
        return (x / (mean + self.norm.eps).sqrt() * self.norm.weight).to(x.dtype)


@dataclass(frozen=True)
class LinearAttention:
    """A gated delta net or Mamba-2. The first normalizes its result and then gates it, the second after."""

    recurrence: Recurrence
    input: Matrix  # its parts are the gates, queries, keys, values, time steps and any learning rates
    norm: GroupNorm | SplitNorm
    output: Matrix

    @property
    def spec(self) -> RecurrentSpec:
        return self.recurrence.spec

    def __call__(self, ops: Operations, x: Value, cache: LayerCache) -> Value:
        projected, width = ops.linear(x, self.input), self.spec.output_width
        gates = ops.columns(projected, 0, width)
        mixed = ops.recur(
            ops.columns(projected, width, width + self.spec.input_width), self.recurrence, cache
        )
        if self.spec.delta_rule:
            return ops.linear(ops.gate(self.norm(ops, mixed), gates, "silu"), self.output)
        return ops.linear(self.norm(ops, ops.gate(mixed, gates, "silu")), self.output)


@dataclass(frozen=True)
class ShortConvolution:
    recurrence: Recurrence
    input: Matrix  # its parts are the gates before the convolution, those after it, and the values
    output: Matrix

    @property
    def spec(self) -> RecurrentSpec:
        return self.recurrence.spec

    def __call__(self, ops: Operations, x: Value, cache: LayerCache) -> Value:
        projected, width = ops.linear(x, self.input), self.spec.channels
        before, after, values = (ops.columns(projected, n * width, (n + 1) * width) for n in range(3))
        mixed = ops.recur(ops.gate(values, before, None), self.recurrence, cache)
        return ops.linear(ops.gate(mixed, after, None), self.output)
