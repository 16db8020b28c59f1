"""Find a row's largest logit exactly, from an int8 copy of the output head and a few strips of the head.

By Cauchy-Schwarz, the copy's logit is off by at most the norm of the row times that of the token's rounding
errors. So each strip's best logit has a floor and a ceiling. A strip whose ceiling is under another's floor
can't hold the largest, and keeps the copy's logits.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from radixserve.kernels.cpu.atomics import call_kernel
from radixserve.kernels.cpu.compiler import kernel
from radixserve.kernels.cpu.matmul import Multiplication
from radixserve.kernels.cpu.memory import Floats, Pointer, address_of
from radixserve.kernels.cpu.norms import sum_of_squares
from radixserve.kernels.cpu.packing import PackedMatrix, Packer
from radixserve.kernels.cpu.sampling import highest_of
from radixserve.kernels.cpu.tiles import STRIP, Rows, rows_from

_LEAST_NORM = 1e-12  # covers numbers whose squares vanish
_SLICE_ROWS = 8 * STRIP


class Screen:
    """A head, its copy, and for each strip the most that their logits differ for a row of norm 1."""

    def __init__(
        self, head: PackedMatrix, packer: Packer, look_up: Callable[[Tensor, PackedMatrix], Tensor]
    ) -> None:
        def read(matrix: PackedMatrix, start: int, stop: int) -> Tensor:
            return look_up(torch.arange(start, stop, dtype=torch.int32), matrix)

        self.head, self.copy = head, packer.pack_int8_copy(head.weights, partial(read, head))
        # The products also round the row, by up to 2 ** -8 of its norm in bfloat16 and 2 ** -12 in int16,
        # and each addition by 2 ** -24. This allows for twice that, so no later division makes a tie.
        slack = (2**-7 if head.element == "bfloat16x2" else 2**-10) + head.weights.inputs * 2**-22
        norms = torch.empty(head.weights.num_strips * STRIP)
        for start in range(0, len(norms), _SLICE_ROWS):
            stop = min(start + _SLICE_ROWS, len(norms))
            exact, rounded = read(head, start, stop), read(self.copy, start, stop)
            norms[start:stop] = (exact - rounded).norm(dim=1) + slack * exact.norm(dim=1)
        self.error_bounds = norms.view(-1, STRIP).amax(1) + _LEAST_NORM


class Screening(NamedTuple):
    x: Rows
    product: Multiplication  # of x and the head, whose result holds the copy's logits at first
    error_bounds: Floats
    ceilings: Rows  # for each row and strip
    highest_floors: Floats  # for each row


@kernel(Screening)
def bound_strips(jobs: Pointer, row: int, _: int) -> None:
    x, product, error_bounds, ceilings, highest_floors = jobs[0]
    logits, weights = rows_from(product.result, row).data, product.weights
    norm = math.sqrt(sum_of_squares(rows_from(x, row).data, weights.inputs)) + _LEAST_NORM
    highest_floor = -math.inf
    for strip in range(weights.num_strips):
        best = highest_of(logits + strip * STRIP, min(STRIP, weights.outputs - strip * STRIP))
        error = norm * error_bounds[strip]
        rows_from(ceilings, row).data[strip] = best + error
        if best - error > highest_floor:
            highest_floor = best - error
    highest_floors[row] = highest_floor


@kernel(Screening)
def recompute(jobs: Pointer, strip: int, worker: int) -> None:
    """For all the rows, which make one block, unless each has ruled the strip out. NaN rules out nothing."""
    _, product, _, ceilings, highest_floors = jobs[0]
    for row in range(product.num_rows):
        if not rows_from(ceilings, row).data[strip] < highest_floors[row]:
            call_kernel(product.weights.task_kernel, address_of(product), strip, worker)
            return
