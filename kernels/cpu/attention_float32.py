"""Attention's arithmetic in float32, on the tiles of the matrix products."""

from radixserve.kernels.cpu.atomics import call_kernel
from radixserve.kernels.cpu.attention_direct import DIRECT_ROWS, take_direct
from radixserve.kernels.cpu.compiler import inlined, kernel
from radixserve.kernels.cpu.elements import is_quantized, load, load_first, store, vector_bytes
from radixserve.kernels.cpu.functions import ceil_divide, round_up
from radixserve.kernels.cpu.heads import UNLIMITED
from radixserve.kernels.cpu.memory import STREAMS, Floats, Pointer, address_of, cast, no_floats, prefetch
from radixserve.kernels.cpu.pages import BLOCK, Read, find_chunk, open_chunk
from radixserve.kernels.cpu.softmax import (
    Arithmetic,
    Block,
    QueryHead,
    Softmax,
    weigh,
)
from radixserve.kernels.cpu.tiles import (
    PLANE_STEPS,
    ROUND,
    STRIP,
    TILE_ROWS,
    Prefetch,
    Product,
    Rows,
    Strip,
    multiply_strip,
)
from radixserve.kernels.cpu.vector import LANES, broadcast
from radixserve.kernels.interface import KVDtype


def arithmetic(kv_dtype: KVDtype) -> Arithmetic:
    """A row is one segment, as more would change the results that float32 has always given."""
    kernels = scale_query.address(), widen_block.address(kv_dtype), take_floats.address()
    widened = Arithmetic(*kernels, multiply_strip.address("float32"), max_rows=96, segment=UNLIMITED)
    if kv_dtype.startswith("int"):
        return widened
    return widened._replace(direct_kernel=take_direct.address(kv_dtype), direct_rows=DIRECT_ROWS)


@kernel(QueryHead)
def scale_query(heads: Pointer, _task: int, _worker: int) -> None:
    source, head_dim, scale, target = heads[0]
    for start in range(0, head_dim, LANES):
        store(target + start, load_first(source + start, head_dim - start, 0.0) * scale)


@kernel(Block)
def widen_block(blocks: Pointer, _task: int, _worker: int) -> None:
    """Values before the range become zero, as their pages may be gone. Those after it are never read."""
    block = blocks[0]
    read, head_dim, row_size = block.read, block.read.cache.head_dim, round_up(block.value_dim, LANES)
    first = read.start - read.start % BLOCK
    for token in range(read.start - first):
        for element in range(0, row_size, LANES):
            store(block.values + element * BLOCK + token * LANES, 0.0)
    for chunk in range(read.start - read.start % LANES, read.stop, LANES):
        keys, values, key_scales, value_scales = open_chunk(read, chunk)
        panel = block.keys + (chunk - first) * head_dim
        scale = load(key_scales) if is_quantized(keys) else broadcast(1.0)
        following = find_chunk(read.cache, read.table, read.head, min(chunk + LANES, read.stop - 1))
        for element in range(head_dim):
            prefetch(following + element * 2 * vector_bytes(keys))
            store(panel + element * LANES, load(keys + element * LANES) * scale)
        tokens = range(max(read.start - chunk, 0), min(read.stop - chunk, LANES))
        for element in range(0, row_size, LANES):
            panel = block.values + element * BLOCK + (chunk - first) * LANES
            for token in tokens:
                scale = broadcast(value_scales[token]) if is_quantized(values) else broadcast(1.0)
                store(panel + token * LANES, load(values + token * row_size + element) * scale)


@kernel(Softmax)
def take_floats(jobs: Pointer, rows: int, size: int) -> None:
    softmax = jobs[0]
    block, scores, states = softmax.block, softmax.scores, softmax.states
    head_dim, nowhere = block.read.cache.head_dim, Rows(no_floats(), 0)
    for offset in range(0, rows * BLOCK, LANES):
        store(scores + offset, 0.0)
    for column in range(0, size, STRIP):
        keys = _strip(block.keys + column * head_dim, head_dim)
        fetch = _fetch(block.read, column // STRIP, rows, head_dim)
        product = Product(softmax.queries, keys, head_dim, Rows(scores + column, BLOCK), fetch, nowhere)
        call_kernel(softmax.product_kernel, address_of(product), rows, 0)
    weigh(softmax, rows)
    for column in range(0, block.value_dim, STRIP):
        values, outputs = _strip(block.values + column * BLOCK, BLOCK), states.data + column
        fetch = _fetch(block.read, 2 + column // STRIP % 2, rows, BLOCK)
        product = Product(Rows(scores, BLOCK), values, size, Rows(outputs, states.stride), fetch, nowhere)
        call_kernel(softmax.product_kernel, address_of(product), rows, 0)


@inlined
def _strip(panels: Floats, depth: int) -> Strip:
    """Two contiguous panels of `depth` vectors."""
    size, unused_scales = vector_bytes(panels), cast(panels, "float16")
    return Strip(cast(panels, "uint8"), depth * size, PLANE_STEPS * size, ROUND * size, unused_scales)


@inlined
def _fetch(read: Read, chunk: int, rows: int, depth: int) -> Prefetch:
    """Spread the fetch of one of the next block's chunks over one product."""
    stream_bytes = read.cache.chunk_bytes // STREAMS
    step = ceil_divide(stream_bytes * ROUND, depth * ceil_divide(rows, TILE_ROWS))
    return Prefetch(read.ahead[chunk], stream_bytes, step)
