"""RMSNorm and LayerNorm."""

import math
from typing import NamedTuple

from radixserve.kernels.cpu.compiler import compiled, inlined, kernel
from radixserve.kernels.cpu.elements import load_first, store_first
from radixserve.kernels.cpu.functions import ceil_divide
from radixserve.kernels.cpu.matmul import ADD
from radixserve.kernels.cpu.memory import Floats, Pointer
from radixserve.kernels.cpu.tiles import Rows
from radixserve.kernels.cpu.vector import LANES, broadcast, lanes_between, multiply_add, sum_lanes, where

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
    bias: Floats = 0  # makes it a LayerNorm, which only assigns


@inlined
def count_tasks(job: Normalization) -> int:
    return ceil_divide(job.num_rows, _TASK_ROWS)


@inlined
def sum_of_squares(x: Floats, size: int) -> float:
    squares = broadcast(0.0)
    for start in range(0, size, LANES):
        vector = load_first(x + start, size - start, 0.0)
        squares = multiply_add(vector, vector, squares)
    return float(sum_lanes(squares))


@compiled
def normalize_row(
    x: Floats, size: int, weight: Floats, eps: float, result: Floats, add: bool, scale: float
) -> None:
    inverse = broadcast(1 / math.sqrt(sum_of_squares(x, size) / size + eps))
    for start in range(0, size, LANES):
        left = size - start
        vector = load_first(x + start, left, 0.0)
        if weight:
            vector = vector * inverse * load_first(weight + start, left, 0.0)
        if add:
            vector = vector * scale + load_first(result + start, left, 0.0)
        store_first(result + start, left, vector)


@compiled
def _layer_norm_row(x: Floats, size: int, weight: Floats, bias: Floats, eps: float, result: Floats) -> None:
    total = squares = broadcast(0.0)
    for start in range(0, size, LANES):
        total += load_first(x + start, size - start, 0.0)
    mean = broadcast(sum_lanes(total) / size)
    for start in range(0, size, LANES):
        vector = where(lanes_between(0, size - start), load_first(x + start, size - start, 0.0) - mean, 0.0)
        squares = multiply_add(vector, vector, squares)
    inverse = broadcast(1 / math.sqrt(sum_lanes(squares) / size + eps))
    for start in range(0, size, LANES):
        left = size - start
        vector = (load_first(x + start, left, 0.0) - mean) * inverse
        vector = multiply_add(
            vector, load_first(weight + start, left, 0.0), load_first(bias + start, left, 0.0)
        )
        store_first(result + start, left, vector)


@kernel(Normalization)
def normalize(jobs: Pointer, task: int, _: int) -> None:
    x, num_rows, size, weight, eps, result, finish, scale, bias = jobs[0]
    for row in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, num_rows)):
        source, target = x.data + row * x.stride, result.data + row * result.stride
        if bias:
            _layer_norm_row(source, size, weight, bias, eps, target)
        else:
            normalize_row(source, size, weight, eps, target, finish == ADD, scale)
