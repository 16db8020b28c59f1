"""Attention's arithmetic in int16.

Each query, key and value is scaled to a Euclidean norm just under 2 ** 15, and a row's weights in a block to
such a sum, so no dot product overflows an int32. No scale depends on another token, or on another row.

An int16 pool holds its keys and values so already, and a few rows multiply them where they lie. Any other
pool is rounded as it is read.

A word of the keys holds two neighbouring elements, and one of the values or weights two positions.
"""

from typing import NamedTuple

from radixserve.kernels.cpu.attention_tiles import FEW_ROWS, Fetch, Panels, block_product, four_from
from radixserve.kernels.cpu.compiler import HAS_AVX512, inlined, kernel
from radixserve.kernels.cpu.elements import is_int16, is_quantized, load, load_first, store, vector_bytes
from radixserve.kernels.cpu.functions import ROUNDER, ceil_divide, exp2, round_up
from radixserve.kernels.cpu.integers import load_interleaved
from radixserve.kernels.cpu.lanes import SQUARE, row_maxima, row_sums
from radixserve.kernels.cpu.memory import CACHE_LINE, Bytes, Floats, Pointer, cast, on_stack, prefetch
from radixserve.kernels.cpu.norms import sum_of_squares
from radixserve.kernels.cpu.pages import (
    BLOCK,
    LARGEST_NORM,
    Ahead,
    Chunk,
    chunk_in_place,
    int16_scales,
    open_chunk,
)
from radixserve.kernels.cpu.softmax import (
    HIGHEST,
    TOTALS,
    Arithmetic,
    Block,
    QueryHead,
    Softmax,
    cap_and_mask,
)
from radixserve.kernels.cpu.tiles import Rows, rows_from
from radixserve.kernels.cpu.vector import (
    LANES,
    Vector,
    bits_of,
    broadcast,
    from_bits,
    lanes_between,
    maximum,
    multiply_add,
    to_floats,
    where,
)
from radixserve.kernels.interface import KVDtype

_VALUE_STEPS, _CHUNK_STEPS = BLOCK // 2, LANES // 2
_WEIGHT_FLOATS = LANES * _VALUE_STEPS
_BURST_BYTES = 8 * CACHE_LINE  # of each chunk


class Update(NamedTuple):
    """states = states * shrinks + sums * scales, with a factor of each kind for each row."""

    states: Rows
    columns: int
    scales: Floats
    shrinks: Floats


