"""Instructions that take each token's row by itself: gates, and norms of the groups in a row."""

from typing import NamedTuple

from radixserve.kernels.cpu.compiler import kernel
from radixserve.kernels.cpu.elements import load_first, store_first
from radixserve.kernels.cpu.functions import ceil_divide, sigmoid
from radixserve.kernels.cpu.matmul import GELU_SLOPE
from radixserve.kernels.cpu.memory import Floats, Pointer, address_of
from radixserve.kernels.cpu.norms import normalize_row
from radixserve.kernels.cpu.program import Buffer, Step, count_rows, locate
from radixserve.kernels.cpu.threads import run_tasks
from radixserve.kernels.cpu.tiles import rows_from
from radixserve.kernels.cpu.vector import LANES, broadcast, multiply_add

ACTIVATIONS = (None, "sigmoid", "silu", "gelu_tanh")
_NONE, _SIGMOID, _SILU, _GELU = range(len(ACTIVATIONS))
_TASK_ROWS = 4


class RowWise(NamedTuple):
    row_kernel: int  # one of the two below, which each take some of these fields
    x: Buffer
    result: Buffer
    gates: Buffer
    activation: int = _NONE
    weight: Floats = 0
    eps: float = 0.0
    group_size: int = 0


class _Call(NamedTuple):
    job: RowWise
    step: Step


@kernel(RowWise, Step)
def for_each_row(jobs: Pointer, steps: Pointer, _: int) -> None:
    job, step = jobs[0], steps[0]
    num_tasks = ceil_divide(count_rows(step, job.x), _TASK_ROWS)
    run_tasks(step.threads, job.row_kernel, address_of(_Call(job, step)), num_tasks)


@kernel(_Call)
def gate(calls: Pointer, task: int, _: int) -> None:
    job, step = calls[0]
    for row in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, count_rows(step, job.x))):
        x, gates = rows_from(locate(step, job.x), row).data, rows_from(locate(step, job.gates), row).data
        result = rows_from(locate(step, job.result), row).data
        for start in range(0, job.x.width, LANES):
            left = job.x.width - start
            factor = load_first(gates + start, left, 0.0) if job.gates.width > 1 else broadcast(gates[0])
            if job.activation == _GELU:
                factor *= sigmoid(factor * multiply_add(factor * factor, 0.044715 * GELU_SLOPE, GELU_SLOPE))
            elif job.activation != _NONE:
                factor = factor * sigmoid(factor) if job.activation == _SILU else sigmoid(factor)
            store_first(result + start, left, load_first(x + start, left, 0.0) * factor)


@kernel(_Call)
def norm_groups(calls: Pointer, task: int, _: int) -> None:
    job, step = calls[0]
    for row in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, count_rows(step, job.x))):
        x, result = rows_from(locate(step, job.x), row).data, rows_from(locate(step, job.result), row).data
        for start in range(0, job.x.width, job.group_size):
            normalize_row(x + start, job.group_size, job.weight + start, job.eps, result + start, False, 1.0)
