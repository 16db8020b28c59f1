"""Attention over pages.

Every query takes the blocks of its logical positions from left to right, and merges each into a running
softmax. A block that it can't see changes nothing. So prefill, decode, shared prefixes and draft trees
differ only in how many queries use a block once it is in the cache, and agree bit for bit.
"""

from typing import NamedTuple

from radixserve.kernels.cpu.compiler import compiled, inlined, kernel
from radixserve.kernels.cpu.elements import load, load_first, store, store_first
from radixserve.kernels.cpu.functions import LOG2_E, exp2, round_up, tanh
from radixserve.kernels.cpu.matmul import Rows
from radixserve.kernels.cpu.memory import Floats, Ints, Pointer, cast
from radixserve.kernels.cpu.norm import normalize_row
from radixserve.kernels.cpu.pages import BLOCK, Block, Cache, read_block, read_token, store_token
from radixserve.kernels.cpu.plan import Queries, Query, Sequences, share_block, table_of
from radixserve.kernels.cpu.tiles import STRIP, Product, multiply_strip, tile_height
from radixserve.kernels.cpu.vector import (
    LANES,
    broadcast,
    lanes_between,
    largest_lane,
    maximum,
    sum_lanes,
    true_lanes,
    where,
)

BUNDLE_ROWS = 96
_UNSEEN = -1e30  # the highest score before any is seen; finite, so that differences are defined
_HIDDEN = -3e38


class Heads(NamedTuple):
    """An `AttentionSpec`, with the norms of queries and keys."""

    num_heads: int
    num_kv_heads: int
    scale: float
    soft_cap: float  # 0 for none
    window: int
    rope: Floats
    rotary_dim: int
    query_norm: Floats
    key_norm: Floats
    eps: float


class Attention(NamedTuple):
    heads: Heads
    cache: Cache
    sequences: Sequences
    qkv: Rows
    queries: Queries
    bundle_starts: Ints
    result: Rows
    scratch: Rows  # a row of `scratch_floats` for each thread


class _Softmax(NamedTuple):
    """The state of a bundle, with one row for each head of each query."""

    queries: Floats  # [rows, padded]; scaled so that scores are powers of 2
    outputs: Floats  # [rows, padded]
    scores: Floats  # [rows, BLOCK]
    highest: Floats  # [rows, LANES], the same in every lane
    totals: Floats  # [rows, LANES], to be summed over lanes
    padded: int


@inlined
def scratch_floats(group: int, head_dim: int) -> int:
    padded = round_up(head_dim, STRIP)
    return 2 * BLOCK * padded + max(BUNDLE_ROWS, group) * (2 * padded + BLOCK + 2 * LANES)


