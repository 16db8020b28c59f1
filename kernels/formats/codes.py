"""The one form that every quantized checkpoint is read into, without changing a value.

A weight is level * scale - offset. Its code gives the level. Its scale and its offset are each a product of
factors, and a run of neighbouring inputs shares each factor.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

# "signed" is two's complement, "e4m3" is FP8, and the other two have their levels in a table.
Levels = Literal["signed", "unsigned", "iq4", "e2m1", "e4m3"]
LEVEL_TABLES: dict[Levels, tuple[int, ...]] = {
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "e2m1": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),  # doubled, to be integers
}
SHORTEST_SPAN, LONGEST_SPAN = 16, 256  # that the kernels take. Theirs are powers of two.


class Factor(NamedTuple):
    dtype: str  # float32, float16, bfloat16, int8 or uint8
    span: int  # so many inputs share one


@dataclass(frozen=True)
class CodeFormat:
    """What the kernels are compiled for."""

    bits: int
    levels: Levels
    factors: tuple[Factor, ...]
    scale: tuple[int, ...] = (0,)  # indices into `factors`
    offset: tuple[int, ...] = ()

    @property
    def bytes_per_weight(self) -> float:
        sizes: list[float] = [getattr(torch, dtype).itemsize / span for dtype, span in self.factors]
        return self.bits / 8 + sum(sizes)


# Of the copy that screens an output head on CPU. With 4 bits, it would rule out too few tokens.
SCREEN_SPAN = 64
SCREEN_FORMAT = CodeFormat(5, "signed", (Factor("float16", SCREEN_SPAN),))


class Codes(NamedTuple):
    codes: Tensor  # uint8 [rows, inputs], in the low bits
    factors: Sequence[Tensor]  # each [rows, inputs / span], rounded up


def dequantize(form: CodeFormat, stored: Codes) -> Tensor:
    """In float32, as the formats' own libraries do."""
    codes, inputs = stored.codes, stored.codes.shape[1]

    def product(indices: tuple[int, ...]) -> Tensor:
        spread = (stored.factors[i].float().repeat_interleave(form.factors[i].span, 1) for i in indices)
        return functools.reduce(operator.mul, (each[:, :inputs] for each in spread))

    if form.levels in LEVEL_TABLES:
        levels = torch.tensor(LEVEL_TABLES[form.levels])[codes.int()]
    elif form.levels == "signed":
        levels = (codes << 8 - form.bits).view(torch.int8) >> 8 - form.bits
    else:
        levels = codes.view(torch.float8_e4m3fn) if form.levels == "e4m3" else codes
    scaled = levels.float() * product(form.scale)
    return scaled - product(form.offset) if form.offset else scaled


def centred(codes: Tensor, bits: int) -> Tensor:
    """The signed codes for unsigned ones that stand for code - 2 ** (bits - 1)."""
    return codes ^ (1 << bits - 1)


def split_bytes(packed: Tensor, bits: int, run: int = 1) -> Tensor:
    """The fields of bytes [rows, n]. Each `run` of bytes gives its lowest fields first, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    fields: Tensor = packed.unflatten(1, (-1, 1, run)) >> shifts
    return fields.flatten(1) & (1 << bits) - 1
