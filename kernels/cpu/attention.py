"""Attention over pages.

Every query takes the blocks of its logical positions from left to right into a running softmax, and merges
fixed segments of them from left to right. So prefill, decode, shared prefixes, draft trees and any division
among threads differ only in who uses a block once it has been read, and agree bit for bit.
"""

from typing import NamedTuple

from numba import int64

from radixserve.kernels.cpu.atomics import call_kernel
from radixserve.kernels.cpu.bundles import Bundle, Work, count_tasks, find_task, max_rows, segments_of
from radixserve.kernels.cpu.compiler import compiled, inlined, kernel
from radixserve.kernels.cpu.elements import load, store
from radixserve.kernels.cpu.functions import LOG2_E, round_up
from radixserve.kernels.cpu.heads import UNLIMITED, Heads, Shape, visible_range
from radixserve.kernels.cpu.memory import Floats, Ints, Pointer, address_of, cast, prefetch, prefetch_to_write
from radixserve.kernels.cpu.pages import BLOCK, Ahead, Cache, Read, find_chunk, lies_in_place
from radixserve.kernels.cpu.plan import share_block, table_of
from radixserve.kernels.cpu.softmax import (
    Arithmetic,
    Block,
    QueryHead,
    Softmax,
    begin,
    clear,
    finish,
    merge,
    query_floats,
    state_floats,
)
from radixserve.kernels.cpu.tiles import STRIP, Rows, rows_from
from radixserve.kernels.cpu.vector import LANES

_QUERIES_AHEAD = 2  # how far they are prefetched


class Attention(NamedTuple):
    heads: Heads
    cache: Cache
    arithmetic: Arithmetic
    work: Work
    qkv: Rows
    result: Rows
    scratch: Rows  # a row of `scratch_floats` for each thread


class Task(NamedTuple):
    """A bundle on one KV head, with its rows in a thread's scratch."""

    number: int  # of the bundle
    bundle: Bundle
    kv_head: int
    room: Floats  # for a block
    starts: Ints
    stops: Ints
    bias_starts: Ints
    queries: Rows
    states: Rows  # of the current segment
    merged: Rows  # of those before it


@inlined
def _block_floats(shape: Shape, arithmetic: Arithmetic) -> int:
    """Room for scores, two rows of scales, keys, values and a spare chunk."""
    return (arithmetic.max_rows + 2) * BLOCK + (2 * BLOCK + 3 * LANES) * round_up(shape.head_dim, STRIP)


def scratch_floats(shape: Shape, arithmetic: Arithmetic) -> int:
    row_floats = 3 + query_floats(shape.head_dim) + 2 * state_floats(shape.value_dim)
    return _block_floats(shape, arithmetic) + round_up(max_rows(shape), LANES) * row_floats


@kernel(Attention)
def attend(jobs: Pointer, index: int, worker: int) -> None:
    job = jobs[0]
    work, shape, segment = job.work, job.heads.shape, job.work.segment
    number, kv_head = find_task(work, index)
    if number >= work.plan.counts[0].bundles:
        return
    bundle, room = work.plan.bundles[number], rows_from(job.scratch, worker).data
    rows = round_up((bundle.last - bundle.first) * bundle.num_heads, LANES)
    starts = room + _block_floats(shape, job.arithmetic)
    queries = Rows(starts + 3 * rows, query_floats(shape.head_dim))
    states = Rows(rows_from(queries, rows).data, state_floats(shape.value_dim))
    seen = cast(starts, "int32")
    merged = rows_from(states, rows)
    task = Task(index, bundle, kv_head, room, seen, seen + rows, seen + 2 * rows, queries, states, merged)

    _begin_rows(jobs, task)
    for first in range(bundle.start - bundle.start % segment, bundle.stop, segment):
        stop = min(first + segment, bundle.stop)
        for start in range(max(first, bundle.start - bundle.start % BLOCK), stop, BLOCK):
            _take_block(jobs, task, start)
        _end_segment(jobs, task, first)


