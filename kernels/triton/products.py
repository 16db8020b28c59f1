"""Our own matrix product: for a few tokens, quantized weights, deterministic mode and float32 logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.formats.quantize import FP8
from radixserve.kernels.interface import PLAIN_ACTIVATIONS, Activation
from radixserve.kernels.triton.dependent_launch import (
    early_start,
    start_next,
    start_next_and_wait,
    wait_for_inputs,
)
from radixserve.kernels.triton.matrices import MatrixShape, PackedMatrix, load_weights, prefetch_weights
from radixserve.kernels.triton.product_tiles import count_splits, is_sliced, product_tile
from radixserve.kernels.triton.rowwise import apply_gate, gated_activation, to_fp8
from radixserve.kernels.triton.tiles import UNFUSED, Gpu

# Programs that run together share this many tiles of tokens, which then stay in the L2 cache.
_TILES_PER_BAND = tl.constexpr(8)
_SUM_BLOCK = 512


@triton.jit
def sum_products(
    starts: tl.tensor,
    real: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    split: tl.tensor,
    num_splits: tl.constexpr,
    shape: tl.constexpr,
    depth: tl.constexpr,
    slices: tl.constexpr,
) -> tl.tensor:
    """A float32 tile [tokens, rows], over one split of the inputs. `starts` points to the tokens'.

    With one slice it is summed in the order of the inputs. More take the steps in turn, each on its own warp.
    """
    dtype: tl.constexpr = starts.dtype.element_ty
    height: tl.constexpr = rows.shape[0]
    width: tl.constexpr = starts.shape[0]
    piece: tl.constexpr = depth if shape.codes is None else shape.codes.group
    num_steps: tl.constexpr = (shape.inputs - 1) // (depth * slices * num_splits) + 1
    first_step = split * num_steps
    # Hopper sums FP8 products with too few bits for a whole row, so each step's sum is added in float32.
    imprecise: tl.constexpr = depth if dtype.is_fp8() else None
    sums = tl.full([height, width] if slices == 1 else [slices, height, width], 0.0, tl.float32)
    for index in range(num_steps):
        step = tl.cast(first_step + index, tl.int32)
        if slices > 1:
            step = step * slices + tl.arange(0, slices)[:, None, None]
        for own in tl.static_range(0, depth, piece):
            # The left operand: Hopper takes only that one from registers, where weights are widened.
            weights = load_weights(values, scales, rows[:, None], step, depth, own, shape, dtype)
            columns = step * depth + own + tl.arange(0, piece)[:, None]
            block = tl.load(tl.trans(starts) + columns, tl.trans(real) & (columns < shape.inputs), 0.0)
            sums = tl.dot(weights, block, sums, input_precision="ieee", max_num_imprecise_acc=imprecise)
    start_next()
    if slices > 1:
        sums = tl.sum(sums, 0)
    if values.dtype.element_ty.is_fp8():
        sums *= tl.load(scales + rows)[:, None]
    return tl.trans(sums)


@triton.jit
def tile_of_rows(
    index: tl.tensor, block: tl.constexpr, outputs: tl.constexpr, gate: tl.constexpr
) -> tl.tensor:
    """With a gate, a tile has the same rows of both halves. Past the end, rows start again."""
    rows = tl.arange(0, block)
    if gate is None:
        rows = (index * block + rows) % outputs
    else:
        half: tl.constexpr = block // 2
        rows = (index * half + rows % half) % (outputs // 2) + rows // half * (outputs // 2)
    return rows


@triton.jit
def store_tile(
    result: tl.tensor,
    tokens: tl.tensor,
    real: tl.tensor,
    index: tl.tensor,
    sums: tl.tensor,
    outputs: tl.constexpr,
    gate: tl.constexpr,
) -> None:
    """The sums for `tile_of_rows`. They are rounded before the gate, as they are when it runs by itself."""
    width: tl.constexpr = outputs if gate is None else outputs // 2
    if gate is not None:
        halves = sums.to(result.dtype.element_ty).to(tl.float32).reshape(sums.shape[0], 2, sums.shape[1] // 2)
        gates, ups = halves.permute(0, 2, 1).split()
        sums = apply_gate(ups, gates, gate)
    columns = (index * sums.shape[1] + tl.arange(0, sums.shape[1]))[None, :]
    tl.store(result + tokens.to(tl.int64) * width + columns, sums, real & (columns < width))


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
    gate: tl.constexpr,
    num_splits: tl.constexpr,
    block_outputs: tl.constexpr,
    block_tokens: tl.constexpr,
    depth: tl.constexpr,
    slices: tl.constexpr,
) -> None:
    """Each split of the inputs has a result of its own."""
    program, split = tl.program_id(0), tl.program_id(1)
    num_row_tiles: tl.constexpr = (shape.outputs + block_outputs - 1) // block_outputs
    band_size: tl.constexpr = _TILES_PER_BAND * num_row_tiles
    band_start, in_band = program // band_size * _TILES_PER_BAND, program % band_size
    band_tiles = tl.minimum(tl.cdiv(num_tokens, block_tokens) - band_start, _TILES_PER_BAND)
    tokens = ((band_start + in_band % band_tiles) * block_tokens + tl.arange(0, block_tokens))[:, None]
    rows, real = tile_of_rows(in_band // band_tiles, block_outputs, shape.outputs, gate), tokens < num_tokens
    starts = x + tokens.to(tl.int64) * shape.inputs
    if slices > 1:
        prefetch_weights(values, rows[:, None], shape)
    wait_for_inputs()
    sums = sum_products(starts, real, values, scales, rows, split, num_splits, shape, depth, slices)
    if token_scales is not None:
        sums *= tl.load(token_scales + tokens, real, 0.0)
    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32)[None, :] * (split == 0)
    store_tile(result, split * num_tokens + tokens, real, in_band // band_tiles, sums, shape.outputs, gate)


@triton.jit(do_not_specialize=["count"])
def _sum_splits(
    parts: tl.tensor, result: tl.tensor, count: tl.tensor, num_splits: tl.constexpr, block: tl.constexpr
) -> None:
    start_next_and_wait()
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    total = tl.load(parts + offsets, offsets < count)
    for split in tl.static_range(1, num_splits):
        total += tl.load(parts + split * count + offsets, offsets < count)
    tl.store(result + offsets, total, offsets < count)


def multiplicand(
    x: Tensor, matrix: PackedMatrix, num_tokens: int, deterministic: bool
) -> tuple[Tensor, Tensor | None]:
    """x as the matrix's product takes it, with any scales of its tokens."""
    if matrix.order is not None:
        x = x.index_select(1, matrix.order)
    # The fewest tokens only wait for the weights, so rounding them would just cost a launch.
    rounds = matrix.values.dtype == FP8 and not is_sliced(num_tokens, deterministic)
    return to_fp8(x) if rounds else (x, None)


