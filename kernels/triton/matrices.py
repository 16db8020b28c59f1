"""How a matrix lies on the device, and embedding."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.formats.codes import CodeFormat, Codes, Factor
from radixserve.kernels.formats.quantize import BITS, FP8, GROUP_SIZE, quantize, quantize_fp8
from radixserve.kernels.formats.rows import Quantized, concatenate
from radixserve.kernels.interface import Activation, Projection, Quantization
from radixserve.kernels.triton.codes import BLOCK, CodeLayout, pack_codes, widen_codes, widen_fp8
from radixserve.kernels.triton.dependent_launch import prefetch
from radixserve.kernels.triton.tiles import UNFUSED

_SLICE_WEIGHTS = 2**24  # packing makes wider copies, so a large matrix goes in slices
_EMBEDDED_BLOCKS = 8  # by one program
_PREFETCHED_PIECES = tl.constexpr(8)  # more would hold up the kernels that are still running


@dataclass(frozen=True)
class MatrixShape:
    """What a matrix's kernels are compiled for."""

    outputs: int
    inputs: int
    bits: int  # of a weight
    codes: CodeLayout | None = None


@dataclass(frozen=True)
class PackedMatrix:
    """Floats are [outputs, inputs], and in FP8 have a scale for each output.

    Codes, be they a checkpoint's own or rounded here, lie as `codes.py` says. Their factors are the scales.
    """

    values: Tensor
    scales: Tensor | None
    shape: MatrixShape
    bias: Tensor | None
    gate: Activation | None
    order: Tensor | None = None  # as `Quantized` has it


def pack(
    projection: Projection, quantization: Quantization | None, device: torch.device, dtype: torch.dtype
) -> PackedMatrix:
    """A slice at a time, so that neither the host nor the device ever holds a second copy."""
    parts, order, layout = projection.parts, None, None
    outputs, inputs = sum(map(len, parts)), parts[0].shape[1]
    step = triton.cdiv(_SLICE_WEIGHTS, inputs)
    scales: Tensor | None
    slices = (rows for part in parts for rows in part.split(step))
    if isinstance(parts[0], Quantized):
        whole = concatenate(parts)
        stored = (rows.read() for rows in whole.split(step))
        layout, values, scales = pack_codes(whole.format, outputs, inputs, stored, device)
        order = None if whole.order is None else whole.order.to(device)
    elif quantization and quantization in BITS:
        # In the activations' type, a scale takes no conversion.
        scale = Factor("bfloat16" if dtype == torch.bfloat16 else "float16", GROUP_SIZE)
        rounded = (_round(rows.to(device), quantization) for rows in slices)
        form = CodeFormat(BITS[quantization], "signed", (scale,))
        layout, values, scales = pack_codes(form, outputs, inputs, rounded, device)
    else:
        values = torch.empty(outputs, inputs, dtype=FP8 if quantization else dtype, device=device)
        scales = _fill(values, slices)
    bias = None if projection.bias is None else projection.bias.to(device, dtype, copy=True)
    shape = MatrixShape(outputs, inputs, layout.bits if layout else 8 * values.itemsize, layout)
    return PackedMatrix(values, scales, shape, bias, projection.gate, order)


def _round(rows: Tensor, quantization: Quantization) -> Codes:
    codes, scales = quantize(rows, quantization)
    return Codes(codes.flatten(1).view(torch.uint8), [scales])


def _fill(values: Tensor, slices: Iterator[Tensor]) -> Tensor | None:
    """Returns the scales of FP8."""
    scales, stop = values.new_empty(len(values), dtype=torch.float32) if values.dtype == FP8 else None, 0
    for rows in slices:
        start, stop = stop, stop + len(rows)
        if scales is None:
            values[start:stop].copy_(rows)
        else:
            values[start:stop], scales[start:stop] = quantize_fp8(rows.to(values.device))
    return scales


@triton.jit
def load_weights(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    depth: tl.constexpr,
    own: tl.constexpr,
    shape: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Of a column of rows: a step's floats, in FP8 without their scales, or its group of codes at `own`."""
    if shape.codes is not None:
        weights = widen_codes(
            values, scales, rows, step * (depth // BLOCK) + own // BLOCK, own % BLOCK.value, shape, dtype
        )
    else:
        columns = step * depth + tl.arange(0, depth)[None, :]
        weights = tl.load(values + rows.to(tl.int64) * shape.inputs + columns, columns < shape.inputs, 0.0)
        if weights.dtype.is_fp8() and dtype.primitive_bitwidth == 16:
            weights = widen_fp8(weights, dtype)
    return weights.to(dtype)


@triton.jit
def prefetch_weights(values: tl.tensor, rows: tl.tensor, shape: tl.constexpr) -> None:
    """The first runs of codes or cache lines of a column of rows."""
    pieces = tl.arange(0, _PREFETCHED_PIECES)[None, :]
    if shape.codes is not None:
        runs = tl.minimum(pieces, shape.codes.first_runs[1] - 1)
        prefetch(values + (runs * shape.outputs + rows).to(tl.int64) * shape.codes.group)
    else:
        columns = tl.minimum(pieces * (1024 // shape.bits), shape.inputs - 1)
        prefetch(values + rows.to(tl.int64) * shape.inputs + columns)


@triton.jit(do_not_specialize=["token_ids"])
def _embed(
    token_ids: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    shape: tl.constexpr,
    num_blocks: tl.constexpr,
) -> None:
    """Each row of the tile takes a block of the token's row."""
    token, blocks = tl.program_id(0), tl.program_id(1) * num_blocks + tl.arange(0, num_blocks)[:, None]
    piece: tl.constexpr = BLOCK if shape.codes is None else shape.codes.group
    # The id of a padding token may be anything.
    row = tl.minimum(tl.maximum(tl.load(token_ids + token), 0), shape.outputs - 1)
    for own in tl.static_range(0, BLOCK, piece):
        x = load_weights(values, scales, row, blocks, BLOCK, own, shape, tl.float32)
        if values.dtype.element_ty.is_fp8():
            x *= tl.load(scales + row)
        columns = blocks * BLOCK + own + tl.arange(0, piece)[None, :]
        tl.store(result + token.to(tl.int64) * shape.inputs + columns, x, columns < shape.inputs)


def embed(token_ids: Tensor, table: PackedMatrix, dtype: torch.dtype) -> Tensor:
    result = table.values.new_empty(len(token_ids), table.shape.inputs, dtype=dtype)
    _embed[len(token_ids), triton.cdiv(table.shape.inputs, _EMBEDDED_BLOCKS * BLOCK.value)](
        token_ids, table.values, table.scales, result, table.shape, _EMBEDDED_BLOCKS, **UNFUSED
    )
    return result
