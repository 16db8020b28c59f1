"""Packed matrices, our own matrix product, and embedding."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.formats.quantize import BITS, GROUP_SIZE, quantize
from radixserve.kernels.interface import Activation, Projection, Quantization
from radixserve.kernels.triton.tiles import UNFUSED, product_tile

_GROUP_SIZE = tl.constexpr(GROUP_SIZE)
# Programs that run together share this many tiles of tokens, which then stay in the L2 cache.
_TILES_PER_BAND = tl.constexpr(8)
# Quantizing makes float32 copies, so a large matrix goes in slices.
_ROWS_PER_SLICE = 4096


@dataclass(frozen=True)
class MatrixShape:
    """What a matrix's kernels are compiled for."""

    outputs: int
    inputs: int
    bits: int  # of a code, or 0


@dataclass(frozen=True)
class PackedMatrix:
    values: Tensor  # [outputs, inputs]; or unsigned codes, in int4 two to a byte with the first one low
    scales: Tensor | None  # [groups, outputs]
    shape: MatrixShape
    bias: Tensor | None
    gate: Activation | None


def pack(
    projection: Projection, quantization: Quantization | None, device: torch.device, dtype: torch.dtype
) -> PackedMatrix:
    """A slice at a time, so that neither the host nor the device ever holds a second copy."""
    outputs, inputs = sum(map(len, projection.parts)), projection.parts[0].shape[1]
    bits, num_groups = BITS[quantization] if quantization else 0, triton.cdiv(inputs, GROUP_SIZE)
    width = num_groups * GROUP_SIZE * bits // 8 if bits else inputs
    values = torch.empty(outputs, width, dtype=torch.uint8 if bits else dtype, device=device)
    scales, stop = values.new_empty(num_groups, outputs if bits else 0, dtype=torch.float16), 0
    for rows in (rows for part in projection.parts for rows in part.split(_ROWS_PER_SLICE)):
        start, stop = stop, stop + len(rows)
        if quantization:
            signed, own_scales = quantize(rows.to(device), quantization)
            codes = (signed.flatten(1).short() + 2 ** (bits - 1)).to(torch.uint8)
            rows = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
            scales[:, start:stop] = own_scales.T
        values[start:stop].copy_(rows)
    bias = None if projection.bias is None else projection.bias.to(device, dtype, copy=True)
    shape = MatrixShape(outputs, inputs, bits)
    return PackedMatrix(values, scales if bits else None, shape, bias, projection.gate)


