"""Attention's arithmetic in int16.

Each query, key and value is scaled to a Euclidean norm just under 2 ** 15, and a row's weights in a block to
such a sum, so no dot product overflows an int32. No scale depends on another token, or on another row.

An int16 pool holds its keys and values so already, and any other is rounded as it is read.

A word of the keys holds two neighbouring elements, and one of the values or weights two positions.
"""

from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from radixserve.kernels.cpu.compiler import HAS_AVX512, inlined, kernel
from radixserve.kernels.cpu.elements import (
    emit_load,
    is_int16,
    is_quantized,
    load,
    load_first,
    store,
    vector_bytes,
)
from radixserve.kernels.cpu.functions import ROUNDER, ceil_divide, round_up
from radixserve.kernels.cpu.instructions import INT64
from radixserve.kernels.cpu.integers import emit_load_pairs, emit_multiply_add_pairs, load_interleaved
from radixserve.kernels.cpu.lanes import SQUARE, row_sums
from radixserve.kernels.cpu.memory import (
    CACHE_LINE,
    Bytes,
    Floats,
    Pointer,
    cast,
    emit_move,
    emit_prefetch,
    on_stack,
    prefetch,
)
from radixserve.kernels.cpu.norms import sum_of_squares
from radixserve.kernels.cpu.pages import BLOCK, LARGEST_NORM, Ahead, Chunk, int16_scales, open_chunk
from radixserve.kernels.cpu.softmax import Arithmetic, Block, QueryHead, Softmax, weigh
from radixserve.kernels.cpu.tiles import Rows, rows_from
from radixserve.kernels.cpu.vector import (
    FLOATS_IR,
    LANES,
    Vector,
    bits_of,
    broadcast,
    from_bits,
    lanes_between,
    maximum,
    multiply_add,
    splat,
    to_floats,
    where,
)
from radixserve.kernels.interface import KVDtype

_PANELS = BLOCK // LANES  # that a tile takes at once
_VALUE_STEPS, _CHUNK_STEPS = BLOCK // 2, LANES // 2
_TILE_ROWS = 4 if HAS_AVX512 else 1
_FEW_ROWS = 1 if HAS_AVX512 else 8  # up to so many, each row has a tile of its own, which also prefetches
_WEIGHT_FLOATS = LANES * _VALUE_STEPS


class Fetch(NamedTuple):
    """Bytes of each of the next block's chunks, to prefetch again: AMD's cores drop many first tries."""

    chunks: Ahead
    start: int
    size: int


def arithmetic(kv_dtype: KVDtype) -> Arithmetic:
    kernels = round_query.address(), round_block.address(kv_dtype), take_integers.address()
    return Arithmetic(*kernels, product_kernel=0, max_rows=LANES, segment=8 * BLOCK)


@inlined
def _pairs(low: Pointer, high: Pointer, low_factor: Vector, high_factor: Vector) -> Vector:
    """Of two stored vectors, times their factors and rounded."""
    if is_int16(low):
        return load_interleaved(cast(low, "int16"), cast(high, "int16"))
    first, second = (
        multiply_add(load(low), low_factor, ROUNDER),
        multiply_add(load(high), high_factor, ROUNDER),
    )
    return from_bits((bits_of(first) & 0xFFFF) ^ (bits_of(second) << 16))


@kernel(QueryHead)
def round_query(heads: Pointer, _task: int, _worker: int) -> None:
    """The scale comes first, in every lane."""
    source, head_dim, factor, target = heads[0]
    scale = int16_scales(broadcast(sum_of_squares(source, head_dim)))
    store(target, scale * factor)
    inverse = 1.0 / scale
    for start in range(0, head_dim, LANES):
        store(
            cast(target + LANES, "int16") + start, load_first(source + start, head_dim - start, 0.0) * inverse
        )


