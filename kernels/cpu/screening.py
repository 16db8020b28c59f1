"""Find a row's largest logit exactly, from a 5-bit copy of the output head and a few strips of the head.

By Cauchy-Schwarz, the copy's estimate of a logit is off by at most the norm of the row times that of the
token's rounding errors. The strip with the best estimate is computed exactly, and so is any other with a
token that could reach its best logit. The rest get -inf.

The copy leaves out the mean of the tokens' weights, which moves all logits alike. Each of its inputs is also
divided by its spread, and the row's multiplied, as the largest activations tend to meet the smallest weights.
Both only tighten the bound, which holds for any means and spreads.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from radixserve.kernels.cpu import hadamard
from radixserve.kernels.cpu.atomics import call_kernel
from radixserve.kernels.cpu.compiler import inlined, kernel
from radixserve.kernels.cpu.elements import load, load_first, store, store_first
from radixserve.kernels.cpu.matmul import Multiplication
from radixserve.kernels.cpu.memory import Floats, Pointer, address_of
from radixserve.kernels.cpu.norms import sum_of_squares
from radixserve.kernels.cpu.packing import QUADS, PackedMatrix, Packer
from radixserve.kernels.cpu.sampling import first_reaching, highest_of
from radixserve.kernels.cpu.tiles import STRIP, Rows, rows_from
from radixserve.kernels.cpu.vector import LANES, broadcast, multiply_add, sum_lanes, true_lanes
from radixserve.kernels.formats.codes import SCREEN_FORMAT, SCREEN_SPAN, Codes, dequantize
from radixserve.kernels.formats.quantize import round_to_bits
from radixserve.kernels.formats.rows import Quantized
from radixserve.kernels.interface import Projection

_LEAST_NORM = 1e-12  # covers numbers whose squares vanish
_SAMPLED_TOKENS = 2048  # for the means and spreads


def can_screen(head: PackedMatrix) -> bool:
    """A head of 8 bits or more, in whole spans and with no bias.

    `_slack` covers neither offsets nor equalized inputs. Codes must be in order, as rows are looked up so.
    """
    weights = head.weights
    if form := head.code_format:
        has_suitable_weights = form.bits == 8 and not form.offset and not weights.order
    else:
        has_suitable_weights = head.element != "int4_pairs" and not weights.input_scales
    return has_suitable_weights and not weights.bias and weights.inputs % SCREEN_SPAN == 0


def max_rows(head: PackedMatrix) -> int:
    """More rows wait for the head's products, and not for its bytes, of which a quantized one has fewer."""
    is_quantized = bool(head.weights.scales)
    return 2 if is_quantized else 4


def _slack(matrix: PackedMatrix) -> float:
    """Twice what rounding in a product can change, for norms of 1, so that no later division makes a tie.

    The row is rounded by up to 2 ** -8 in bfloat16 and 2 ** -12 in int16, each addition by 2 ** -24, and each
    int8 weight that is scaled to int16 by 2 ** -14.
    """
    size = matrix.weights.inputs
    slack = (2**-7 if matrix.element == "bfloat16x2" else 2**-10) + size * 2**-22
    if matrix.element == "int8_pairs" and matrix.weights.column_scales:
        slack += math.sqrt(size) * 2**-13
    return slack