def fusable(gate: Activation | None) -> Activation | None:
    """The activation, if `store_tile` can apply it."""
    return None if gate in PLAIN_ACTIVATIONS else gate


def product(
    x: Tensor,
    matrix: PackedMatrix,
    dtype: torch.dtype,
    gpu: Gpu,
    deterministic: bool,
    gate: Activation | None = None,
) -> Tensor:
    """x @ matrix.T, summed in float32 and rounded to `dtype`, and then its gated activation."""
    shape, (x, token_scales) = matrix.shape, multiplicand(x, matrix, len(x), deterministic)
    tile, options = product_tile(gpu, len(x), shape, x.dtype, deterministic), early_start(x.device)
    num_splits = 1 if deterministic else count_splits(gpu, tile, len(x), shape)
    fused_gate = fusable(gate) if num_splits == 1 else None
    result = x.new_empty(len(x), shape.outputs // (2 if fused_gate else 1), dtype=dtype)
    parts = result if num_splits == 1 else x.new_empty(num_splits, *result.shape, dtype=torch.float32)
    _product[triton.cdiv(shape.outputs, tile.rows) * triton.cdiv(len(x), tile.columns), num_splits](
        *(x, token_scales, matrix.values, matrix.scales, matrix.bias, parts, len(x), shape, fused_gate),
        *(num_splits, tile.rows, tile.columns, tile.depth, tile.slices),
        **tile.options(),
        **options,
    )
    if num_splits > 1:
        count = result.numel()
        _sum_splits[(triton.cdiv(count, _SUM_BLOCK),)](
            parts, result, count, num_splits, _SUM_BLOCK, **UNFUSED, **options
        )
    return gated_activation(result, gate) if gate and not fused_gate else result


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
    slices: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0) * block_tokens + tl.arange(0, block_tokens))[:, None]
    head, rows = tl.program_id(1), tl.program_id(2) * block_outputs + tl.arange(0, block_outputs)
    heads, real = tokens.to(tl.int64) * tl.num_programs(1) + head, tokens < num_tokens
    starts, own_rows = x + heads * (shape.inputs + num_kept), head * shape.outputs + rows % shape.outputs
    sums = sum_products(starts, real, values, None, own_rows, 0, 1, shape, depth, slices)
    columns, width = rows[None, :], shape.outputs + num_kept
    is_kept = (columns >= shape.outputs) & (columns < width)
    kept = tl.load(starts + shape.inputs + columns - shape.outputs, real & is_kept, 0.0)
    tl.store(
        result + heads * width + columns,
        tl.where(is_kept, kept.to(tl.float32), sums),
        real & (columns < width),
    )


def head_product(x: Tensor, weight: Tensor, gpu: Gpu, deterministic: bool) -> Tensor:
    """As `Operations.linear_heads`."""
    num_heads, outputs, inputs = weight.shape
    shape, num_kept = MatrixShape(outputs, inputs, 8 * weight.itemsize), x.shape[1] // num_heads - inputs
    tile = product_tile(gpu, len(x), shape, x.dtype, deterministic)
    result = x.new_empty(len(x), num_heads * (outputs + num_kept))
    _head_product[triton.cdiv(len(x), tile.columns), num_heads, triton.cdiv(outputs + num_kept, tile.rows)](
        *(x, weight, result, len(x), shape, num_kept, tile.rows, tile.columns, tile.depth, tile.slices),
        **tile.options(),
    )
    return result