@kernel(Attention)
def merge_split(jobs: Pointer, task: int, worker: int) -> None:
    """One head of a split query."""
    job = jobs[0]
    plan, size = job.work.plan, state_floats(job.heads.shape.value_dim)
    index, head = divmod(task, job.heads.shape.num_kv_heads * job.heads.shape.group)
    index, state = int64(plan.split[index]), rows_from(job.scratch, worker).data
    first, count = segments_of(job.work, index)
    begin(state, size, job.heads.sinks, head)
    for segment in range(first, first + count):
        merge(state, _saved_state(job, index, head, segment), size)
    _finish(job, index, head, state)


@inlined
def _saved_state(job: Attention, index: int, head: int, segment: int) -> Floats:
    plan, (first, count) = job.work.plan, segments_of(job.work, index)
    number = plan.first_saved[index] + head * count + segment - first
    return plan.saved + number * state_floats(job.heads.shape.value_dim)


@inlined
def _finish(job: Attention, index: int, head: int, state: Floats) -> None:
    query, value_dim = job.work.plan.queries[index], job.heads.shape.value_dim
    gates = rows_from(job.qkv, query.token).data + job.heads.gates + head * value_dim
    result = rows_from(job.result, query.row).data + head * value_dim
    finish(state, value_dim, gates, job.heads.gates > 0, result)


@inlined
def _heads_of(task: Task, shape: Shape) -> range:
    first = task.kv_head * shape.group + task.bundle.first_head
    return range(first, first + task.bundle.num_heads)


@compiled
def _begin_rows(jobs: Pointer, task: Task) -> None:
    job, row = jobs[0], 0
    heads, shape = job.heads, job.heads.shape
    for index in range(task.bundle.first, task.bundle.last):
        query = job.work.plan.queries[index]
        later = job.work.plan.queries[min(index + _QUERIES_AHEAD, task.bundle.last - 1)]
        for head in _heads_of(task, shape):
            for offset in range(head * shape.head_dim, (head + 1) * shape.head_dim, LANES):
                prefetch(rows_from(job.qkv, later.token).data + offset)
            task.starts[row], task.stops[row] = visible_range(shape, job.work.sequences, query)
            task.bias_starts[row] = head * heads.num_distances + heads.num_distances // 2 - query.position
            source = rows_from(job.qkv, query.token).data + head * shape.head_dim
            own = QueryHead(source, shape.head_dim, heads.scale * LOG2_E, rows_from(task.queries, row).data)
            call_kernel(job.arithmetic.query_kernel, address_of(own), 0, 0)
            clear(rows_from(task.states, row).data, task.states.stride)
            begin(rows_from(task.merged, row).data, task.states.stride, heads.sinks, head)
            row += 1


@compiled
def _end_segment(jobs: Pointer, task: Task, start: int) -> None:
    """Save or merge the states of the segment that begins at `start`, and finish the rows that end in it."""
    job, row, size = jobs[0], 0, task.states.stride
    segment, stop = start // job.work.segment, start + job.work.segment
    for index in range(task.bundle.first, task.bundle.last):
        if task.stops[row] <= stop:
            _prefetch_result(job, task, min(index + _QUERIES_AHEAD, task.bundle.last - 1))
        for head in _heads_of(task, job.heads.shape):
            state, merged = rows_from(task.states, row).data, rows_from(task.merged, row).data
            if task.starts[row] < stop and start < task.stops[row]:
                if job.work.plan.first_saved[index] >= 0:
                    saved = _saved_state(job, index, head, segment)
                    for offset in range(0, size, LANES):
                        store(saved + offset, load(state + offset))
                else:
                    merge(merged, state, size)
                    if task.stops[row] <= stop:
                        _finish(job, index, head, merged)
                if stop < task.stops[row]:
                    clear(state, size)
            row += 1


@inlined
def _prefetch_result(job: Attention, task: Task, index: int) -> None:
    heads, size = _heads_of(task, job.heads.shape), job.heads.shape.value_dim
    for offset in range(heads.start * size, heads.stop * size, LANES):
        prefetch_to_write(rows_from(job.result, job.work.plan.queries[index].row).data + offset)


