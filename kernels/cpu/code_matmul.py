"""Multiply activations by a checkpoint's own codes, and look up their rows."""

from radixserve.kernels.cpu.code_tiles import (
    DIRECT_ROWS,
    TALLEST,
    TALLEST_DIRECT,
    UNPACKED_FLOATS,
    Piece,
    Tile,
    multiply_directly,
    multiply_unpacked,
    unpack,
    widen_column,
)
from radixserve.kernels.cpu.compiler import inlined, kernel
from radixserve.kernels.cpu.functions import ceil_divide
from radixserve.kernels.cpu.matmul import (
    Lookup,
    Multiplication,
    Weights,
    block_of,
    destination_of,
    finish_sums,
    start_sums,
)
from radixserve.kernels.cpu.memory import Floats, Pointer, cast, on_stack
from radixserve.kernels.cpu.rounding import PIECE_GROUPS, PIECE_SIZE, next_piece
from radixserve.kernels.cpu.tiles import STRIP, Rows, prefetch_destination, rows_from, tile_height
from radixserve.kernels.formats.quantize import GROUP_SIZE

BLOCK_ROWS = 132
_BLOCK_FLOATS = BLOCK_ROWS * STRIP


@inlined
def _piece_of(weights: Weights, strip: int, start: int, unpacked: Floats) -> Piece:
    num_groups, first = weights.inputs // GROUP_SIZE, start // GROUP_SIZE
    number = strip * ceil_divide(weights.inputs, PIECE_SIZE) + start // PIECE_SIZE
    factors = cast(weights.scales, "uint8") + number * weights.round_bytes
    count = min(PIECE_GROUPS, num_groups - first)
    return Piece(weights.data, weights.plane_bytes, strip * num_groups + first, count, factors, unpacked)


@kernel(Multiplication)
def multiply_codes(jobs: Pointer, task: int, _: int) -> None:
    """One block of rows times one strip."""
    job, weights = jobs[0], jobs[0].weights
    index, first, num_rows = block_of(job, task, TALLEST)
    x, result = rows_from(job.x, first), rows_from(job.result, first)
    sums, unpacked = on_stack(_BLOCK_FLOATS), on_stack(UNPACKED_FLOATS)
    is_direct = num_rows <= DIRECT_ROWS
    start_sums(job, sums, first, num_rows, index)
    for start in range(0, weights.inputs, PIECE_SIZE):
        piece, row = _piece_of(weights, index, start, unpacked), 0
        if not is_direct:
            unpack(piece)
        while row < num_rows:
            height = tile_height(num_rows - row, TALLEST_DIRECT if is_direct else TALLEST)
            if start + PIECE_SIZE >= weights.inputs:
                prefetch_destination(destination_of(rows_from(result, row), index, job.finish), height)
            tile = Tile(rows_from(x, row).data, x.stride, height, sums + row * STRIP)
            if is_direct:
                multiply_directly(piece, tile)
            else:
                multiply_unpacked(piece, tile)
            row += height
        x = next_piece(x) if weights.round_kernel else Rows(x.data + PIECE_SIZE, x.stride)
    finish_sums(job, sums, first, num_rows, index)


@kernel(Lookup)
def look_up_codes(jobs: Pointer, token: int, _: int) -> None:
    token_ids, weights, result = jobs[0]
    strip, column = divmod(token_ids[token], STRIP)
    unpacked = on_stack(UNPACKED_FLOATS)
    for start in range(0, weights.inputs, PIECE_SIZE):
        piece = _piece_of(weights, strip, start, unpacked)
        unpack(piece)
        widen_column(piece, column, result + token * weights.inputs + start)
