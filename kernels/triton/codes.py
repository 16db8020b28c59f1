"""A checkpoint's own codes on the device, and how a kernel widens them.

Codes are cut into planes of 8, 4, 2 or 1 of their bits, the lowest first. A plane is [runs, outputs, GROUP]
bytes, and neighbouring groups share a run, the first one low. Each factor is [spans, outputs].
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.formats.codes import LEVEL_TABLES, CodeFormat
from radixserve.kernels.formats.quantize import GROUP_SIZE
from radixserve.kernels.formats.rows import Quantized

GROUP = tl.constexpr(GROUP_SIZE)
_SLICE_CODES = 2**24


@dataclass(frozen=True)
class CodeLayout:
    """A `CodeFormat` in plain numbers, which is all that a kernel can read."""

    bits: int
    levels: str
    table: tuple[int, ...]  # of levels, with four to a word
    widths: tuple[int, ...]  # of the planes
    first_runs: tuple[int, ...]  # of the planes, and where they end
    spans: tuple[int, ...]
    scale: tuple[int, ...]
    offset: tuple[int, ...]


def _lay_out(form: CodeFormat, num_groups: int) -> CodeLayout:
    widths, first_runs = tuple(width for width in (8, 4, 2, 1) if form.bits & width), [0]
    for width in widths:
        first_runs.append(first_runs[-1] + triton.cdiv(num_groups * width, 8))
    table = torch.tensor(LEVEL_TABLES.get(form.levels, (0,) * 4), dtype=torch.int8).view(torch.int32).tolist()
    spans = tuple(span for _, span in form.factors)
    return CodeLayout(
        form.bits, form.levels, tuple(table), widths, tuple(first_runs), spans, form.scale, form.offset
    )


def pack_codes(matrix: Quantized, device: torch.device) -> tuple[CodeLayout, Tensor, tuple[Tensor, ...]]:
    """Its layout, its planes end to end, and its factors."""
    form, (outputs, inputs) = matrix.format, matrix.shape
    assert form is not None
    layout, step = _lay_out(form, inputs // GROUP_SIZE), triton.cdiv(_SLICE_CODES, inputs)
    values = torch.empty(layout.first_runs[-1], outputs, GROUP_SIZE, dtype=torch.uint8, device=device)
    factors = tuple(
        values.new_empty(triton.cdiv(inputs, span), outputs, dtype=getattr(torch, dtype))
        for dtype, span in form.factors
    )
    for start in range(0, outputs, step):
        codes, own_factors = matrix[start : start + step].read()
        codes, planes = codes.to(device), []
        for width in layout.widths:
            own = torch.nn.functional.pad(codes & (1 << width) - 1, (0, -inputs % (GROUP_SIZE * 8 // width)))
            shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=device)[:, None]
            planes.append(
                (own.unflatten(1, (-1, 8 // width, GROUP_SIZE)) << shifts).sum(2, dtype=torch.uint8)
            )
            codes = codes >> width % 8
        values[:, start : start + step] = torch.cat(planes, 1).transpose(0, 1)
        for target, own in zip(factors, own_factors, strict=True):
            target[:, start : start + step] = own.T
    return layout, values, factors


@triton.jit
def _levels(codes: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """Placed in a mantissa, a code becomes a float without the slow conversion unit."""
    if layout.levels == "e4m3":  # as float16, since the oldest GPUs can't convert FP8
        bits = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.int16)
        levels = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif layout.levels == "unsigned":
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    elif layout.levels == "signed":
        half: tl.constexpr = 1 << (layout.bits - 1)
        levels = (codes ^ (0x4B000000 + half)).to(tl.float32, bitcast=True) - (8388608.0 + half)
    else:
        low = tl.where((codes & 4) != 0, layout.table[1], layout.table[0])
        high = tl.where((codes & 4) != 0, layout.table[3], layout.table[2])
        entries = (tl.where((codes & 8) != 0, high, low) >> ((codes & 3) * 8)) & 0xFF
        levels = (entries ^ 0x4B000080).to(tl.float32, bitcast=True) - 8388736.0
    return levels


@triton.jit
def _factor(
    factor: tl.tensor, span: tl.constexpr, rows: tl.tensor, group: tl.tensor, outputs: tl.constexpr
) -> tl.tensor:
    first = factor + (group * GROUP // span).to(tl.int64) * outputs + rows
    values = tl.load(first).to(tl.float32)[:, None]
    if span < GROUP:
        second = tl.load(first + outputs).to(tl.float32)[:, None]
        values = tl.where(tl.arange(0, GROUP)[None, :] < span, values, second)
    return values


@triton.jit
def _product(
    factors: tl.tuple, indices: tl.constexpr, rows: tl.tensor, group: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    result = _factor(factors[indices[0]], shape.codes.spans[indices[0]], rows, group, shape.outputs)
    for place in tl.static_range(1, len(indices)):
        result = result * _factor(
            factors[indices[place]], shape.codes.spans[indices[place]], rows, group, shape.outputs
        )
    return result


@triton.jit
def widen_codes(
    values: tl.tensor,
    factors: tl.tuple,
    rows: tl.tensor,
    step: tl.tensor,
    per_step: tl.constexpr,
    own: tl.constexpr,
    shape: tl.constexpr,
) -> tl.tensor:
    """The weights of one of a step's groups, in float32. Past the matrix's end they are any finite ones."""
    layout: tl.constexpr = shape.codes
    group = step * per_step + own
    codes = tl.zeros([rows.shape[0], GROUP], tl.int32)
    for plane in tl.static_range(len(layout.widths) - 1, -1, -1):
        width = layout.widths[plane]
        if per_step * layout.widths[plane] % 8:
            run, shift = group * width // 8, group * width % 8
        else:  # spelt so that the compiler sees which groups share a load
            run, shift = step * (per_step * width // 8) + own * width // 8, own * width % 8
        run = tl.minimum(run + layout.first_runs[plane], layout.first_runs[plane + 1] - 1).to(tl.int64)
        stored = tl.load(
            values + (run * shape.outputs + rows)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        )
        codes = codes << width | (stored.to(tl.int32) >> shift) & ((1 << width) - 1)
    group = tl.minimum(group, shape.num_groups - 1)
    weights = _levels(codes, layout) * _product(factors, tl.constexpr(layout.scale), rows, group, shape)
    if len(layout.offset):
        weights -= _product(factors, tl.constexpr(layout.offset), rows, group, shape)
    return weights
