"""Quantized weights on the device, and how a kernel widens them.

A group is 32 neighbouring inputs, or 16 if a factor changes that often. Codes are cut into planes of 8, 4, 2
or 1 of their bits, the lowest first. A plane is [runs, outputs, group] words of 16 bits, and neighbouring
groups share a run's words, the first one low. So widening a group moves nothing between threads, and takes
two weights in each instruction.

The factors of each block of 128 inputs lie end to end, in [blocks * words, outputs] words of 32 bits: nothing
narrower can be loaded ahead. A kernel's step takes whole blocks, so the compiler knows each factor's place.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.formats.codes import LEVEL_TABLES, CodeFormat, Codes, centred
from radixserve.kernels.formats.quantize import GROUP_SIZE

BLOCK = tl.constexpr(128)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_IQ4_WORDS = tl.constexpr(tuple(torch.tensor(LEVEL_TABLES["iq4"]).char().view(torch.int32).tolist()))


@dataclass(frozen=True)
class CodeLayout:
    """A `CodeFormat` in plain numbers, which is all that a kernel can read."""

    bits: int
    levels: str
    zero: int  # the code of level 0. Signed codes are stored as unsigned ones.
    group: int
    widths: tuple[int, ...]  # of the planes
    first_runs: tuple[int, ...]  # of the planes, and where they end
    factor_types: tuple[str, ...]
    factor_sizes: tuple[int, ...]  # in bytes, like the next
    factor_starts: tuple[int, ...]
    spans: tuple[int, ...]
    block_words: int
    scale: tuple[int, ...]
    offset: tuple[int, ...]


def _lay_out(form: CodeFormat, inputs: int) -> CodeLayout:
    types, spans = zip(*form.factors, strict=True)
    group, widths = min(GROUP_SIZE, *spans), tuple(width for width in (8, 4, 2, 1) if form.bits & width)
    sizes = tuple(getattr(torch, each).itemsize for each in types)
    starts, stop = [0] * len(sizes), 0
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):  # so that each is aligned
        starts[index], stop = stop, stop + sizes[index] * triton.cdiv(BLOCK.value, spans[index])
    return CodeLayout(
        bits=form.bits,
        levels=form.levels,
        zero=(form.levels == "signed") << form.bits - 1,
        group=group,
        widths=widths,
        first_runs=tuple(accumulate((triton.cdiv(inputs * each, 16 * group) for each in widths), initial=0)),
        factor_types=types,
        factor_sizes=sizes,
        factor_starts=tuple(starts),
        spans=spans,
        block_words=triton.cdiv(stop, 4),
        scale=form.scale,
        offset=form.offset,
    )


def _to_plane(codes: Tensor, width: int, group: int) -> Tensor:
    """[rows, runs, group], of the lowest bits of codes [rows, inputs]."""
    padded = torch.nn.functional.pad(codes & (1 << width) - 1, (0, -codes.shape[1] % (group * 16 // width)))
    shifts = torch.arange(0, 16, width, dtype=torch.int16, device=codes.device)[:, None]
    fields: Tensor = padded.unflatten(1, (-1, len(shifts), group)) << shifts
    return fields.sum(2, dtype=torch.int16)


def _to_blocks(factors: Sequence[Tensor], layout: CodeLayout, num_blocks: int) -> Tensor:
    """[rows, blocks * words]. Past the matrix's end a factor repeats its last value."""
    blocks = factors[0].new_zeros(len(factors[0]), num_blocks, 4 * layout.block_words, dtype=torch.uint8)
    for own, dtype, start, span in zip(
        factors, layout.factor_types, layout.factor_starts, layout.spans, strict=True
    ):
        inputs = torch.arange(0, num_blocks * BLOCK.value, min(span, BLOCK.value), device=own.device)
        values = own.to(getattr(torch, dtype))[:, (inputs // span).clamp(max=own.shape[1] - 1)]
        as_bytes = values.contiguous().view(torch.uint8).view(len(own), num_blocks, -1)
        blocks[:, :, start : start + as_bytes.shape[2]] = as_bytes
    return blocks.flatten(1).view(torch.int32)


def pack_codes(
    form: CodeFormat, outputs: int, inputs: int, slices: Iterable[Codes], device: torch.device
) -> tuple[CodeLayout, Tensor, Tensor]:
    """From a matrix's rows in order: its layout, its planes end to end, and its factors."""
    layout, num_blocks, stop = _lay_out(form, inputs), triton.cdiv(inputs, BLOCK.value), 0
    planes = torch.empty(layout.first_runs[-1], outputs, layout.group, dtype=torch.int16, device=device)
    factors = planes.new_empty(num_blocks * layout.block_words, outputs, dtype=torch.int32)
    for codes, own_factors in slices:
        start, stop, codes = stop, stop + len(codes), codes.to(device)
        codes = centred(codes, form.bits) if layout.zero else codes
        for width, first, last in zip(layout.widths, layout.first_runs, layout.first_runs[1:], strict=False):
            planes[first:last, start:stop] = _to_plane(codes, width, layout.group).transpose(0, 1)
            codes = codes >> width % 8
        factors[:, start:stop] = _to_blocks([each.to(device) for each in own_factors], layout, num_blocks).T
    return layout, planes, factors


@triton.jit
def _bits(words: tl.tensor, first: tl.tensor, count: tl.constexpr, target: tl.constexpr) -> tl.tensor:
    """`count` bits of each 16-bit word from `first` on, moved to `target`. A row has one `first`."""
    mask: tl.constexpr = (1 << count) - 1 << target
    if _INTERPRETED:
        moved = ((words.to(tl.int32) >> first << target) & mask).to(tl.int16)
    else:  # left to itself, the compiler takes a register's two words apart
        moved = tl.inline_asm_elementwise(
            "shf.r.wrap.b32 $0, $1, $1, $2; and.b32 $0, $0, $4;",
            "=&r,r,r,r,r,r",
            [words, tl.cast(first - target, tl.int32), tl.full([], mask * 0x10001, tl.uint32)],
            tl.int16,
            is_pure=True,
            pack=2,
        )
    return moved


@triton.jit
def widen_fp8(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """To a 16-bit type, by moving bits: conversion instructions can't keep up with memory."""
    if _INTERPRETED:
        widened = codes.to(dtype)
    else:
        shift: tl.constexpr = dtype.fp_mantissa_width - 3
        # Each byte is extended by its sign, of which the mask keeps the highest copy.
        bits = tl.inline_asm_elementwise(
            "prmt.b32 $0, $2, 0, 0x9180; shl.b32 $0, $0, $3; and.b32 $0, $0, $7;"
            "prmt.b32 $1, $2, 0, 0xB3A2; shl.b32 $1, $1, $3; and.b32 $1, $1, $7;",
            "=&r,=&r" + ",r" * 9,
            [
                codes,
                tl.full([], shift, tl.uint32),
                tl.full([], (0x8000 | 0x7F << shift) * 0x10001, tl.uint32),
            ],
            tl.int16,
            is_pure=True,
            pack=4,
        )
        widened = bits.to(dtype, bitcast=True) * tl.full([], 2.0 ** (dtype.exponent_bias - 7), dtype)
    return widened


@triton.jit
def _plane(
    planes: tl.tensor,
    index: tl.constexpr,
    rows: tl.tensor,
    block: tl.tensor,
    first: tl.constexpr,
    shape: tl.constexpr,
) -> tl.tensor:
    """Its bits of a group's codes, in their place."""
    layout: tl.constexpr = shape.codes
    width: tl.constexpr = layout.widths[index]
    length: tl.constexpr = 16 // width * layout.group  # of a run
    if length > BLOCK:
        run, place = block // (length // BLOCK), block % (length // BLOCK) * BLOCK + first
    else:  # spelt so that the compiler sees which groups share a load
        run, place = block * (BLOCK // length) + first // length, first % length
    run = tl.minimum(layout.first_runs[index] + run, layout.first_runs[index + 1] - 1)
    starts = planes + (run * shape.outputs + rows).to(tl.int64) * layout.group
    words = tl.load(starts + tl.arange(0, layout.group)[None, :])
    return _bits(words, place // layout.group * width, width, layout.bits & -2 * width)


@triton.jit
def _integer_levels(codes: tl.tensor, zero: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Divided by 512 in float16, and by 64 in bfloat16. As it lies, a code is a subnormal number."""
    largest_power = tl.full([], 2.0**dtype.exponent_bias, dtype)
    # Made in float32, since Triton 3.6 cuts a bfloat16 constant to six decimal places.
    lowest = tl.full([], -zero * 2.0 ** (1 - dtype.fp_mantissa_width), tl.float32).to(dtype)
    return tl.fma(codes.to(dtype, bitcast=True), largest_power, lowest)


@triton.jit
def _levels(codes: tl.tensor, layout: tl.constexpr) -> tl.tuple:
    """In float32, and what they are yet to be multiplied by."""
    if layout.levels == "e4m3":  # as float16, since the oldest GPUs can't convert FP8
        levels, factor = (_bits(codes, 7, 1, 15) | _bits(codes, 0, 7, 7)).to(tl.float16, bitcast=True), 2.0**8
    elif layout.levels == "e2m1":
        levels, factor = (
            (_bits(codes, 3, 1, 15) | _bits(codes, 0, 3, 9)).to(tl.float16, bitcast=True),
            2.0**15,
        )
    elif layout.levels == "iq4":
        codes = codes.to(tl.int32)
        low = tl.where((codes & 4) != 0, _IQ4_WORDS[1], _IQ4_WORDS[0])
        high = tl.where((codes & 4) != 0, _IQ4_WORDS[3], _IQ4_WORDS[2])
        entries = (tl.where((codes & 8) != 0, high, low) >> ((codes & 3) * 8)) & 0xFF
        levels, factor = (entries ^ 0x4B000080).to(tl.float32, bitcast=True) - 8388736.0, 1.0
    elif layout.zero:
        levels, factor = _integer_levels(codes, layout.zero, tl.float16), 2.0**9
    else:
        levels, factor = codes.to(tl.float16, bitcast=True), 2.0**24
    return levels.to(tl.float32), factor


@triton.jit
def _factor(
    factors: tl.tensor,
    index: tl.constexpr,
    rows: tl.tensor,
    block: tl.tensor,
    first: tl.constexpr,
    shape: tl.constexpr,
) -> tl.tensor:
    """A group's, in its own type."""
    layout: tl.constexpr = shape.codes
    name: tl.constexpr = layout.factor_types[index]
    byte: tl.constexpr = (
        layout.factor_starts[index] + first // layout.spans[index] * layout.factor_sizes[index]
    )
    word = tl.minimum(block, (shape.inputs - 1) // BLOCK) * layout.block_words + byte // 4
    bits = tl.load(factors + (word * shape.outputs + rows)) >> byte % 4 * 8
    if layout.factor_sizes[index] == 1:
        values = bits.to(tl.int8 if name == "int8" else tl.uint8)
    elif layout.factor_sizes[index] == 2:
        values = bits.to(tl.int16).to(tl.float16 if name == "float16" else tl.bfloat16, bitcast=True)
    else:
        values = bits.to(tl.float32, bitcast=True)
    return values


@triton.constexpr_function
def _needs_no_float32(layout: CodeLayout, dtype: tl.dtype) -> bool:
    """Whether a weight is one product of two numbers of this type, which rounds as it would from float32."""
    own = {"fp16": ("float16",), "bf16": ("bfloat16",)}.get(dtype.name)
    return layout.levels in ("signed", "unsigned") and layout.factor_types == own and not layout.offset


@triton.jit
def widen_codes(
    planes: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    block: tl.tensor,
    first: tl.constexpr,
    shape: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """A column of rows' weights in the group at a block's input `first`. Past the end they are finite."""
    layout: tl.constexpr = shape.codes
    codes = _plane(planes, 0, rows, block, first, shape)
    for plane in tl.static_range(1, len(layout.widths)):
        codes |= _plane(planes, plane, rows, block, first, shape)
    if _needs_no_float32(layout, dtype):
        levels = _integer_levels(codes, layout.zero, dtype)
        scale = _factor(factors, 0, rows, block, first, shape)
        # A scale has fewer values to multiply, but in float16 it could overflow.
        weights = levels * (scale * 64.0) if dtype == tl.bfloat16 else levels * 512.0 * scale
    else:
        levels, scale = _levels(codes, layout)
        for index in tl.static_range(len(layout.scale)):
            scale *= _factor(factors, layout.scale[index], rows, block, first, shape).to(tl.float32)
        offset = -1.0
        for index in tl.static_range(len(layout.offset)):
            offset *= _factor(factors, layout.offset[index], rows, block, first, shape).to(tl.float32)
        weights = tl.fma(levels, scale, offset) if len(layout.offset) else levels * scale
    return weights.to(dtype)
