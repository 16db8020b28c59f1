"""Our own matrix product: for quantized weights, deterministic mode, float32 logits and heads' matrices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.formats.quantize import FP8
from radixserve.kernels.triton.codes import GROUP, widen_codes
from radixserve.kernels.triton.matrices import MatrixShape, PackedMatrix, load_codes, widen
from radixserve.kernels.triton.rowwise import to_fp8
from radixserve.kernels.triton.tiles import UNFUSED, Gpu, count_splits, product_tile

# Programs that run together share this many tiles of tokens, which then stay in the L2 cache.
_TILES_PER_BAND = tl.constexpr(8)
_SUM_BLOCK = 512


@triton.jit
def _add_product(
    sums: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    """The weights are the left operand: Hopper takes only that one from registers, where they are widened."""
    depth: tl.constexpr = weights.shape[1]
    columns = (first + tl.arange(0, depth))[None, :]
    block = tl.load(starts + columns, real & (columns < shape.inputs), 0.0)
    # Hopper sums FP8 products with too few bits for a whole row, so each step's sum is added in float32.
    imprecise: tl.constexpr = depth if block.dtype.is_fp8() else None
    return tl.dot(weights, tl.trans(block), sums, input_precision="ieee", max_num_imprecise_acc=imprecise)


@triton.jit
def sum_products(
    starts: tl.tensor,
    real: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    first_step: tl.tensor,
    num_steps: tl.constexpr,
    shape: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tensor:
    """A float32 tile [tokens, rows], summed in the order of the inputs. `starts` points to the tokens'."""
    dtype: tl.constexpr = starts.dtype.element_ty
    sums = tl.full([rows.shape[0], starts.shape[0]], 0.0, tl.float32)
    for index in range(num_steps):
        step = first_step + index
        if shape.codes is not None:
            for own in tl.static_range(depth // GROUP):
                weights = widen_codes(
                    values, scales, rows, tl.cast(step, tl.int32), depth // GROUP, own, shape
                )
                sums = _add_product(sums, weights.to(dtype), starts, real, step * depth + own * GROUP, shape)
        elif shape.bits:
            groups_per_run: tl.constexpr = 8 // shape.bits
            runs_per_step: tl.constexpr = depth // (GROUP * groups_per_run)
            for run in tl.static_range(runs_per_step):
                codes = load_codes(values, rows, step * runs_per_step + run, shape)
                for half in tl.static_range(groups_per_run):
                    group = (step * runs_per_step + run) * groups_per_run + half
                    weights = widen(codes, scales, rows, group, half, shape, dtype)
                    sums = _add_product(sums, weights, starts, real, group * GROUP, shape)
        else:
            columns = (step * depth + tl.arange(0, depth))[None, :]
            weights = tl.load(
                values + rows.to(tl.int64)[:, None] * shape.inputs + columns, columns < shape.inputs, 0.0
            )
            sums = _add_product(sums, weights, starts, real, step * depth, shape)
    if dtype.is_fp8():
        sums *= tl.load(scales + rows)[:, None]
    return tl.trans(sums)


@triton.jit(do_not_specialize=["num_tokens"])
def _product(
    x: tl.tensor,
    token_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    num_tokens: tl.tensor,
    shape: tl.constexpr,
    block_outputs: tl.constexpr,
    block_tokens: tl.constexpr,
    depth: tl.constexpr,
    num_steps: tl.constexpr,
) -> None:
    """Each split of the inputs has a result of its own."""
    outputs: tl.constexpr = shape.outputs
    band_size: tl.constexpr = _TILES_PER_BAND * ((outputs + block_outputs - 1) // block_outputs)
    band_start, in_band = tl.program_id(0) // band_size * _TILES_PER_BAND, tl.program_id(0) % band_size
    band_tiles = tl.minimum(tl.cdiv(num_tokens, block_tokens) - band_start, _TILES_PER_BAND)
    tokens = ((band_start + in_band % band_tiles) * block_tokens + tl.arange(0, block_tokens))[:, None]
    rows = in_band // band_tiles * block_outputs + tl.arange(0, block_outputs)
    real, split = tokens < num_tokens, tl.program_id(1)
    starts = x + tokens.to(tl.int64) * shape.inputs
    sums = sum_products(
        starts, real, values, scales, rows % outputs, split * num_steps, num_steps, shape, depth
    )
    if token_scales is not None:
        sums *= tl.load(token_scales + tokens, real, 0.0)
    if bias is not None:
        sums += tl.load(bias + rows % outputs).to(tl.float32)[None, :] * (split == 0)
    offsets = (split * num_tokens + tokens).to(tl.int64) * outputs + rows[None, :]
    tl.store(result + offsets, sums, real & (rows[None, :] < outputs))


@triton.jit(do_not_specialize=["count"])
def _sum_splits(
    parts: tl.tensor, result: tl.tensor, count: tl.tensor, num_splits: tl.constexpr, block: tl.constexpr
) -> None:
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    total = tl.load(parts + offsets, offsets < count)
    for split in tl.static_range(1, num_splits):
        total += tl.load(parts + split * count + offsets, offsets < count)
    tl.store(result + offsets, total, offsets < count)


def multiplicand(x: Tensor, matrix: PackedMatrix) -> tuple[Tensor, Tensor | None]:
    """x as the matrix's product takes it, with any scales of its tokens."""
    if matrix.order is not None:
        x = x.index_select(1, matrix.order)
    return to_fp8(x) if matrix.values.dtype == FP8 else (x, None)


def product(x: Tensor, matrix: PackedMatrix, dtype: torch.dtype, gpu: Gpu, deterministic: bool) -> Tensor:
    """x @ matrix.T, summed in float32 and rounded to `dtype`."""
    shape, (x, token_scales) = matrix.shape, multiplicand(x, matrix)
    result = x.new_empty(len(x), shape.outputs, dtype=dtype)
    tile = product_tile(len(x), x.dtype, shape.bits > 0, deterministic)
    is_whole = deterministic or len(x) > 16
    num_splits = 1 if is_whole else count_splits(gpu, tile, shape.outputs, shape.inputs)
    parts = result if num_splits == 1 else x.new_empty(num_splits, *result.shape, dtype=torch.float32)
    _product[triton.cdiv(shape.outputs, tile.rows) * triton.cdiv(len(x), tile.columns), num_splits](
        *(x, token_scales, matrix.values, matrix.scales, matrix.bias, parts, len(x), shape),
        *(tile.rows, tile.columns, tile.depth, triton.cdiv(shape.inputs, tile.depth * num_splits)),
        **tile.options(),
    )
    if num_splits > 1:
        count = result.numel()
        _sum_splits[(triton.cdiv(count, _SUM_BLOCK),)](
            parts, result, count, num_splits, _SUM_BLOCK, **UNFUSED
        )
    return result


@triton.jit(do_not_specialize=["num_tokens"])
def _head_product(
    x: tl.tensor,
    values: tl.tensor,
    result: tl.tensor,
    num_tokens: tl.tensor,
    shape: tl.constexpr,
    num_kept: tl.constexpr,
    block_outputs: tl.constexpr,
    block_tokens: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0) * block_tokens + tl.arange(0, block_tokens))[:, None]
    head, rows = tl.program_id(1), tl.program_id(2) * block_outputs + tl.arange(0, block_outputs)
    heads, real = tokens.to(tl.int64) * tl.num_programs(1) + head, tokens < num_tokens
    starts, own_rows = x + heads * (shape.inputs + num_kept), head * shape.outputs + rows % shape.outputs
    sums = sum_products(
        starts, real, values, None, own_rows, 0, (shape.inputs + depth - 1) // depth, shape, depth
    )
    columns, width = rows[None, :], shape.outputs + num_kept
    is_kept = (columns >= shape.outputs) & (columns < width)
    kept = tl.load(starts + shape.inputs + columns - shape.outputs, real & is_kept, 0.0)
    tl.store(
        result + heads * width + columns,
        tl.where(is_kept, kept.to(tl.float32), sums),
        real & (columns < width),
    )


def head_product(x: Tensor, weight: Tensor, deterministic: bool) -> Tensor:
    """As `Operations.linear_heads`."""
    num_heads, outputs, inputs = weight.shape
    num_kept, tile = x.shape[1] // num_heads - inputs, product_tile(len(x), x.dtype, False, deterministic)
    result = x.new_empty(len(x), num_heads * (outputs + num_kept))
    _head_product[triton.cdiv(len(x), tile.columns), num_heads, triton.cdiv(outputs + num_kept, tile.rows)](
        *(
            x,
            weight,
            result,
            len(x),
            MatrixShape(outputs, inputs, 0, 0),
            num_kept,
            tile.rows,
            tile.columns,
            tile.depth,
        ),
        **tile.options(),
    )
    return result
