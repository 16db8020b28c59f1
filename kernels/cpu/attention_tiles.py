"""The inner loops of attention in int16: rows times a block's keys, or times 64 columns of its values."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from radixserve.kernels.cpu.compiler import HAS_AVX512, inlined
from radixserve.kernels.cpu.elements import emit_load
from radixserve.kernels.cpu.functions import ceil_divide
from radixserve.kernels.cpu.instructions import INT64
from radixserve.kernels.cpu.integers import emit_load_pairs, emit_multiply_add_pairs
from radixserve.kernels.cpu.memory import Floats, emit_move, emit_prefetch, on_stack
from radixserve.kernels.cpu.pages import BLOCK, Ahead
from radixserve.kernels.cpu.tiles import Rows, rows_from
from radixserve.kernels.cpu.vector import FLOATS_IR, LANES, splat

_PANELS = BLOCK // LANES  # that a tile takes at once
_TILE_ROWS = 4 if HAS_AVX512 else 1
_TILE_FLOATS = _TILE_ROWS * BLOCK
_FEW_ROWS = 8  # up to so many wait for memory, so their tiles prefetch


class Fetch(NamedTuple):
    """Bytes of each of the next block's chunks, to prefetch again: AMD's cores drop many first tries."""

    chunks: Ahead
    start: int
    size: int


def _tile(height: int, fetches: bool) -> Any:
    """An instruction that writes the int32 products of `height` rows and four panels of pairs."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        x, x_stride, panels, depth, steps, result, fetch = values
        chunks, start, size = cgutils.unpack_tuple(builder, fetch)
        pace = builder.sdiv(size, steps)

        def move(pointer: Any, stride: Any, times: int, offset: Any) -> Any:
            return builder.gep(pointer, [builder.add(builder.mul(stride, INT64(times)), offset)])

        sums = [cgutils.alloca_once_value(builder, FLOATS_IR(0.0)) for _ in range(height * _PANELS)]
        with cgutils.for_range(builder, steps) as loop:
            offset = builder.mul(loop.index, INT64(LANES))
            places = [move(panels, depth, panel * LANES, offset) for panel in range(_PANELS)]
            vectors = [emit_load_pairs(builder, "int16x2", place) for place in places]
            for chunk in cgutils.unpack_tuple(builder, chunks) if fetches else ():
                emit_prefetch(builder, emit_move(builder, chunk, (start, 1), (loop.index, pace)))
            for row in range(height):
                factor = splat(builder, builder.load(move(x, x_stride, row, loop.index)))
                for held, vector in zip(sums[row * _PANELS :], vectors, strict=False):
                    builder.store(emit_multiply_add_pairs(builder, factor, vector, builder.load(held)), held)
        for index, held in enumerate(sums):
            place = builder.gep(builder.bitcast(result, FLOATS_IR.as_pointer()), [INT64(index)])
            builder.store(emit_load(builder, "float32", held), place, align=1)

    def define(
        _: Any, x: Any, x_stride: Any, panels: Any, depth: Any, steps: Any, result: Any, fetch: Any
    ) -> Any:
        return types.void(x, types.int64, panels, types.int64, types.int64, result, fetch), emit

    return intrinsic(define)


_TILE, _FETCHING_TILE = _tile(_TILE_ROWS, fetches=False), _tile(_TILE_ROWS, fetches=True)
_ONE_ROW_TILE = _tile(1, fetches=True)


def block_product(finish_row: Callable[[Any, int, Floats], None]) -> Any:
    """A product that hands each row's sums to `finish_row`, while they are still in registers."""

    def multiply(job: Any, x: Rows, rows: int, panels: Floats, depth: int, steps: int, fetch: Fetch) -> None:
        """The first `steps` of panels that have `depth`. The sums are exact, whatever the tile."""
        share, sums = ceil_divide(fetch.size, ceil_divide(rows, _TILE_ROWS)), on_stack(_TILE_FLOATS)
        # A tile may read rows past the last, which have room. That is cheaper than a tile of each height.
        for row in range(0, rows, _TILE_ROWS):
            source = rows_from(x, row).data
            own = Fetch(fetch.chunks, fetch.start + row // _TILE_ROWS * share, share)
            if rows > _FEW_ROWS:
                _TILE(source, x.stride, panels, depth, steps, sums, own)
            elif rows > 1:
                _FETCHING_TILE(source, x.stride, panels, depth, steps, sums, own)
            else:
                _ONE_ROW_TILE(source, x.stride, panels, depth, steps, sums, own)
            for within in range(_TILE_ROWS):
                if row + within < rows:
                    finish_row(job, row + within, sums + within * BLOCK)

    multiply.__qualname__ = f"multiply{finish_row.__name__}"  # cached machine code is linked by name
    return inlined(multiply)