@kernel(Attention)
def store_kv(jobs: Pointer, task: int, _: int) -> None:
    """Normalize and rotate one token's queries and keys in place, and store its keys and values."""
    job = jobs[0]
    heads, head_dim, query = job.heads, job.cache.head_dim, job.queries[task]
    row = job.qkv.data + query.token * job.qkv.stride
    angles = heads.rope + job.sequences.positions[query.token] * heads.rotary_dim
    for head in range(heads.num_heads + heads.num_kv_heads):
        x = row + head * head_dim
        norm = heads.query_norm if head < heads.num_heads else heads.key_norm
        if norm:
            normalize_row(x, head_dim, norm, heads.eps, x, False)
        _rotate(x, angles, heads.rotary_dim // 2)
    for head in range(heads.num_kv_heads):
        key = row + (heads.num_heads + head) * head_dim
        value = key + heads.num_kv_heads * head_dim
        store_token(job.cache, table_of(job.cache, query), head, query.index, key, value)


@compiled
def _rotate(x: Floats, angles: Floats, half: int) -> None:
    for start in range(0, half, LANES):
        left = half - start
        first, second = load_first(x + start, left, 0.0), load_first(x + half + start, left, 0.0)
        cosine, sine = load_first(angles + start, left, 0.0), load_first(angles + half + start, left, 0.0)
        store_first(x + start, left, first * cosine - second * sine)
        store_first(x + half + start, left, second * cosine + first * sine)


@kernel(Attention)
def attend(jobs: Pointer, task: int, worker: int) -> None:
    """One bundle of queries against one KV head."""
    job = jobs[0]
    heads, cache = job.heads, job.cache
    bundle, head = divmod(task, heads.num_kv_heads)
    queries = job.queries + job.bundle_starts[bundle]
    count = job.bundle_starts[bundle + 1] - job.bundle_starts[bundle]
    group = heads.num_heads // heads.num_kv_heads
    block, softmax = _divide(job.scratch.data + worker * job.scratch.stride, count * group, cache.head_dim)

    _begin(softmax, queries, count, job.qkv, head, group, cache.head_dim, heads.scale)
    start, stop = _seen_by(queries, count, heads.window)
    for block_start in range(start - start % BLOCK, stop, BLOCK):
        first = 0
        while first < count:
            last = first + 1
            while last < count and share_block(cache, queries[last - 1], queries[last], block_start):
                last += 1
            low, high = _seen_by(queries + first, last - first, heads.window)
            low, high = max(low, block_start), min(high, block_start + BLOCK)
            if low < high:
                _read_history(cache, job.sequences, queries[first], head, low, high, block)
                _merge(softmax, queries, first, last, heads, block, block_start, high, cache.head_dim)
            first = last
    _end(softmax, queries, count, job.result, head, group, cache.head_dim)


@inlined
def _divide(scratch: Floats, rows: int, head_dim: int) -> tuple[Block, _Softmax]:
    padded = round_up(head_dim, STRIP)
    queries = scratch + 2 * BLOCK * padded
    scores = queries + 2 * rows * padded
    highest = scores + rows * BLOCK
    softmax = _Softmax(queries, queries + rows * padded, scores, highest, highest + rows * LANES, padded)
    return Block(scratch, scratch + BLOCK * padded), softmax


@inlined
def _seen_by(queries: Queries, count: int, window: int) -> tuple[int, int]:
    """The range of positions that any of the queries sees."""
    lowest = highest = queries[0].position
    for index in range(1, count):
        lowest, highest = min(lowest, queries[index].position), max(highest, queries[index].position)
    return max(0, lowest - window + 1), highest + 1


@inlined
def _read_history(
    cache: Cache, sequences: Sequences, query: Query, head: int, start: int, stop: int, block: Block
) -> None:
    table = table_of(cache, query)
    plain_stop = stop if query.position < query.tree_start else max(start, min(stop, query.tree_start))
    read_block(cache, table, head, start, plain_stop, block)
    path = sequences.tree_paths + query.token * sequences.path_stride
    for position in range(plain_stop, stop):
        read_token(cache, table, head, query.tree_start + path[position - query.tree_start], position, block)


@compiled
def _begin(
    softmax: _Softmax, queries: Queries, count: int, qkv: Rows, head: int, group: int, size: int, scale: float
) -> None:
    for row in range(count * group):
        source = qkv.data + queries[row // group].token * qkv.stride + (head * group + row % group) * size
        for start in range(0, softmax.padded, LANES):
            vector = load_first(source + start, size - start, 0.0)
            store(softmax.queries + row * softmax.padded + start, vector * (scale * LOG2_E))
            store(softmax.outputs + row * softmax.padded + start, 0.0)
        store(softmax.highest + row * LANES, _UNSEEN)
        store(softmax.totals + row * LANES, 0.0)


@compiled
def _end(
    softmax: _Softmax, queries: Queries, count: int, result: Rows, head: int, group: int, size: int
) -> None:
    for row in range(count * group):
        target = result.data + queries[row // group].row * result.stride + (head * group + row % group) * size
        scale = 1.0 / broadcast(sum_lanes(load(softmax.totals + row * LANES)))
        for start in range(0, size, LANES):
            store_first(
                target + start, size - start, load(softmax.outputs + row * softmax.padded + start) * scale
            )


@compiled
def _merge(
    softmax: _Softmax,
    queries: Queries,
    first: int,
    last: int,
    heads: Heads,
    block: Block,
    start: int,
    stop: int,
    head_dim: int,
) -> None:
    """Merge positions start to stop - 1 into the rows of queries first to last - 1."""
    group = heads.num_heads // heads.num_kv_heads
    rows, padded = (last - first) * group, softmax.padded
    scores = softmax.scores
    for offset in range(0, rows * BLOCK, LANES):
        store(scores + offset, 0.0)
    x = softmax.queries + first * group * padded
    for column in range(0, stop - start, STRIP):
        _multiply(
            Product(x, padded, block.keys + column * head_dim, head_dim, head_dim, scores + column, BLOCK),
            rows,
        )
    if heads.soft_cap:
        cap = heads.soft_cap * LOG2_E
        for offset in range(0, rows * BLOCK, LANES):
            store(scores + offset, tanh(load(scores + offset) * (1 / cap)) * cap)
    for index in range(first, last):
        seen = queries[index].position + 1 - start
        if seen < BLOCK or seen > heads.window:
            _mask(scores + (index - first) * group * BLOCK, group, seen - heads.window, seen)
    _weigh(softmax, first * group, rows)
    outputs = softmax.outputs + first * group * padded
    for column in range(0, padded, STRIP):
        _multiply(
            Product(
                scores, BLOCK, block.values + column * BLOCK, BLOCK, stop - start, outputs + column, padded
            ),
            rows,
        )


@compiled
def _multiply(product: Product, rows: int) -> None:
    x, x_stride, strip, panel_stride, depth, sums, sums_stride = product
    while rows:
        height = tile_height(rows)
        multiply_strip(
            Product(x, x_stride, strip, panel_stride, depth, sums, sums_stride), height, cast(x, "uint8"), 0
        )
        x += height * x_stride
        sums += height * sums_stride
        rows -= height


@inlined
def _mask(scores: Floats, rows: int, start: int, stop: int) -> None:
    for column in range(0, BLOCK, LANES):
        visible = lanes_between(max(start, 0) - column, stop - column)
        for row in range(rows):
            score = scores + row * BLOCK + column
            store(score, where(visible, load(score), _HIDDEN))


@compiled
def _weigh(softmax: _Softmax, first: int, rows: int) -> None:
    """Turn scores into weights, and shrink what came before to the same scale."""
    for row in range(first, first + rows):
        scores = softmax.scores + (row - first) * BLOCK
        highest = previous = load(softmax.highest + row * LANES)
        for column in range(0, BLOCK, LANES):
            highest = maximum(load(scores + column), highest)
        total = load(softmax.totals + row * LANES)
        if true_lanes(highest > previous):
            highest = broadcast(largest_lane(highest))
            store(softmax.highest + row * LANES, highest)
            shrink = exp2(previous - highest)
            total *= shrink
            for column in range(0, softmax.padded, LANES):
                output = softmax.outputs + row * softmax.padded + column
                store(output, load(output) * shrink)
        for column in range(0, BLOCK, LANES):
            weights = exp2(load(scores + column) - highest)
            store(scores + column, weights)
            total += weights
        store(softmax.totals + row * LANES, total)
