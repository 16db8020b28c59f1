"""The inner loops of attention in int16: rows times a block's keys, or times 64 columns of its values."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from radixserve.kernels.cpu.compiler import HAS_AVX512, inlined
from radixserve.kernels.cpu.elements import emit_load, store
from radixserve.kernels.cpu.functions import ceil_divide
from radixserve.kernels.cpu.instructions import INT64
from radixserve.kernels.cpu.integers import emit_load_interleaved, emit_load_pairs, emit_multiply_add_pairs
from radixserve.kernels.cpu.memory import Floats, Pointer, emit_move, emit_prefetch, on_stack
from radixserve.kernels.cpu.pages import BLOCK, Ahead
from radixserve.kernels.cpu.tiles import Rows, rows_from
from radixserve.kernels.cpu.vector import FLOATS_IR, LANES, splat

_PANELS = BLOCK // LANES  # that a tile takes at once
TILE_HEIGHT = 4 if HAS_AVX512 else 1
_TILE_FLOATS = TILE_HEIGHT * BLOCK
FEW_ROWS = 8  # up to so many wait for memory, so their tiles prefetch
_INTERLEAVES = HAS_AVX512  # AVX2 has neither registers nor adders to spare for other work within a tile


class Fetch(NamedTuple):
    """Bytes of the next block's chunks to prefetch. A copy's tiles try again, as AMD's cores drop many."""

    chunks: Ahead
    start: int
    size: int


class Panels(NamedTuple):
    """Of pairs that are ready, or of int16 that a tile pairs up as it reads them. Sizes count elements."""

    runs: tuple[tuple[Pointer, ...], ...]  # where the four panels start, for each part of the depth
    steps: int  # in each run
    stride: int  # from one step to the next. An int16's partner lies half way
    offset: int  # from every start


@inlined
def four_from(first: Pointer, stride: int) -> tuple[Pointer, ...]:
    return first, first + stride, first + 2 * stride, first + 3 * stride


def _emit_vector(builder: Any, element: str, panels: Panels, start: Any, step: Any) -> Any:
    place = builder.gep(start, [builder.add(panels.offset, builder.mul(step, panels.stride))])
    if element != "int16":
        return emit_load_pairs(builder, "int16x2", place)
    return emit_load_interleaved(builder, place, emit_move(builder, place, (panels.stride, 1)))


def _tile(height: int, fetches: bool) -> Any:
    """An instruction that adds some steps of each run to the int32 sums of `height` rows and four panels."""

    def emit(element: str, context: Any, builder: Any, _: Any, values: Any) -> None:
        unpack = partial(cgutils.unpack_tuple, builder)
        x, panels, fetch = Rows(*unpack(values[0])), Panels(*unpack(values[1])), Fetch(*unpack(values[2]))
        runs, (first, stop, result) = [unpack(run) for run in unpack(panels.runs)], values[3:]
        pace = builder.sdiv(fetch.size, builder.mul(panels.steps, INT64(len(runs))))
        first_sums = (emit_load(builder, "float32", result, index) for index in range(height * _PANELS))
        sums = [cgutils.alloca_once_value(builder, each) for each in first_sums]
        for number, starts in enumerate(runs):
            with cgutils.for_range(builder, stop, start=first) as loop:
                step = builder.add(loop.index, builder.mul(panels.steps, INT64(number)))
                vectors = [_emit_vector(builder, element, panels, start, loop.index) for start in starts]
                for chunk in unpack(fetch.chunks) if fetches else ():
                    emit_prefetch(builder, emit_move(builder, chunk, (fetch.start, 1), (step, pace)))
                for row in range(height):
                    place = emit_move(builder, x.data, (4 * row, x.stride), (step, 4))
                    factor = splat(builder, builder.load(place))
                    for held, vector in zip(sums[row * _PANELS :], vectors, strict=False):
                        total = emit_multiply_add_pairs(builder, factor, vector, builder.load(held))
                        builder.store(total, held)
        for index, held in enumerate(sums):
            place = builder.gep(builder.bitcast(result, FLOATS_IR.as_pointer()), [INT64(index)])
            builder.store(emit_load(builder, "float32", held), place, align=1)

    def define(_: Any, x: Any, panels: Any, fetch: Any, first: Any, stop: Any, result: Any) -> Any:
        signature = types.void(x, panels, fetch, types.int64, types.int64, result)
        return signature, partial(emit, panels[0][0][0].element)

    return intrinsic(define)


_TILE, _FETCHING_TILE = _tile(TILE_HEIGHT, fetches=False), _tile(TILE_HEIGHT, fetches=True)
_ONE_ROW_TILE = _tile(1, fetches=True)


@inlined
def count_left_over(rows: int) -> int:
    """The rows that a `block_product` doesn't give to `work_on_row`: all, unless it interleaves."""
    return TILE_HEIGHT if _INTERLEAVES and rows > FEW_ROWS else rows


def block_product(
    finish_tile: Callable[[Any, int, int, Floats], None], work_on_row: Callable[[Any, int], None], lead: int
) -> Any:
    """A product that hands the sums of a range of rows to `finish_tile`, while they are still in registers.

    Between parts of a tile, it calls `work_on_row` for the rows that lie `lead` ahead, or behind if that is
    negative. `count_left_over` rows are left to the caller: the first ones, or for a negative lead the last.
    """

    def multiply(job: Any, x: Rows, rows: int, panels: Panels, fetch: Fetch) -> None:
        """The sums are exact, whatever the tile."""
        share, sums = ceil_divide(fetch.size, ceil_divide(rows, TILE_HEIGHT)), on_stack(_TILE_FLOATS)
        # A tile may read rows past the last, which have room. That is cheaper than a tile of each height.
        for row in range(0, rows, TILE_HEIGHT):
            source, steps = rows_from(x, row), panels.steps
            own = Fetch(fetch.chunks, fetch.start + row // TILE_HEIGHT * share, share)
            for offset in range(0, _TILE_FLOATS, LANES):
                store(sums + offset, 0.0)
            if rows > FEW_ROWS:
                for part in range(TILE_HEIGHT):
                    first, stop = part * steps // TILE_HEIGHT, (part + 1) * steps // TILE_HEIGHT
                    _TILE(source, panels, own, first, stop, sums)
                    if _INTERLEAVES and row + part < rows and 0 <= row + part + lead < rows:
                        work_on_row(job, row + part + lead)
            elif rows > 1:
                _FETCHING_TILE(source, panels, own, 0, steps, sums)
            else:
                _ONE_ROW_TILE(source, panels, own, 0, steps, sums)
            finish_tile(job, row, min(row + TILE_HEIGHT, rows), sums)

    multiply.__qualname__ = f"multiply{finish_tile.__name__}"  # cached machine code is linked by name
    return inlined(multiply)