@kernel(Block)
def round_block(blocks: Pointer, _task: int, _worker: int) -> None:
    """Values outside the range get a scale of zero, and so their integers may be anything."""
    block = blocks[0]
    read, first = block.read, block.read.start // BLOCK * BLOCK
    for index in range(_PANELS):
        start, key_scales, value_scales = first + index * LANES, broadcast(0.0), broadcast(0.0)
        if read.start < start + LANES and start < read.stop:
            chunk, ahead = open_chunk(read, start), read.ahead[index]
            key_scales = _round_keys(block, chunk, index, ahead)
            value_scales = _round_values(block, chunk, index, ahead + read.cache.chunk_bytes // 2)
            if is_quantized(chunk.keys):
                key_scales *= load(chunk.key_scales)
                value_scales *= load(chunk.value_scales)
        store(block.key_scales + index * LANES, key_scales)
        is_read = lanes_between(read.start - start, read.stop - start)
        store(block.value_scales + index * LANES, where(is_read, value_scales, 0.0))


@inlined
def _round_keys(block: Block, chunk: Chunk, index: int, ahead: Bytes) -> Vector:
    steps, keys = ceil_divide(block.read.cache.head_dim, 2), chunk.keys
    scales = broadcast(1.0) if is_int16(keys) else _key_scales(keys, steps)
    panel, inverse = block.keys + index * steps * LANES, 1.0 / scales
    for step in range(steps):
        low = keys + 2 * step * LANES
        _prefetch_pair(ahead, keys, step)
        store(panel + step * LANES, _pairs(low, low + LANES, inverse, inverse))
    return scales


@inlined
def _key_scales(keys: Pointer, steps: int) -> Vector:
    even = odd = broadcast(0.0)
    for step in range(steps):
        low, high = load(keys + 2 * step * LANES), load(keys + (2 * step + 1) * LANES)
        even, odd = multiply_add(low, low, even), multiply_add(high, high, odd)
    return int16_scales(even + odd)


@inlined
def _round_values(block: Block, chunk: Chunk, index: int, ahead: Bytes) -> Vector:
    size, inverses, values = round_up(block.value_dim, LANES), on_stack(LANES), chunk.values
    scales = broadcast(1.0) if is_int16(values) else _value_scales(values, size)
    store(inverses, 1.0 / scales)
    for element in range(0, size, LANES):
        panel = block.values + element * _VALUE_STEPS + index * _CHUNK_STEPS * LANES
        for step in range(_CHUNK_STEPS):
            low, factors = values + 2 * step * size + element, inverses + 2 * step
            _prefetch_pair(ahead, values, element // 2 + step)
            store(panel + step * LANES, _pairs(low, low + size, broadcast(factors[0]), broadcast(factors[1])))
    return scales


@inlined
def _value_scales(values: Pointer, size: int) -> Vector:
    square = on_stack(SQUARE)
    for token in range(LANES):
        squares = broadcast(0.0)
        for element in range(token * size, (token + 1) * size, LANES):
            vector = load(values + element)
            squares = multiply_add(vector, vector, squares)
        store(square + token * LANES, squares)
    return int16_scales(row_sums(square))


@inlined
def _prefetch_pair(start: Bytes, stored: Pointer, index: int) -> None:
    size = 2 * vector_bytes(stored)
    for offset in range(0, size, CACHE_LINE):
        prefetch(start + index * size + offset)


@kernel(Softmax)
def take_integers(jobs: Pointer, rows: int, size: int) -> None:
    softmax = jobs[0]
    block, scores, queries = softmax.block, softmax.scores, softmax.queries
    steps = ceil_divide(block.read.cache.head_dim, 2)
    ahead, half = block.read.ahead, block.read.cache.chunk_bytes // 2
    codes = Rows(queries.data + LANES, queries.stride)
    _multiply(codes, rows, block.keys, steps, steps, scores, Fetch(ahead, 0, half))
    for row in range(rows):
        scale = load(rows_from(queries, row).data)
        for column in range(0, BLOCK, LANES):
            place = scores + row * BLOCK + column
            store(place, to_floats(bits_of(load(place))) * load(block.key_scales + column) * scale)
    weigh(softmax, rows)

    weights, scales = Rows(on_stack(_WEIGHT_FLOATS), _VALUE_STEPS), on_stack(LANES)
    _round_weights(scores, rows, block.value_scales, weights, scales)
    steps = ceil_divide(size, 2)
    for first in range(0, block.value_dim, BLOCK):
        values = block.values + first * _VALUE_STEPS
        _multiply(weights, rows, values, _VALUE_STEPS, steps, scores, Fetch(ahead, half, half))
        for row in range(rows):
            state = rows_from(softmax.states, row).data + first
            for column in range(0, BLOCK, LANES):
                if first + column < block.value_dim:
                    sums = to_floats(bits_of(load(scores + row * BLOCK + column)))
                    store(state + column, multiply_add(sums, scales[row], load(state + column)))


@inlined
def _round_weights(weights: Floats, rows: int, value_scales: Floats, result: Rows, scales: Floats) -> None:
    """The values' scales go into the weights."""
    square = on_stack(SQUARE)
    for row in range(LANES):
        total = broadcast(0.0)
        for column in range(0, BLOCK if row < rows else 0, LANES):
            total = multiply_add(load(weights + row * BLOCK + column), load(value_scales + column), total)
        store(square + row * LANES, total)
    store(scales, maximum(1e-30, row_sums(square) * (1 / LARGEST_NORM)))
    store(square, 1.0 / load(scales))
    for row in range(rows):
        codes = cast(rows_from(result, row).data, "int16")
        for column in range(0, BLOCK, LANES):
            store(
                codes + column,
                load(weights + row * BLOCK + column) * load(value_scales + column) * square[row],
            )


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


_TALL_TILE, _SHORT_TILE = _tile(_TILE_ROWS, fetches=False), _tile(1, fetches=True)


@inlined
def _multiply(
    x: Rows, rows: int, panels: Floats, depth: int, steps: int, result: Floats, fetch: Fetch
) -> None:
    """The first `steps` of panels that have `depth`. The sums are exact, whatever the tile."""
    row, share = 0, ceil_divide(fetch.size, rows)
    while row < rows:
        source, target = rows_from(x, row).data, result + row * BLOCK
        # Rows past the last have room, and it is cheaper to compute a few of them than to run short tiles.
        if rows > _FEW_ROWS and rows - row >= min(2, _TILE_ROWS):
            _TALL_TILE(source, x.stride, panels, depth, steps, target, fetch)
            row += _TILE_ROWS
        else:
            own = Fetch(fetch.chunks, fetch.start + row * share, share)
            _SHORT_TILE(source, x.stride, panels, depth, steps, target, own)
            row += 1