def arithmetic(kv_dtype: KVDtype) -> Arithmetic:
    kernels = round_query.address(), round_block.address(kv_dtype), take_integers.address()
    copied = Arithmetic(*kernels, product_kernel=0, max_rows=LANES, segment=8 * BLOCK)
    if kv_dtype != "int16" or not HAS_AVX512:  # with AVX2, a copy is as fast
        return copied
    return copied._replace(direct_kernel=take_in_place.address(kv_dtype), direct_rows=FEW_ROWS)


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
    block = blocks[0]
    read, first = block.read, block.read.start // BLOCK * BLOCK
    for index in range(BLOCK // LANES):
        start, key_scales, value_scales = first + index * LANES, broadcast(0.0), broadcast(0.0)
        if read.start < start + LANES and start < read.stop:
            chunk, ahead = open_chunk(read, start), read.ahead[index]
            key_scales = _round_keys(block, chunk, index, ahead)
            value_scales = _round_values(block, chunk, index, ahead + read.cache.chunk_bytes // 2)
            if is_quantized(chunk.keys):
                key_scales *= load(chunk.key_scales)
                value_scales *= load(chunk.value_scales)
        _store_scales(block, index, key_scales, value_scales)


@inlined
def _store_scales(block: Block, index: int, key_scales: Vector, value_scales: Vector) -> None:
    """A chunk's. Values outside the range get a scale of zero, and so their integers may be anything."""
    start = block.read.start // BLOCK * BLOCK + index * LANES
    is_read = lanes_between(block.read.start - start, block.read.stop - start)
    store(block.key_scales + index * LANES, key_scales)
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


@inlined
def _store_scores(softmax: Softmax, row: int, sums: Floats) -> None:
    scale = load(rows_from(softmax.queries, row).data)
    for column in range(0, BLOCK, LANES):
        scores = to_floats(bits_of(load(sums + column))) * load(softmax.block.key_scales + column) * scale
        store(softmax.scores + row * BLOCK + column, scores)


@inlined
def _add_values(update: Update, row: int, sums: Floats) -> None:
    state, scale, shrink = rows_from(update.states, row).data, update.scales[row], update.shrinks[row]
    for column in range(0, BLOCK, LANES):
        if column < update.columns:
            values = to_floats(bits_of(load(sums + column)))
            store(state + column, multiply_add(values, scale, load(state + column) * shrink))


_multiply_keys, _multiply_values = block_product(_store_scores), block_product(_add_values)


@kernel(Softmax)
def take_integers(jobs: Pointer, rows: int, size: int) -> None:
    block, steps = jobs[0].block, ceil_divide(jobs[0].block.read.cache.head_dim, 2)
    keys = Panels((four_from(block.keys, steps * LANES),), steps, LANES, 0)
    values = Panels((four_from(block.values, _VALUE_STEPS * LANES),), ceil_divide(size, 2), LANES, 0)
    _take(jobs[0], rows, keys, values, _VALUE_STEPS)


@kernel(Softmax)
def take_in_place(jobs: Pointer, rows: int, _: int) -> None:
    """For an int16 pool. Panels past the end of a row of values read on, at most into the chunk's scales."""
    block = jobs[0].block
    a, b, c, d = _open(block, 0), _open(block, 1), _open(block, 2), _open(block, 3)
    keys = Panels(
        ((a.keys, b.keys, c.keys, d.keys),), ceil_divide(block.read.cache.head_dim, 2), 2 * LANES, 0
    )
    runs = _value_panels(a), _value_panels(b), _value_panels(c), _value_panels(d)
    _take(jobs[0], rows, keys, Panels(runs, _CHUNK_STEPS, 2 * round_up(block.value_dim, LANES), 0), 1)


@inlined
def _open(block: Block, index: int) -> Chunk:
    """Only its scales are copied."""
    chunk = chunk_in_place(block.read, index)
    _store_scales(block, index, load(chunk.key_scales), load(chunk.value_scales))
    return chunk


@inlined
def _value_panels(chunk: Chunk) -> tuple[Pointer, ...]:
    return four_from(chunk.values, LANES)


@inlined
def _take(softmax: Softmax, rows: int, keys: Panels, values: Panels, column_stride: int) -> None:
    """`values` has the first 64 columns. Later ones start `column_stride` elements on for each column."""
    block, states = softmax.block, softmax.states
    ahead, half = block.read.ahead, block.read.cache.chunk_bytes // 2
    codes = Rows(softmax.queries.data + LANES, softmax.queries.stride)
    _multiply_keys(softmax, codes, rows, keys, Fetch(ahead, 0, half))
    cap_and_mask(softmax, rows)

    weights, scales, shrinks = Rows(on_stack(_WEIGHT_FLOATS), _VALUE_STEPS), on_stack(LANES), on_stack(LANES)
    _fetch_burst(keys, ahead, half)
    store(shrinks, _raise_all_highest(softmax, rows))
    _fetch_burst(keys, ahead, half + _BURST_BYTES)
    store(scales, _weigh(softmax, rows, shrinks))
    _fetch_burst(keys, ahead, half + 2 * _BURST_BYTES)
    _round_weights(softmax.scores, rows, scales, weights)

    share = half // ceil_divide(block.value_dim, BLOCK)
    for first in range(0, block.value_dim, BLOCK):
        update = Update(Rows(states.data + first, states.stride), block.value_dim - first, scales, shrinks)
        columns = Panels(values.runs, values.steps, values.stride, first * column_stride)
        _multiply_values(update, weights, rows, columns, Fetch(ahead, half + first // BLOCK * share, share))


@inlined
def _fetch_burst(keys: Panels, ahead: Ahead, start: int) -> None:
    """If the block lies in place, keep memory busy between its products."""
    if is_int16(keys.runs[0][0]):
        for offset in range(start, start + _BURST_BYTES, CACHE_LINE):
            for index in range(len(ahead)):
                prefetch(ahead[index] + offset)


@inlined
def _raise_all_highest(softmax: Softmax, rows: int) -> Vector:
    """Gives what each row's state must shrink by. It takes all rows at once, to spare them a branch each."""
    square, highest, previous = on_stack(SQUARE), on_stack(LANES), broadcast(0.0)
    for row in range(LANES):
        own = broadcast(0.0)
        if row < rows:
            own = load(rows_from(softmax.states, row + 1).data + HIGHEST)
            previous = where(lanes_between(row, row + 1), own, previous)
            for column in range(0, BLOCK, LANES):
                own = maximum(load(softmax.scores + row * BLOCK + column), own)
        store(square + row * LANES, own)
    store(highest, row_maxima(square))
    for row in range(rows):
        store(rows_from(softmax.states, row + 1).data + HIGHEST, highest[row])
    return exp2(previous - load(highest))


@inlined
def _weigh(softmax: Softmax, rows: int, shrinks: Floats) -> Vector:
    """Turn the scores into weights, times the values' scales. Gives each row's scale for rounding them."""
    square = on_stack(SQUARE)
    for row in range(rows, LANES):
        store(square + row * LANES, 0.0)
    for row in range(rows):
        end, scores = rows_from(softmax.states, row + 1).data, softmax.scores + row * BLOCK
        highest, total, scaled_total = load(end + HIGHEST), load(end + TOTALS) * shrinks[row], broadcast(0.0)
        for column in range(0, BLOCK, LANES):
            weights, scales = exp2(load(scores + column) - highest), load(softmax.block.value_scales + column)
            total, scaled_total = total + weights, multiply_add(weights, scales, scaled_total)
            store(scores + column, weights * scales)
        store(end + TOTALS, total)
        store(square + row * LANES, scaled_total)
    return maximum(1e-30, row_sums(square) * (1 / LARGEST_NORM))


@inlined
def _round_weights(weights: Floats, rows: int, scales: Floats, result: Rows) -> None:
    inverses = on_stack(LANES)
    store(inverses, 1.0 / load(scales))
    for row in range(rows):
        codes, inverse = cast(rows_from(result, row).data, "int16"), inverses[row]
        for column in range(0, BLOCK, LANES):
            store(codes + column, load(weights + row * BLOCK + column) * inverse)
