"""GGML's blocks of weights, taken apart into codes and factors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from radixserve.engine.models.quantized.layouts import halved_powers
from radixserve.kernels.formats.codes import CodeFormat, Codes, Factor, centred, split_bytes

_SCALE = Factor("float16", 32)
_SUPER, _SUB, _HALF_SUB = Factor("float16", 256), Factor("int8", 32), Factor("int8", 16)


class BlockType(NamedTuple):
    format: CodeFormat
    fields: tuple[int, ...]  # their bytes
    decode: Callable[..., tuple[Tensor, ...]]  # from the fields to the codes and the factors

    def read(self, rows: Tensor) -> Codes:
        """Of bytes [rows, whole blocks]."""
        decoded = self.decode(*rows.view(-1, sum(self.fields)).split(self.fields, 1))
        codes, *factors = (each.reshape(len(rows), -1) for each in decoded)
        return Codes(codes, factors)


def _half(pair: Tensor) -> Tensor:
    return pair.contiguous().view(torch.float16)


def _nibbles(packed: Tensor) -> Tensor:
    return split_bytes(packed, 4, 16)


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _nibbles(low) | split_bytes(high, 1) << 4


def _q2_k(multipliers: Tensor, codes: Tensor, scale: Tensor, offset: Tensor) -> tuple[Tensor, ...]:
    return (
        split_bytes(codes, 2, 32),
        _half(scale),
        (multipliers & 15).char(),
        _half(offset),
        (multipliers >> 4).char(),
    )


def _q3_k(
    high: Tensor, low: Tensor, low_multipliers: Tensor, high_multipliers: Tensor, scale: Tensor
) -> tuple[Tensor, ...]:
    multipliers = split_bytes(low_multipliers, 4, 8) | split_bytes(high_multipliers, 2, 4) << 4
    return (
        centred(split_bytes(low, 2, 32) | split_bytes(high, 1, 32) << 2, 3),
        _half(scale),
        multipliers.char() - 32,
    )


def _q4_k(scale: Tensor, offset: Tensor, packed: Tensor, low: Tensor) -> tuple[Tensor, ...]:
    """Of each kind's eight multipliers, the last four have their top bits above the first four."""
    *firsts, rest = packed.chunk(3, 1)
    scales, offsets = (
        torch.cat([first & 63, own | first >> 6 << 4], 1).char()
        for first, own in zip(firsts, (rest & 15, rest >> 4), strict=True)
    )
    return split_bytes(low, 4, 32), _half(scale), scales, _half(offset), offsets


def _q5_k(scale: Tensor, offset: Tensor, packed: Tensor, high: Tensor, low: Tensor) -> tuple[Tensor, ...]:
    codes, *factors = _q4_k(scale, offset, packed, low)
    return codes | split_bytes(high, 1, 32) << 4, *factors


def _q6_k(low: Tensor, high: Tensor, multipliers: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    return (
        centred(split_bytes(low, 4, 64) | split_bytes(high, 2, 32) << 4, 6),
        _half(scale),
        multipliers.view(torch.int8),
    )


def _iq4_xs(scale: Tensor, high: Tensor, low: Tensor, codes: Tensor) -> tuple[Tensor, ...]:
    return _nibbles(codes), _half(scale), (split_bytes(low, 4) | split_bytes(high, 2) << 4).char() - 32


BLOCK_TYPES = {
    "Q8_0": BlockType(
        CodeFormat(8, "signed", (_SCALE,)), (2, 32), lambda scale, codes: (codes, _half(scale))
    ),
    "Q4_0": BlockType(
        CodeFormat(4, "signed", (_SCALE,)),
        (2, 16),
        lambda scale, codes: (centred(_nibbles(codes), 4), _half(scale)),
    ),
    "Q4_1": BlockType(
        CodeFormat(4, "unsigned", (_SCALE, _SCALE), offset=(1,)),
        (2, 2, 16),
        lambda scale, least, codes: (_nibbles(codes), _half(scale), -_half(least)),
    ),
    "Q5_0": BlockType(
        CodeFormat(5, "signed", (_SCALE,)),
        (2, 4, 16),
        lambda scale, *codes: (centred(_five_bits(*codes), 5), _half(scale)),
    ),
    "Q5_1": BlockType(
        CodeFormat(5, "unsigned", (_SCALE, _SCALE), offset=(1,)),
        (2, 2, 4, 16),
        lambda scale, least, *codes: (_five_bits(*codes), _half(scale), -_half(least)),
    ),
    "Q2_K": BlockType(
        CodeFormat(2, "unsigned", (_SUPER, _HALF_SUB) * 2, (0, 1), (2, 3)), (16, 64, 2, 2), _q2_k
    ),
    "Q3_K": BlockType(CodeFormat(3, "signed", (_SUPER, _HALF_SUB), (0, 1)), (32, 64, 8, 4, 2), _q3_k),
    "Q4_K": BlockType(CodeFormat(4, "unsigned", (_SUPER, _SUB) * 2, (0, 1), (2, 3)), (2, 2, 12, 128), _q4_k),
    "Q5_K": BlockType(
        CodeFormat(5, "unsigned", (_SUPER, _SUB) * 2, (0, 1), (2, 3)), (2, 2, 12, 32, 128), _q5_k
    ),
    "Q6_K": BlockType(CodeFormat(6, "signed", (_SUPER, _HALF_SUB), (0, 1)), (128, 64, 16, 2), _q6_k),
    "IQ4_NL": BlockType(
        CodeFormat(4, "iq4", (_SCALE,)), (2, 16), lambda scale, codes: (_nibbles(codes), _half(scale))
    ),
    "IQ4_XS": BlockType(CodeFormat(4, "iq4", (_SUPER, _SUB), (0, 1)), (2, 2, 4, 128), _iq4_xs),
    "MXFP4": BlockType(
        CodeFormat(4, "e2m1", (Factor("bfloat16", 32),)),
        (1, 16),
        lambda power, codes: (_nibbles(codes), halved_powers(power)),
    ),
}
