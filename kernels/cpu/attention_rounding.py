"""Round queries, keys and values for attention in int16.

Each is scaled to a Euclidean norm just under 2 ** 15, so no dot product overflows an int32. No scale depends
on another token. An int16 pool holds its keys and values so already, and any other is rounded as it is read.

A word of the keys holds two neighbouring elements, and one of the values two positions.
"""

from radixserve.kernels.cpu.compiler import inlined, kernel
from radixserve.kernels.cpu.elements import is_int16, is_quantized, load, load_first, store, vector_bytes
from radixserve.kernels.cpu.functions import ROUNDER, ceil_divide, round_up
from radixserve.kernels.cpu.integers import load_interleaved
from radixserve.kernels.cpu.lanes import SQUARE, row_sums
from radixserve.kernels.cpu.memory import CACHE_LINE, Bytes, Pointer, cast, on_stack, prefetch
from radixserve.kernels.cpu.norms import sum_of_squares
from radixserve.kernels.cpu.pages import BLOCK, Chunk, int16_scales, open_chunk
from radixserve.kernels.cpu.softmax import Block, QueryHead
from radixserve.kernels.cpu.vector import (
    LANES,
    Vector,
    bits_of,
    broadcast,
    from_bits,
    lanes_between,
    multiply_add,
    where,
)

VALUE_STEPS, CHUNK_STEPS = BLOCK // 2, LANES // 2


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
        store_scales(block, index, key_scales, value_scales)


@inlined
def store_scales(block: Block, index: int, key_scales: Vector, value_scales: Vector) -> None:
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
        panel = block.values + element * VALUE_STEPS + index * CHUNK_STEPS * LANES
        for step in range(CHUNK_STEPS):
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