@compiled
def _take_block(jobs: Pointer, task: Task, start: int) -> None:
    """Read the block at `start` once for each run of queries that share it."""
    job, bundle = jobs[0], task.bundle
    arithmetic, queries, last = job.arithmetic, job.work.plan.queries, bundle.first
    while last < bundle.last:
        first, last = last, last + 1
        while last < bundle.last and share_block(job.cache, queries[last - 1], queries[last], start):
            last += 1
        first_row, last_row = (
            (first - bundle.first) * bundle.num_heads,
            (last - bundle.first) * bundle.num_heads,
        )
        low, high = _seen_in_block(task, first_row, last_row, start)
        if low >= high:
            continue
        block = _block(job, task, first, low, high, _next_block(jobs, task, last, start))
        take = arithmetic.direct_kernel
        if last_row - first_row > arithmetic.direct_rows or not lies_in_place(block.read):
            call_kernel(arithmetic.read_kernel, address_of(block), 0, 0)
            take = arithmetic.softmax_kernel
        for row in range(first_row, last_row, arithmetic.max_rows):
            rows = min(arithmetic.max_rows, last_row - row)
            low, high = _seen_in_block(task, row, row + rows, start)
            if low < high:
                softmax = Softmax(
                    block,
                    rows_from(task.queries, row),
                    rows_from(task.states, row),
                    task.starts + row,
                    task.stops + row,
                    job.heads.position_bias,
                    task.bias_starts + row,
                    task.room,
                    job.heads.soft_cap,
                    arithmetic.product_kernel,
                )
                call_kernel(take, address_of(softmax), rows, high - start)


@inlined
def _seen_in_block(task: Task, first_row: int, last_row: int, start: int) -> tuple[int, int]:
    low, high = UNLIMITED, 0
    for row in range(first_row, last_row):
        low, high = min(low, task.starts[row]), max(high, task.stops[row])
    return max(low, start), min(high, start + BLOCK)


@inlined
def _block(job: Attention, task: Task, index: int, start: int, stop: int, ahead: Ahead) -> Block:
    """Part of a query's history."""
    query, sequences, shape = job.work.plan.queries[index], job.work.sequences, job.heads.shape
    scales, panel_floats = (
        task.room + job.arithmetic.max_rows * BLOCK,
        BLOCK * round_up(shape.head_dim, STRIP),
    )
    keys = scales + 2 * BLOCK
    tree_start = query.tree_start if query.tree_start <= query.position else UNLIMITED
    path, spare = sequences.tree_paths + query.token * sequences.path_stride, keys + 2 * panel_floats
    table = table_of(job.cache, query)
    read = Read(job.cache, table, task.kv_head, start, stop, tree_start, path, cast(spare, "uint8"), ahead)
    return Block(read, shape.value_dim, keys, keys + panel_floats, scales, scales + BLOCK)


@inlined
def _next_block(jobs: Pointer, task: Task, index: int, start: int) -> Ahead:
    """Guess what is read next, once the queries before `index` have had the block at `start`."""
    job, head = jobs[0], task.kv_head
    plan, cache = job.work.plan, job.cache
    if index == task.bundle.last:
        index, start = task.bundle.first, start + BLOCK
    if start >= task.bundle.stop:
        number, head = find_task(job.work, (task.number + 1) % count_tasks(job.work))
        bundle = plan.bundles[min(number, plan.counts[0].bundles - 1)]
        index, start = bundle.first, bundle.start
    table, last = table_of(cache, plan.queries[index]), plan.queries[index].position
    start = max(start, last - job.heads.shape.window + 1)
    return Ahead(
        find_chunk(cache, table, head, min(start, last)),
        find_chunk(cache, table, head, min(start + LANES, last)),
        find_chunk(cache, table, head, min(start + 2 * LANES, last)),
        find_chunk(cache, table, head, min(start + 3 * LANES, last)),
    )
