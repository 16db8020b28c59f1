"""How a matrix lies on the device, how a kernel widens its codes, and embedding."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.formats.quantize import BITS, FP8, GROUP_SIZE, quantize, quantize_fp8
from radixserve.kernels.formats.rows import Quantized, concatenate
from radixserve.kernels.interface import Activation, Projection, Quantization
from radixserve.kernels.triton.codes import GROUP, CodeLayout, pack_codes, widen_codes
from radixserve.kernels.triton.tiles import UNFUSED

# Quantizing makes float32 copies, so a large matrix goes in slices.
_ROWS_PER_SLICE = 4096


@dataclass(frozen=True)
class MatrixShape:
    """What a matrix's kernels are compiled for."""

    outputs: int
    inputs: int
    bits: int  # of an integer code, or 0
    num_groups: int  # an even number of them in int4
    codes: CodeLayout | None = None  # of a checkpoint's own


@dataclass(frozen=True)
class PackedMatrix:
    """Floats are [outputs, inputs], and in FP8 have a scale for each output.

    Integer codes are [groups, outputs, GROUP_SIZE], so that a tile's group is one run of bytes, with scales
    [groups, outputs]. In int4 they are unsigned, and two groups share their bytes, the first one low.
    A checkpoint's own codes lie as `codes` says, and their factors are the scales.
    """

    values: Tensor
    scales: Any
    shape: MatrixShape
    bias: Tensor | None
    gate: Activation | None
    order: Tensor | None = None  # as `Quantized` has it


def pack(
    projection: Projection, quantization: Quantization | None, device: torch.device, dtype: torch.dtype
) -> PackedMatrix:
    """A slice at a time, so that neither the host nor the device ever holds a second copy."""
    outputs, inputs = sum(map(len, projection.parts)), projection.parts[0].shape[1]
    bias = None if projection.bias is None else projection.bias.to(device, dtype, copy=True)
    if isinstance(projection.parts[0], Quantized):
        whole = concatenate(projection.parts)
        layout, codes, factors = pack_codes(whole, device)
        shape = MatrixShape(outputs, inputs, layout.bits, inputs // GROUP_SIZE, layout)
        order = None if whole.order is None else whole.order.to(device)
        return PackedMatrix(codes, factors, shape, bias, projection.gate, order)
    bits, scales, stop = BITS.get(quantization or "", 0), None, 0
    num_runs = triton.cdiv(inputs * bits, 8 * GROUP_SIZE)
    shape = MatrixShape(outputs, inputs, bits, bits and num_runs * 8 // bits)
    if bits:
        values = torch.empty(num_runs, outputs, GROUP_SIZE, dtype=torch.int8, device=device)
        scales = values.new_empty(shape.num_groups, outputs, dtype=torch.float16)
    else:
        values = torch.empty(outputs, inputs, dtype=FP8 if quantization else dtype, device=device)
        scales = values.new_empty(outputs, dtype=torch.float32) if quantization else None
    for rows in (rows for part in projection.parts for rows in part.split(_ROWS_PER_SLICE)):
        start, stop = stop, stop + len(rows)
        if scales is None or quantization is None:
            values[start:stop].copy_(rows)
        elif quantization == "fp8":
            values[start:stop], scales[start:stop] = quantize_fp8(rows.to(device))
        else:
            rows = torch.nn.functional.pad(rows.to(device), (0, shape.num_groups * GROUP_SIZE - inputs))
            codes, own_scales = quantize(rows, quantization)
            codes = codes if bits == 8 else (codes[:, ::2] + 8) | (codes[:, 1::2] + 8) << 4
            values[:, start:stop], scales[:, start:stop] = codes.transpose(0, 1), own_scales.T
    return PackedMatrix(values, scales, shape, bias, projection.gate)


@triton.jit
def load_codes(values: tl.tensor, rows: tl.tensor, run: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """A run's bytes [rows, GROUP]: one group, or two in int4."""
    run = tl.minimum(run, shape.num_groups * shape.bits // 8 - 1)
    return tl.load(
        values + (run * shape.outputs + rows).to(tl.int64)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    )


@triton.jit
def widen(
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    is_high: tl.constexpr,
    shape: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """One group's weights, which past the matrix's end repeat the last."""
    if shape.bits == 8:
        levels = codes.to(dtype)
    else:
        nibbles = (codes.to(tl.uint8, bitcast=True) >> (4 if is_high else 0)) & 15
        # Placed in a mantissa, a code becomes a float without the slow conversion unit.
        if dtype == tl.bfloat16:
            levels = (nibbles.to(tl.int16) | 0x4300).to(dtype, bitcast=True) - 136.0
        else:
            levels = ((nibbles.to(tl.int16) | 0x6400).to(tl.float16, bitcast=True) - 1032.0).to(dtype)
    steps = tl.load(scales + tl.minimum(group, shape.num_groups - 1) * shape.outputs + rows)
    return levels * steps.to(dtype)[:, None]


@triton.jit(do_not_specialize=["token_ids"])
def _embed(
    token_ids: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    shape: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    # The id of a padding token may be anything.
    row = tl.minimum(tl.maximum(tl.load(token_ids + token), 0), shape.outputs - 1).to(tl.int64)
    inside, groups = columns < shape.inputs, columns // GROUP
    if shape.bits:
        runs = groups * shape.bits // 8
        x = tl.load(values + (runs * shape.outputs + row) * GROUP + columns % GROUP, inside, 0).to(tl.int32)
        if shape.bits == 4:
            x = (x >> (groups % 2 * 4) & 15) - 8
        x = x.to(tl.float32) * tl.load(scales + groups * shape.outputs + row, inside, 0.0).to(tl.float32)
    else:
        x = tl.load(values + row * shape.inputs + columns, inside, 0.0).to(tl.float32)
        if scales is not None:
            x *= tl.load(scales + row)
    tl.store(result + token.to(tl.int64) * shape.inputs + columns, x, inside)


@triton.jit(do_not_specialize=["token_ids"])
def _embed_codes(
    token_ids: tl.tensor, values: tl.tensor, factors: tl.tuple, result: tl.tensor, shape: tl.constexpr
) -> None:
    token, group = tl.program_id(0), tl.program_id(1)
    rows = tl.minimum(tl.maximum(tl.load(token_ids + token + tl.arange(0, 1)), 0), shape.outputs - 1)
    offsets = token.to(tl.int64) * shape.inputs + group * GROUP + tl.arange(0, GROUP)[None, :]
    tl.store(result + offsets, widen_codes(values, factors, rows, group, 1, 0, shape))


def embed(token_ids: Tensor, table: PackedMatrix, dtype: torch.dtype) -> Tensor:
    shape, block = table.shape, 1024
    result = table.values.new_empty(len(token_ids), shape.inputs, dtype=dtype)
    if shape.codes:
        grid = len(token_ids), shape.num_groups
        _embed_codes[grid](token_ids, table.values, table.scales, result, shape, num_warps=1, **UNFUSED)
        return result
    grid = len(token_ids), triton.cdiv(shape.inputs, block)
    _embed[grid](token_ids, table.values, table.scales, result, shape, block, **UNFUSED)
    return result