class Screen:
    """A head, its copy, and the most that their logits differ."""

    def __init__(
        self, head: PackedMatrix, packer: Packer, look_up: Callable[[Tensor, PackedMatrix], Tensor]
    ) -> None:
        count, size = head.weights.outputs, head.weights.inputs
        sample = look_up(torch.arange(0, count, math.ceil(count / _SAMPLED_TOKENS), dtype=torch.int32), head)
        self.means, self.spreads = sample.mean(0), sample.std(0, correction=0) + _LEAST_NORM
        errors, copy_norms, head_norms = torch.zeros(3, head.weights.num_strips * STRIP)

        def round_rows(tokens: Tensor) -> Codes:
            exact = look_up(tokens.int(), head)
            scaled = (exact - self.means) / self.spreads
            codes, scales = round_to_bits(scaled, SCREEN_FORMAT.bits, SCREEN_SPAN)
            stored = Codes(codes.flatten(1).view(torch.uint8) & 2**SCREEN_FORMAT.bits - 1, [scales])
            rounded = dequantize(SCREEN_FORMAT, stored)
            errors[tokens] = (scaled - rounded).norm(dim=1)
            copy_norms[tokens], head_norms[tokens] = rounded.norm(dim=1), exact.norm(dim=1)
            return stored

        self.head = head
        self.copy = packer.pack(Projection((Quantized.of((count, size), SCREEN_FORMAT, round_rows),)), None)
        self.copy_errors = errors + _slack(self.copy) * copy_norms + _LEAST_NORM  # for a scaled row of norm 1
        self.head_error = _slack(head) * (head_norms.max().item() + _LEAST_NORM)  # for a row of norm 1

    def describe_scaling(self, x: Rows, scaled: Rows, norms: Floats, cutoffs: Floats) -> "Scaling":
        tables = self.means.data_ptr(), self.spreads.data_ptr()
        return Scaling(x, self.head.element == QUADS, *tables, self.head_error, scaled, norms, cutoffs)


class Scaling(NamedTuple):
    x: Rows  # whose stride is their size
    rounds_to_int8: int  # the head's product does, by too much to count as slack
    means: Floats
    spreads: Floats
    head_error: float
    scaled: Rows
    norms: Floats  # of each scaled row
    cutoffs: Floats  # what each row's estimates must be able to reach, but for its best logit


class Screening(NamedTuple):
    estimates: Rows
    copy_errors: Floats  # for whole strips
    norms: Floats
    cutoffs: Floats  # to which `compute_best_strips` adds those logits
    product: Multiplication  # of x and the head, in one block of rows


@kernel(Scaling)
def scale_row(jobs: Pointer, row: int, _: int) -> None:
    job, size = jobs[0], jobs[0].x.stride
    source, target = rows_from(job.x, row).data, rows_from(job.scaled, row).data
    if job.rounds_to_int8:
        hadamard.round_and_restore(source, size, target)
        source = target
    slack, shift = job.head_error * _norm(source, size), broadcast(0.0)
    for start in range(0, size, LANES):
        vector = load(source + start)
        shift = multiply_add(vector, load(job.means + start), shift)
        store(target + start, vector * load(job.spreads + start))
    job.norms[row], job.cutoffs[row] = _norm(target, size), -sum_lanes(shift) - slack


@inlined
def _norm(row: Floats, size: int) -> float:
    return math.sqrt(sum_of_squares(row, size)) + _LEAST_NORM


@kernel(Screening)
def compute_best_strips(jobs: Pointer, _: int, worker: int) -> None:
    job, product, count = jobs[0], jobs[0].product, jobs[0].product.weights.outputs
    for row in range(product.num_rows):
        estimates = rows_from(job.estimates, row).data
        strip = first_reaching(estimates, count, highest_of(estimates, count)) // STRIP
        call_kernel(product.weights.task_kernel, address_of(product), strip, worker)
        logits = rows_from(product.result, row).data + strip * STRIP
        job.cutoffs[row] += highest_of(logits, min(STRIP, count - strip * STRIP))


@kernel(Screening)
def compute_rivals(jobs: Pointer, strip: int, worker: int) -> None:
    """Write -inf for each row that rules the strip out, or compute it for all. NaN rules out nothing."""
    job, product, count = jobs[0], jobs[0].product, jobs[0].product.weights.outputs
    for row in range(product.num_rows):
        for token in range(strip * STRIP, (strip + 1) * STRIP, LANES):
            estimates = load_first(rows_from(job.estimates, row).data + token, count - token, -math.inf)
            ceilings = multiply_add(load(job.copy_errors + token), job.norms[row], estimates)
            if true_lanes(ceilings < broadcast(job.cutoffs[row])) != 2**LANES - 1:
                call_kernel(product.weights.task_kernel, address_of(product), strip, worker)
                return
            store_first(rows_from(product.result, row).data + token, count - token, -math.inf)