@triton.jit
def _load_weights(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    shape: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tensor:
    """Inputs `first` to `first + depth` of some rows, with zeros past the matrix's end."""
    inputs: tl.constexpr = shape.inputs
    bits: tl.constexpr = shape.bits
    if bits == 0:
        columns = (first + tl.arange(0, depth))[None, :]
        weights = tl.load(values + rows.to(tl.int64)[:, None] * inputs + columns, columns < inputs, 0.0)
    else:
        num_groups: tl.constexpr = (inputs + _GROUP_SIZE - 1) // _GROUP_SIZE
        row_bytes: tl.constexpr = num_groups * _GROUP_SIZE * bits // 8
        step_bytes: tl.constexpr = depth * bits // 8
        columns = tl.arange(0, step_bytes)[None, :] + first // depth * step_bytes
        codes = tl.load(values + rows.to(tl.int64)[:, None] * row_bytes + columns, columns < row_bytes, 0)
        if bits == 4:
            codes = tl.join(codes & 15, codes >> 4)
        # Placed in the mantissa of 2**23, a code becomes a float without the slow conversion unit.
        levels = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 2 ** (bits - 1))
        groups = tl.arange(0, depth // _GROUP_SIZE)[None, :] + first // _GROUP_SIZE
        steps = tl.load(scales + groups * shape.outputs + rows[:, None], groups < num_groups, 0.0)
        grouped = tl.reshape(levels, [rows.shape[0], depth // _GROUP_SIZE, _GROUP_SIZE])
        weights = tl.reshape(grouped * steps.to(tl.float32)[:, :, None], [rows.shape[0], depth])
    return weights


@triton.jit
def sum_products(
    x: tl.tensor,
    tokens: tl.tensor,
    real_tokens: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    shape: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tensor:
    """A float32 tile [tokens, rows], each summed from its first input to its last.

    The weights are the left operand: Hopper takes only that one from registers, where they are
    dequantized, and lets only the right one be narrow.
    """
    sums = tl.full([rows.shape[0], tokens.shape[0]], 0.0, tl.float32)
    for step in range((shape.inputs + depth - 1) // depth):
        columns = (step * depth + tl.arange(0, depth))[None, :]
        inside = real_tokens & (columns < shape.inputs)
        block = tl.load(x + tokens.to(tl.int64)[:, None] * shape.inputs + columns, inside, 0.0)
        weights = _load_weights(values, scales, rows, step * depth, shape, depth)
        sums = tl.dot(weights.to(block.dtype), tl.trans(block), sums, input_precision="ieee")
    return tl.trans(sums)


@triton.jit(do_not_specialize=["num_tokens"])
def _product(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    num_tokens: tl.tensor,
    shape: tl.constexpr,
    block_outputs: tl.constexpr,
    block_tokens: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    outputs: tl.constexpr = shape.outputs
    band_size: tl.constexpr = _TILES_PER_BAND * ((outputs + block_outputs - 1) // block_outputs)
    band_start, in_band = tl.program_id(0) // band_size * _TILES_PER_BAND, tl.program_id(0) % band_size
    band_tiles = tl.minimum(tl.cdiv(num_tokens, block_tokens) - band_start, _TILES_PER_BAND)
    tokens = (band_start + in_band % band_tiles) * block_tokens + tl.arange(0, block_tokens)
    rows = in_band // band_tiles * block_outputs + tl.arange(0, block_outputs)
    real_tokens = (tokens < num_tokens)[:, None]
    sums = sum_products(x, tokens, real_tokens, values, scales, rows % outputs, shape, depth)
    if bias is not None:
        sums += tl.load(bias + rows % outputs).to(tl.float32)[None, :]
    offsets = tokens.to(tl.int64)[:, None] * outputs + rows[None, :]
    tl.store(result + offsets, sums, real_tokens & (rows[None, :] < outputs))


def product(x: Tensor, matrix: PackedMatrix, dtype: torch.dtype, deterministic: bool) -> Tensor:
    """x @ matrix.T, summed in float32 and rounded to `dtype`."""
    outputs = len(matrix.values)
    result = x.new_empty(len(x), outputs, dtype=dtype)
    tile = product_tile(len(x), x.dtype, matrix.shape.bits > 0, deterministic)
    _product[(triton.cdiv(outputs, tile.rows) * triton.cdiv(len(x), tile.columns),)](
        *(x, matrix.values, matrix.scales, matrix.bias, result, len(x)),
        *(matrix.shape, tile.rows, tile.columns, tile.depth),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **UNFUSED,
    )
    return result


@triton.jit(do_not_specialize=["token_ids"])
def _embed(
    token_ids: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    shape: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, first = tl.program_id(0), tl.program_id(1) * block
    # The id of a padding token may be anything.
    row = tl.minimum(tl.maximum(tl.load(token_ids + token + tl.arange(0, 1)), 0), shape.outputs - 1)
    weights = _load_weights(values, scales, row, first, shape, block)
    columns = (first + tl.arange(0, block))[None, :]
    tl.store(result + token.to(tl.int64) * shape.inputs + columns, weights, columns < shape.inputs)


def embed(token_ids: Tensor, table: PackedMatrix, dtype: torch.dtype) -> Tensor:
    shape, block = table.shape, 1024
    result = table.values.new_empty(len(token_ids), shape.inputs, dtype=dtype)
    grid = len(token_ids), triton.cdiv(shape.inputs, block)
    _embed[grid](token_ids, table.values, table.scales, result, shape, block, **UNFUSED)
    return result
