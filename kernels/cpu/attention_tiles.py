"""The inner loops of attention in int16: rows times a block's keys, or times 64 columns of its values."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from radixserve.kernels.cpu.compiler import HAS_AVX512, inlined
from radixserve.kernels.cpu.elements import emit_load
from radixserve.kernels.cpu.functions import ceil_divide
from radixserve.kernels.cpu.instructions import INT64
from radixserve.kernels.cpu.integers import emit_load_interleaved, emit_load_pairs, emit_multiply_add_pairs
from radixserve.kernels.cpu.memory import Floats, Pointer, emit_move, emit_prefetch, on_stack
from radixserve.kernels.cpu.pages import BLOCK, Ahead
from radixserve.kernels.cpu.tiles import Rows, rows_from
from radixserve.kernels.cpu.vector import FLOATS_IR, LANES, splat

_PANELS = BLOCK // LANES  # that a tile takes at once
_TILE_ROWS = 4 if HAS_AVX512 else 1
_TILE_FLOATS = _TILE_ROWS * BLOCK
FEW_ROWS = 8  # up to so many wait for memory, so their tiles prefetch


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
    """An instruction that writes the int32 products of `height` rows and four panels."""

    def emit(element: str, context: Any, builder: Any, _: Any, values: Any) -> None:
        unpack = partial(cgutils.unpack_tuple, builder)
        x, panels, fetch = Rows(*unpack(values[0])), Panels(*unpack(values[1])), Fetch(*unpack(values[2]))
        runs = [unpack(run) for run in unpack(panels.runs)]
        pace = builder.sdiv(fetch.size, builder.mul(panels.steps, INT64(len(runs))))
        sums = [cgutils.alloca_once_value(builder, FLOATS_IR(0.0)) for _ in range(height * _PANELS)]
        for number, starts in enumerate(runs):
            with cgutils.for_range(builder, panels.steps) as loop:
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
            place = builder.gep(builder.bitcast(values[3], FLOATS_IR.as_pointer()), [INT64(index)])
            builder.store(emit_load(builder, "float32", held), place, align=1)

    def define(_: Any, x: Any, panels: Any, fetch: Any, result: Any) -> Any:
        return types.void(x, panels, fetch, result), partial(emit, panels[0][0][0].element)

    return intrinsic(define)


_TILE, _FETCHING_TILE = _tile(_TILE_ROWS, fetches=False), _tile(_TILE_ROWS, fetches=True)
_ONE_ROW_TILE = _tile(1, fetches=True)


def block_product(finish_row: Callable[[Any, int, Floats], None]) -> Any:
    """A product that hands each row's sums to `finish_row`, while they are still in registers."""

    def multiply(job: Any, x: Rows, rows: int, panels: Panels, fetch: Fetch) -> None:
        """The sums are exact, whatever the tile."""
        share, sums = ceil_divide(fetch.size, ceil_divide(rows, _TILE_ROWS)), on_stack(_TILE_FLOATS)
        # A tile may read rows past the last, which have room. That is cheaper than a tile of each height.
        for row in range(0, rows, _TILE_ROWS):
            source = rows_from(x, row)
            own = Fetch(fetch.chunks, fetch.start + row // _TILE_ROWS * share, share)
            if rows > FEW_ROWS:
                _TILE(source, panels, own, sums)
            elif rows > 1:
                _FETCHING_TILE(source, panels, own, sums)
            else:
                _ONE_ROW_TILE(source, panels, own, sums)
            for within in range(_TILE_ROWS):
                if row + within < rows:
                    finish_row(job, row + within, sums + within * BLOCK)

    multiply.__qualname__ = f"multiply{finish_row.__name__}"  # cached machine code is linked by name
    return inlined(multiply)
