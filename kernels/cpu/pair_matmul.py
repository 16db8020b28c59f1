"""Multiply activations that are rounded to 16 or 8 bits by packed weights.

A task takes the depth a piece at a time, so its part of the strip stays in the nearest cache while the rows
pass by, however deep the matrix is. A row's pieces are added from first to last, whatever the tile.
"""

from radixserve.kernels.cpu import winograd
from radixserve.kernels.cpu.compiler import READS_ONE_STREAM, inlined, kernel
from radixserve.kernels.cpu.elements import is_quads, vector_bytes
from radixserve.kernels.cpu.integers import GROUP_STEPS
from radixserve.kernels.cpu.matmul import (
    Multiplication,
    block_of,
    destination_of,
    finish_sums,
    start_sums,
    strip_of,
)
from radixserve.kernels.cpu.memory import Pointer, add_bytes, cast, on_stack, prefetch
from radixserve.kernels.cpu.pair_tiles import HEIGHTS, TALL_ROWS, WIDE_BYTES, Tile, multiply_tile
from radixserve.kernels.cpu.rounding import PIECE_STEPS, next_piece
from radixserve.kernels.cpu.tiles import (
    ONE_STREAM_AHEAD,
    PLANE_STEPS,
    PLANES,
    ROUND,
    STRIP,
    Strip,
    plane_strides,
    prefetch_destination,
    prefetch_from,
    rows_from,
)
from radixserve.kernels.cpu.vector import LANES
from radixserve.kernels.cpu.winograd_tiles import (
    COLUMN_TERM_FLOATS,
    WINOGRAD_ROWS,
    multiply_widening_tile,
    multiply_winograd_tile,
)

BLOCK_ROWS = 264
_BLOCK_FLOATS = BLOCK_ROWS * STRIP
_ROW_MULTIPLE = 4  # lower tiles can't keep the multipliers busy
# int8 scales its sums twice as often as int16. A tile this low can do so beside the products that follow.
_QUAD_ROWS = min(6, HEIGHTS[0])
_NEAR_BYTES = ONE_STREAM_AHEAD if READS_ONE_STREAM else 512
_WIDENED_STEPS = PIECE_STEPS + ROUND  # Winograd's tile widens a round ahead
_PLANE_BYTES = _WIDENED_STEPS // PLANES * WIDE_BYTES
_WIDENED_FLOATS = _WIDENED_STEPS * STRIP


@inlined
def _tile_height(rows_left: int, tallest: int) -> int:
    for height in HEIGHTS:
        if height <= min(rows_left, tallest) and not (height == 12 and rows_left == 16):  # 8 and 8 are faster
            return height
    return 1


@kernel(Multiplication)
def multiply_pairs(jobs: Pointer, task: int, _: int) -> None:
    """One block of rows times one strip."""
    job, weights = jobs[0], jobs[0].weights
    index, first_row, num_rows = block_of(job, task, _ROW_MULTIPLE)
    x, result = rows_from(job.x, first_row), rows_from(job.result, first_row)
    whole, column_scales = strip_of(weights, index), weights.column_scales + index * STRIP
    sums = on_stack(_BLOCK_FLOATS)
    # The same strides as `whole` has, but LLVM sees that these are constant.
    panel_stride, plane_stride, round_stride = plane_strides(
        weights.plane_bytes, PLANE_STEPS * vector_bytes(whole.data)
    )
    prefetch(column_scales + STRIP)
    prefetch(column_scales + STRIP + LANES)
    tallest = _QUAD_ROWS if is_quads(whole.data) and num_rows > HEIGHTS[0] else HEIGHTS[0]
    is_narrow, column_terms = vector_bytes(whole.data) < WIDE_BYTES, on_stack(COLUMN_TERM_FLOATS)
    by_winograd = is_narrow and winograd.applies(weights.input_scales, num_rows)
    if by_winograd:
        tallest = WINOGRAD_ROWS
    # A lone tile fetches just ahead of itself. Several take turns to fetch the next piece.
    first_height = _tile_height(num_rows, tallest)
    distance = _NEAR_BYTES if first_height == num_rows else PIECE_STEPS // ROUND * round_stride
    row_step = round_stride / num_rows
    # A tall first tile widens the piece for the others.
    widens = is_narrow and first_height >= TALL_ROWS
    room = cast(on_stack(_WIDENED_FLOATS), "int16x2")
    widened = Strip(room, PLANES * _PLANE_BYTES, _PLANE_BYTES, PLANE_STEPS * WIDE_BYTES, whole.scales)
    for start in range(0, weights.depth, PIECE_STEPS):
        steps = min(PIECE_STEPS, weights.depth - start)
        data, scales = (
            add_bytes(whole.data, start // ROUND * round_stride),
            whole.scales + start // GROUP_STEPS * STRIP,
        )
        strip = Strip(data, panel_stride, plane_stride, round_stride, scales)
        is_last, row = start + steps == weights.depth, 0
        while row < num_rows:
            height, own = _tile_height(num_rows - row, tallest), sums + row * STRIP
            if start == 0:
                start_sums(job, own, first_row + row, height, index)
            if is_last:
                prefetch_destination(destination_of(rows_from(result, row), index, job.finish), height)
            first = cast(data, "uint8") + distance + int(row * row_step * (steps // ROUND))
            ahead = prefetch_from(first, strip, int(height * row_step + 0.99))
            factors = rows_from(x, row).data
            tile = Tile(factors, height, strip, steps, column_scales, own, ahead, widened)
            wide_tile = Tile(factors, height, widened, steps, column_scales, own, ahead, widened)
            if by_winograd and not row:
                multiply_widening_tile(tile, column_terms)
            elif not widens or not row:
                multiply_tile(tile)
            elif by_winograd and height == WINOGRAD_ROWS:
                multiply_winograd_tile(wide_tile, column_terms)
            else:
                multiply_tile(wide_tile)
            row += height
        x = next_piece(x)
    finish_sums(job, sums, first_row, num_rows, index)
