"""Round activations for integer products."""

from typing import NamedTuple

from radixserve.kernels.cpu.compiler import inlined, kernel
from radixserve.kernels.cpu.elements import load_first, store
from radixserve.kernels.cpu.functions import ceil_divide
from radixserve.kernels.cpu.integers import GROUP_STEPS
from radixserve.kernels.cpu.memory import Pointer, cast
from radixserve.kernels.cpu.tiles import Rows
from radixserve.kernels.cpu.vector import LANES, lane, largest_lane, maximum
from radixserve.kernels.formats.quantize import GROUP_SIZE

_TASK_ROWS = 8
_LARGEST_CODE = 32767


class Rounding(NamedTuple):
    x: Rows
    num_rows: int
    size: int
    result: Rows  # of `rounded_floats`


def rounded_floats(size: int) -> int:
    """The room that a rounded row takes."""
    return ceil_divide(size, GROUP_SIZE) * (GROUP_STEPS + 1)


@inlined
def count_tasks(job: Rounding) -> int:
    return ceil_divide(job.num_rows, _TASK_ROWS)


@kernel(Rounding)
def round_rows(jobs: Pointer, task: int, _: int) -> None:
    x, num_rows, size, result = jobs[0]
    num_groups = ceil_divide(size, GROUP_SIZE)
    for row in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, num_rows)):
        source, target = x.data + row * x.stride, result.data + row * result.stride
        for group in range(num_groups):
            start = group * GROUP_SIZE
            low = load_first(source + start, size - start, 0.0)
            high = load_first(source + start + LANES, size - start - LANES, 0.0)
            extremes = maximum(maximum(high, 0.0 - high), maximum(low, 0.0 - low))
            extreme = maximum(1e-30, largest_lane(extremes))
            target[num_groups * GROUP_STEPS + group] = lane(extreme * (1 / _LARGEST_CODE), 0)
            codes, inverse = cast(target, "int16") + start, _LARGEST_CODE / extreme
            store(codes, low * inverse)
            store(codes + LANES, high * inverse)
