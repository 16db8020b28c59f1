"""Attention over pages.

Every query takes the blocks of its logical positions from left to right, and merges each into a running
softmax. So prefill, decode, shared prefixes and draft trees differ only in how many queries use a block
once it has been read, and agree bit for bit.
"""

from typing import NamedTuple

import torch

from radixserve.kernels.cpu.compiler import compiled, inlined, kernel
from radixserve.kernels.cpu.elements import load_first, store_first
from radixserve.kernels.cpu.functions import round_up
from radixserve.kernels.cpu.memory import Floats, Ints, Pointer
from radixserve.kernels.cpu.norms import normalize_row
from radixserve.kernels.cpu.pages import BLOCK, Block, Cache, find_chunk, read_block, read_token, store_token
from radixserve.kernels.cpu.plan import Queries, Query, Sequences, share_block, table_of
from radixserve.kernels.cpu.softmax import Chunks, begin_row, end_row, lay_out, mask, merge, row_floats, score
from radixserve.kernels.cpu.tensors import address
from radixserve.kernels.cpu.tiles import STRIP, Rows, multiply_strip
from radixserve.kernels.cpu.vector import LANES
from radixserve.kernels.interface import AttentionSpec, HeadNorms

BUNDLE_ROWS = 96
_NO_WINDOW = 2**40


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
    strip_kernel: int  # `multiply_strip` for float32


class Attention(NamedTuple):
    heads: Heads
    cache: Cache
    sequences: Sequences
    qkv: Rows
    queries: Queries
    bundle_starts: Ints
    num_bundles: int
    result: Rows
    scratch: Rows  # a row of `scratch_floats` for each thread


def describe_heads(spec: AttentionSpec, norms: HeadNorms | None) -> Heads:
    if spec.rope is not None and not spec.rope.is_contiguous():
        raise ValueError("the RoPE table must be contiguous")
    return Heads(
        num_heads=spec.num_heads,
        num_kv_heads=spec.num_kv_heads,
        scale=spec.scale,
        soft_cap=spec.soft_cap or 0.0,
        window=spec.window or _NO_WINDOW,
        rope=address(spec.rope, torch.float32),
        rotary_dim=0 if spec.rope is None else spec.rope.shape[1],
        query_norm=address(norms.query, torch.float32) if norms else 0,
        key_norm=address(norms.key, torch.float32) if norms else 0,
        eps=norms.eps if norms else 0.0,
        strip_kernel=multiply_strip.address("float32"),
    )


def scratch_floats(spec: AttentionSpec) -> int:
    """Room for a `Block`, then the `Softmax` of a bundle."""
    rows = max(BUNDLE_ROWS, spec.num_heads // spec.num_kv_heads)
    return 2 * BLOCK * round_up(spec.head_dim, STRIP) + rows * row_floats(spec.head_dim)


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
            normalize_row(x, head_dim, norm, heads.eps, x, False, 1.0)
        _rotate(x, angles, heads.rotary_dim // 2)
    for head in range(heads.num_kv_heads):
        key = row + (heads.num_heads + head) * head_dim
        value = key + heads.num_kv_heads * head_dim
        store_token(job.cache, table_of(job.cache, query), head, query.place, key, value)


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
    heads, cache, head_dim = job.heads, job.cache, job.cache.head_dim
    bundle, head = divmod(task, heads.num_kv_heads)
    queries = job.queries + job.bundle_starts[bundle]
    count = job.bundle_starts[bundle + 1] - job.bundle_starts[bundle]
    group = heads.num_heads // heads.num_kv_heads
    room, panel_floats = job.scratch.data + worker * job.scratch.stride, BLOCK * round_up(head_dim, STRIP)
    block = Block(room, room + panel_floats)
    softmax = lay_out(room + 2 * panel_floats, count * group, head_dim, heads.strip_kernel)

    for row in range(count * group):
        source = job.qkv.data + queries[row // group].token * job.qkv.stride
        begin_row(softmax, row, source + (head * group + row % group) * head_dim, heads.scale)

    oldest, end = _seen_by(queries, count, heads.window)
    for start in range(oldest - oldest % BLOCK, end, BLOCK):
        last = 0
        while last < count:
            # Queries first to last - 1 share this block.
            first, last = last, last + 1
            while last < count and share_block(cache, queries[last - 1], queries[last], start):
                last += 1
            low, high = _seen_by(queries + first, last - first, heads.window)
            low, high = max(low, start), min(high, start + BLOCK)
            if low >= high:
                continue
            _read_history(cache, job.sequences, queries[first], head, low, high, block)
            ahead = _next_block(jobs, task, last, start, end)
            rows = (last - first) * group
            score(softmax, first * group, rows, block, high - start, heads.soft_cap, ahead)
            for index in range(first, last):
                seen = queries[index].position + 1 - start
                if seen < BLOCK or seen > heads.window:
                    mask(softmax.scores + (index - first) * group * BLOCK, group, seen - heads.window, seen)
            merge(softmax, first * group, rows, block, high - start, ahead)

    for row in range(count * group):
        target = job.result.data + queries[row // group].row * job.result.stride
        end_row(softmax, row, target + (head * group + row % group) * head_dim)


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
def _next_block(jobs: Pointer, task: int, done: int, start: int, end: int) -> Chunks:
    """Guess what is read next, once `done` queries of a task have had the block at `start`."""
    job = jobs[0]
    bundle, head = divmod(task, job.heads.num_kv_heads)
    index = job.bundle_starts[bundle] + done
    if index == job.bundle_starts[bundle + 1]:
        index, start = index - 1, start + BLOCK
    if start >= end:
        bundle, head = divmod(task + 1, job.heads.num_kv_heads)
        index, start = job.bundle_starts[min(bundle, job.num_bundles - 1)], 0
    cache, table, last = job.cache, table_of(job.cache, job.queries[index]), job.queries[index].position
    start = max(start, last - job.heads.window + 1)
    starts = (
        find_chunk(cache, table, head, min(start, last)),
        find_chunk(cache, table, head, min(start + LANES, last)),
        find_chunk(cache, table, head, min(start + 2 * LANES, last)),
        find_chunk(cache, table, head, min(start + 3 * LANES, last)),
    )
    return Chunks(starts, cache.chunk_bytes)
