"""RMS normalization."""

import math
from typing import NamedTuple

from radixserve.kernels.cpu.compiler import compiled, inlined, kernel
from radixserve.kernels.cpu.elements import load_first, store_first
from radixserve.kernels.cpu.functions import ceil_divide
from radixserve.kernels.cpu.matmul import ADD
from radixserve.kernels.cpu.memory import Floats, Pointer
from radixserve.kernels.cpu.tiles import Rows
from radixserve.kernels.cpu.vector import LANES, broadcast, multiply_add, sum_lanes

_TASK_ROWS = 8


class Normalization(NamedTuple):
    x: Rows
    num_rows: int
    size: int
    weight: Floats  # or none, to leave the rows as they are
    eps: float
    result: Rows
    finish: int  # ASSIGN or ADD
    scale: float = 1.0  # of what ADD adds


@inlined
def count_tasks(job: Normalization) -> int:
    return ceil_divide(job.num_rows, _TASK_ROWS)


@compiled
def normalize_row(
    x: Floats, size: int, weight: Floats, eps: float, result: Floats, add: bool, scale: float
) -> None:
    squares = broadcast(0.0)
    for start in range(0, size, LANES):
        vector = load_first(x + start, size - start, 0.0)
        squares = multiply_add(vector, vector, squares)
    inverse = broadcast(1 / math.sqrt(sum_lanes(squares) / size + eps))
    for start in range(0, size, LANES):
        left = size - start
        vector = load_first(x + start, left, 0.0)
        if weight:
            vector = vector * inverse * load_first(weight + start, left, 0.0)
        if add:
            vector = vector * scale + load_first(result + start, left, 0.0)
        store_first(result + start, left, vector)


@kernel(Normalization)
def normalize(jobs: Pointer, task: int, _: int) -> None:
    x, num_rows, size, weight, eps, result, finish, scale = jobs[0]
    for row in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, num_rows)):
        source, target = x.data + row * x.stride, result.data + row * result.stride
        normalize_row(source, size, weight, eps, target, finish == ADD, scale)
