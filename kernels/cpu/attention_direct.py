"""Attention in float32 for a few rows, which multiply the KV where it lies in its pages.

A widened copy of a block pays only if many rows use it. Each sum here runs in the same order as there.
"""

from itertools import product
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from radixserve.kernels.cpu.compiler import HAS_AVX512, compiled, inlined, kernel
from radixserve.kernels.cpu.elements import emit_load, load, store
from radixserve.kernels.cpu.functions import round_up
from radixserve.kernels.cpu.instructions import INT64
from radixserve.kernels.cpu.memory import Floats, Pointer, Stored, cast, emit_move, emit_prefetch, on_stack
from radixserve.kernels.cpu.pages import BLOCK, Read, chunk_in_place
from radixserve.kernels.cpu.softmax import Softmax, weigh
from radixserve.kernels.cpu.tiles import TILE_ROWS, Rows, rows_from, tile_height
from radixserve.kernels.cpu.vector import FLOATS_IR, LANES, emit_multiply_add, emit_settle, splat

DIRECT_ROWS = 16
_PANELS = BLOCK // LANES
_SUMS = 24 if HAS_AVX512 else 6  # the vectors that a tile has registers for
_OUTPUT_FLOATS = DIRECT_ROWS * BLOCK


class Panel(NamedTuple):
    """A vector for each step."""

    data: Stored
    ahead: Stored  # its place in the next block, which is fetched meanwhile


class Tile(NamedTuple):
    """sums += x @ panels."""

    x: Floats
    x_stride: int
    height: int
    panels: tuple[Panel, ...]  # four
    stride: int  # in elements, from one step to the next
    steps: int
    sums: Floats  # [height, BLOCK]


def _emit_pass(builder: Any, element: str, tile: Tile, height: int, columns: range) -> None:
    """Some of the panels, with their sums in registers."""
    sums = builder.bitcast(tile.sums, FLOATS_IR.as_pointer())
    places = {
        (row, column): builder.gep(sums, [INT64(row * _PANELS + column)])
        for row, column in product(range(height), columns)
    }
    held = {key: cgutils.alloca_once_value(builder, builder.load(place)) for key, place in places.items()}
    with cgutils.for_range(builder, tile.steps) as step:
        offset = builder.mul(step.index, tile.stride)
        for column in columns:
            data, ahead = (builder.gep(each, [offset]) for each in tile.panels[column])
            emit_prefetch(builder, ahead)
            vector = emit_load(builder, element, data)
            for row in range(height):
                factor = builder.load(emit_move(builder, tile.x, (4 * row, tile.x_stride), (step.index, 4)))
                total = emit_multiply_add(
                    builder, splat(builder, factor), vector, builder.load(held[row, column])
                )
                builder.store(emit_settle(builder, total), held[row, column])
    for key, place in places.items():
        builder.store(builder.load(held[key]), place)


def _define_tile(_: Any, tile_type: Any) -> Any:
    element = tile_type[Tile._fields.index("panels")][0][0].element

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        tile = Tile._make(cgutils.unpack_tuple(builder, values[0]))
        panels = [cgutils.unpack_tuple(builder, each) for each in cgutils.unpack_tuple(builder, tile.panels)]
        tile = tile._replace(panels=tuple(map(Panel._make, panels)))
        for height in range(1, TILE_ROWS + 1):
            width = next(each for each in (4, 2, 1) if height * each <= _SUMS)
            with builder.if_then(builder.icmp_signed("==", tile.height, INT64(height))):
                for first in range(0, _PANELS, width):
                    _emit_pass(builder, element, tile, height, range(first, first + width))

    return types.void(tile_type), emit


_multiply_tile = intrinsic(_define_tile)


@compiled
def _multiply(x: Rows, rows: int, panels: tuple[Panel, ...], stride: int, steps: int, sums: Floats) -> None:
    row = 0
    while row < rows:
        own, height = rows_from(x, row).data, tile_height(rows - row, TILE_ROWS)
        _multiply_tile(Tile(own, x.stride, height, panels, stride, steps, sums + row * BLOCK))
        row += height


@inlined
def _keys(read: Read, chunk: int) -> Panel:
    return Panel(chunk_in_place(read, chunk).keys, cast(read.ahead[chunk], read.cache.pages))


@inlined
def _move(panel: Panel, elements: int) -> Panel:
    return Panel(panel.data + elements, panel.ahead + elements)


@kernel(Softmax)
def take_direct(jobs: Pointer, rows: int, size: int) -> None:
    softmax = jobs[0]
    read, scores, outputs = softmax.block.read, softmax.scores, on_stack(_OUTPUT_FLOATS)
    keys = _keys(read, 0), _keys(read, 1), _keys(read, 2), _keys(read, 3)
    for offset in range(0, rows * BLOCK, LANES):
        store(scores + offset, 0.0)
    _multiply(softmax.queries, rows, keys, LANES, read.cache.head_dim, scores)
    weigh(softmax, rows)

    row_size, skipped = round_up(read.cache.head_dim, LANES), read.start % BLOCK
    for first in range(0, row_size, BLOCK):
        for offset in range(0, rows * BLOCK, LANES):
            store(outputs + offset, 0.0)
        last = min(BLOCK, row_size - first) - LANES  # panels past the end of a row repeat this one
        second, third = min(LANES, last), min(2 * LANES, last)
        for chunk in range(skipped // LANES, (size - 1) // LANES + 1):
            start, stop = max(skipped, chunk * LANES), min(size, (chunk + 1) * LANES)
            values = _move(keys[chunk], (LANES + start % LANES) * row_size + first)
            panels = values, _move(values, second), _move(values, third), _move(values, last)
            _multiply(Rows(scores + start, BLOCK), rows, panels, row_size, stop - start, outputs)
        for row in range(rows):
            state = rows_from(softmax.states, row).data + first
            for column in range(0, last + LANES, LANES):
                store(state + column, load(outputs + row * BLOCK + column) + load(state + column))
