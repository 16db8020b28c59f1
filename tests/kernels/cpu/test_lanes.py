"""Sums across lanes pair their numbers in one order, on which stored KV depends."""

from typing import NamedTuple

import torch

from radixserve.kernels.cpu.compiler import kernel
from radixserve.kernels.cpu.elements import store
from radixserve.kernels.cpu.lanes import row_maxima, row_sums
from radixserve.kernels.cpu.memory import Floats, to_bytes


class Reduction(NamedTuple):
    square: Floats
    sums: Floats
    maxima: Floats


@kernel(Reduction)
def reduce_rows(jobs, _task, _worker):
    store(jobs[0].sums, row_sums(jobs[0].square))
    store(jobs[0].maxima, row_maxima(jobs[0].square))


def test_each_row_is_reduced_into_its_own_lane_neighbours_first():
    square, sums, maxima = torch.randn(16, 16) * torch.randn(16, 16).exp(), torch.empty(16), torch.empty(16)
    reduce_rows.for_python()(to_bytes(Reduction(square.data_ptr(), sums.data_ptr(), maxima.data_ptr())), 0, 0)
    assert torch.equal(maxima, square.amax(1))
    for _ in range(4):
        square = square[:, ::2] + square[:, 1::2]
    assert torch.equal(sums, square[:, 0])
