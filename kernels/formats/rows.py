"""A stored matrix that is cut and reordered like a tensor, and read only as it is packed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from radixserve.kernels.formats.codes import (
    LONGEST_SPAN,
    SHORTEST_SPAN,
    CodeFormat,
    Codes,
    Factor,
    dequantize,
)
from radixserve.kernels.formats.quantize import GROUP_SIZE

_SLICE_WEIGHTS = 2**20  # widened at a time


@dataclass(frozen=True, eq=False)
class MatrixRows:
    """Some rows of a matrix, in any order, and a run of its inputs. Operations apply to the rows' numbers."""

    rows: Tensor  # [outputs], or [experts, outputs] for stacked matrices
    inputs: range

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.rows.shape, len(self.inputs)

    @property
    def nbytes(self) -> int:
        return 0

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Self:
        return self._with(self.rows[index])

    def __iter__(self) -> Iterator[Self]:
        return map(self._with, self.rows)

    def split(self, sizes: int | list[int], dim: int = 0) -> tuple[Self, ...]:
        return tuple(map(self._with, self.rows.split(sizes, dim)))

    def chunk(self, count: int, dim: int = 0) -> tuple[Self, ...]:
        return tuple(map(self._with, self.rows.chunk(count, dim)))

    def tensor_split(self, count: int, dim: int = 0) -> tuple[Self, ...]:
        if dim < self.rows.dim():
            return tuple(map(self._with, self.rows.tensor_split(count, dim)))
        runs = torch.arange(self.inputs.start, self.inputs.stop).tensor_split(count)
        return tuple(replace(self, inputs=range(int(run[0]), int(run[-1]) + 1)) for run in runs)

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        return self._with(self.rows.unflatten(dim, sizes))

    def flatten(self, first: int, last: int) -> Self:
        return self._with(self.rows.flatten(first, last))

    def _with(self, rows: Tensor) -> Self:
        return replace(self, rows=rows)


@dataclass(frozen=True, eq=False)
class Quantized(MatrixRows):
    stored_as: CodeFormat
    read_rows: Callable[[Tensor], Codes]  # whole, by their numbers
    order: Tensor | None = None  # the input that each stored column is for, if they are out of order

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        form: CodeFormat,
        read_rows: Callable[[Tensor], Codes],
        order: Tensor | None = None,
    ) -> "Quantized":
        return cls(
            torch.arange(math.prod(shape[:-1])).view(shape[:-1]), range(shape[-1]), form, read_rows, order
        )

    @property
    def nbytes(self) -> int:
        return round(math.prod(self.shape) * self.stored_as.bytes_per_weight)

    @property
    def format(self) -> CodeFormat | None:
        """That of `read`, or None if the kernels have none that holds these inputs."""
        start, form = self.inputs.start, self.stored_as
        factors = tuple(Factor(dtype, math.gcd(span, start, LONGEST_SPAN)) for dtype, span in form.factors)
        is_cut_out_of_order = self.order is not None and len(self.order) != len(self.inputs)
        if (
            is_cut_out_of_order
            or len(self.inputs) % GROUP_SIZE
            or min(f.span for f in factors) < SHORTEST_SPAN
        ):
            return None
        return replace(form, factors=factors)

    def read(self) -> Codes:
        (codes, factors), form = self.read_rows(self.rows), self.format
        assert form is not None
        start, stop = self.inputs.start, self.inputs.stop
        own = [
            each[:, torch.arange(start, stop, wanted.span) // stored.span]
            for each, stored, wanted in zip(factors, self.stored_as.factors, form.factors, strict=True)
        ]
        return Codes(codes[:, start:stop], own)

    def float(self) -> Tensor:
        result = torch.empty(self.shape)
        step, start, stop = -(-_SLICE_WEIGHTS // len(self.inputs)), self.inputs.start, self.inputs.stop
        places = slice(start, stop) if self.order is None else self.order.argsort()[start:stop]
        for target, rows in zip(
            result.flatten(0, -2).split(step), self.rows.flatten().split(step), strict=True
        ):
            target.copy_(dequantize(self.stored_as, self.read_rows(rows))[:, places])
        return result


def kernel_format(part: Any) -> tuple[CodeFormat, bytes] | None:
    """Equal for matrices that one product can take together. None for those that it takes as floats."""
    if not isinstance(part, Quantized) or (form := part.format) is None:
        return None
    return form, b"" if part.order is None else part.order.numpy().tobytes()


def as_floats(part: Any) -> Tensor:
    return part if isinstance(part, Tensor) else part.float()


def concatenate(parts: Sequence[Any]) -> Any:
    """Rows end to end, still as codes if all have one format."""
    if len(parts) == 1:
        return parts[0]
    first, formats = parts[0], set(map(kernel_format, parts))
    if None in formats or len(formats) > 1:
        return torch.cat(list(map(as_floats, parts)))
    ends = torch.tensor(list(map(len, parts))).cumsum(0)

    def read_rows(rows: Tensor) -> Codes:
        owners = torch.searchsorted(ends, rows.contiguous(), right=True)
        # A row's distance from its part's end is a negative index into that part.
        pieces = [parts[i][rows[owners == i] - ends[i]].read() for i in owners.unique().tolist()]
        places = owners.argsort(stable=True).argsort()
        codes, *factors = (
            torch.cat(each)[places] for each in zip(*([c, *f] for c, f in pieces), strict=True)
        )
        return Codes(codes, factors)

    return Quantized.of((int(ends[-1]), len(first.inputs)), first.format, read_rows, first.order)
