"""LoRA: reduce each row by its own adapter, and expand the result into the sums of the base product.

A reduced row begins with a copy of its adapter's `Update`. Each sum runs from first to last in one lane, so
it doesn't matter which rows share a tile.
"""

from typing import Annotated, Any, NamedTuple

from radixserve.kernels.cpu.compiler import compiled, inlined, kernel
from radixserve.kernels.cpu.elements import load, store
from radixserve.kernels.cpu.functions import ceil_divide
from radixserve.kernels.cpu.memory import Floats, Ints, Pointer, cast, prefetch
from radixserve.kernels.cpu.tiles import STRIP, Rows, rows_from
from radixserve.kernels.cpu.vector import LANES, multiply_add

HEADER_FLOATS = LANES
_AHEAD_FLOATS = 512


class Update(NamedTuple):
    """One adapter's, of one matrix. Both operands are panels, with a vector for each step."""

    number: int  # which differs between slots, and is 0 where there is no update
    width: int  # of a reduced row, in whole panels
    down: Floats  # [panels, inputs, LANES]
    up: Floats
    panels: Ints  # of `up`: where each starts, its first column of a reduced row, and its depth


class Reduction(NamedTuple):
    x: Rows
    num_rows: int
    inputs: int
    updates: Annotated[Any, Update]  # of no adapter, and then of each slot
    adapters: Ints  # of each token
    tokens: Ints  # of each row, if they are selected
    result: Rows


@inlined
def _task_rows(job: Reduction) -> int:
    return 4 if job.num_rows <= 64 else 16


@inlined
def count_tasks(job: Reduction) -> int:
    return ceil_divide(job.num_rows, _task_rows(job))


@inlined
def _update_of(reduced: Rows, row: int) -> Update:
    update: Update = cast(reduced.data + row * reduced.stride, Update)[0]
    return update


@inlined
def _end_of_run(reduced: Rows, row: int, stop: int) -> int:
    """Of rows that have the same adapter."""
    number = _update_of(reduced, row).number
    while row < stop and _update_of(reduced, row).number == number:
        row += 1
    return row


@kernel(Reduction)
def reduce(jobs: Pointer, task: int, _: int) -> None:
    job = jobs[0]
    start = task * _task_rows(job)
    stop = min(start + _task_rows(job), job.num_rows)
    for row in range(start, stop):
        update = job.updates[job.adapters[job.tokens[row] if job.tokens else row] + 1]
        own = rows_from(job.result, row).data
        cast(own, Update)[0] = update
        for column in range(0, update.width, LANES):
            store(own + HEADER_FLOATS + column, 0.0)
    while start < stop:
        update, end = _update_of(job.result, start), _end_of_run(job.result, start, stop)
        for column in range(0, update.width, LANES):
            sums = Rows(rows_from(job.result, start).data + HEADER_FLOATS + column, job.result.stride)
            _add_panel(
                rows_from(job.x, start), end - start, update.down + column * job.inputs, job.inputs, sums
            )
        start = end


@compiled
def expand(reduced: Rows, num_rows: int, strip: int, sums: Floats) -> None:
    start = 0
    while start < num_rows:
        update, end = _update_of(reduced, start), _end_of_run(reduced, start, num_rows)
        for panel in range(2 if update.number else 0):
            entry = update.panels + 3 * (2 * strip + panel)
            x = Rows(rows_from(reduced, start).data + HEADER_FLOATS + entry[1], reduced.stride)
            own = Rows(sums + start * STRIP + panel * LANES, STRIP)
            _add_panel(x, end - start, update.up + entry[0], entry[2], own)
        start = end


@inlined
def _add_panel(x: Rows, num_rows: int, panel: Floats, depth: int, sums: Rows) -> None:
    for row in range(0, num_rows - 3, 4):
        own, target, stride = rows_from(x, row).data, rows_from(sums, row).data, sums.stride
        a, b, c, d = load(target), load(target + stride), load(target + 2 * stride), load(target + 3 * stride)
        for step in range(depth):
            prefetch(panel + step * LANES + _AHEAD_FLOATS)
            vector, factors = load(panel + step * LANES), own + step
            a, b = multiply_add(factors[0], vector, a), multiply_add(factors[x.stride], vector, b)
            c, d = (
                multiply_add(factors[2 * x.stride], vector, c),
                multiply_add(factors[3 * x.stride], vector, d),
            )
        store(target, a)
        store(target + stride, b)
        store(target + 2 * stride, c)
        store(target + 3 * stride, d)
    for row in range(num_rows - num_rows % 4, num_rows, 2):
        other = min(row + 1, num_rows - 1)  # a lone row waits for each sum, and so may as well do it twice
        first, second = rows_from(x, row).data, rows_from(x, other).data
        a, b = load(rows_from(sums, row).data), load(rows_from(sums, other).data)
        for step in range(depth):
            prefetch(panel + step * LANES + _AHEAD_FLOATS)
            vector = load(panel + step * LANES)
            a, b = multiply_add(first[step], vector, a), multiply_add(second[step], vector, b)
        store(rows_from(sums, row).data, a)
        store(rows_from(sums, other).data, b)
