"""Routed experts. Tokens are sorted by expert, so that each chosen expert's weights are read once.

A choice is one of a token's `top_k` experts. Its products are those of a dense MLP, and a token adds up its
own choices from best to worst, so no other token can change its result.
"""

import math
from typing import Annotated, Any, NamedTuple

import torch
from numba import int64

from radixserve.kernels.cpu import matmul
from radixserve.kernels.cpu.atomics import call_kernel
from radixserve.kernels.cpu.compiler import compiled, inlined, kernel
from radixserve.kernels.cpu.elements import load_first, store_first
from radixserve.kernels.cpu.functions import ceil_divide
from radixserve.kernels.cpu.matmul import ADD, ASSIGN, Multiplication, Weights
from radixserve.kernels.cpu.memory import Floats, Ints, Pointer, address_of, cast, no_floats, struct_bytes
from radixserve.kernels.cpu.packing import Packer
from radixserve.kernels.cpu.program import Buffer, Step, count_rows, locate, round_for
from radixserve.kernels.cpu.recorder import Recorder
from radixserve.kernels.cpu.rounding import rounded_floats
from radixserve.kernels.cpu.tensors import address, struct_array
from radixserve.kernels.cpu.threads import run_tasks
from radixserve.kernels.cpu.tiles import Rows, rows_from
from radixserve.kernels.cpu.vector import LANES, broadcast, multiply_add
from radixserve.kernels.experts import Experts
from radixserve.kernels.interface import Projection, Quantization

_TASK_ROWS = 4
_LOWEST = -1e38  # of an expert that may be chosen, whatever its logit is. One that is ruled out has -inf.

Matrices = Annotated[Any, Weights]


class Router(NamedTuple):
    """A `Routing`, with its correction bias and its experts' scales."""

    num_experts: int
    top_k: int
    sigmoid: int
    renormalize: int
    scale: float
    num_groups: int
    top_groups: int
    bias: Floats
    scales: Floats


class Buffers(NamedTuple):
    """With a row for each token, and from `inputs` on for each choice."""

    logits: Buffer
    ranking: Buffer  # a number for each expert, and then for each group
    places: Buffer  # int32: each choice's expert, and once they are sorted its row
    weights: Buffer
    ends: Buffer  # int32: the first row alone holds where each expert's rows end
    inputs: Buffer  # and later the outputs
    gated: Buffer
    rounded: Buffer
    products: Buffer  # room for a `Product` for each expert that was chosen


class Kernels(NamedTuple):
    route: int
    gather: int
    multiply_groups: int
    combine: int


class Mixture(NamedTuple):
    x: Buffer
    router: Router
    gate_up: Matrices
    gate: int  # how `gate_up` finishes
    down: Matrices
    shared: Buffer  # of width 0 if there is none
    buffers: Buffers
    kernels: Kernels
    result: Buffer
    finish: int = ASSIGN
    scale: float = 1.0


class Call(NamedTuple):
    job: Mixture
    step: Step


class Product(NamedTuple):
    multiplication: Multiplication
    end_task: int


class Products(NamedTuple):
    first: Annotated[Any, Product]


class PackedExperts:
    def __init__(self, packer: Packer, stored: Experts, quantization: Quantization | None) -> None:
        gate_up, down = stored.matrices()
        self._router_matrix = packer.pack(Projection((stored.router,), stored.router_bias), None)
        self._gate_up = [packer.pack(each, quantization) for each in gate_up]
        self._down = [packer.pack(each, quantization) for each in down]
        self._gate_up_table, _ = struct_array(matrix.weights for matrix in self._gate_up)
        self._down_table, _ = struct_array(matrix.weights for matrix in self._down)
        self._vectors = [
            None if each is None else each.to(torch.float32, copy=True)
            for each in (stored.correction_bias, stored.scales)
        ]
        bias, scales = (address(each, torch.float32) for each in self._vectors)
        self._router = Router(**vars(stored.routing), bias=bias, scales=scales)

    def record(self, recorder: Recorder, x: Buffer, shared: Buffer | None, routed_by: Buffer) -> Buffer:
        router, down, top_k = self._router, self._down[0].weights, self._router.top_k
        is_rounded = down.round_kernel or self._gate_up[0].weights.round_kernel
        rounded_width = rounded_floats(max(x.width, down.inputs)) if is_rounded else 0
        buffers = Buffers(
            logits=recorder.linear(routed_by, self._router_matrix),
            ranking=recorder.allocate(router.num_experts + router.num_groups, x),
            places=recorder.allocate(top_k, x),
            weights=recorder.allocate(top_k, x),
            ends=recorder.allocate(router.num_experts, x),
            inputs=recorder.allocate(x.width, x, top_k),
            gated=recorder.allocate(down.inputs, x, top_k),
            rounded=recorder.allocate(rounded_width, x, top_k),
            products=recorder.allocate(struct_bytes(Product) // 4, x, top_k),
        )
        kernels = (route, gather, multiply_groups, combine)
        job = Mixture(
            x=x,
            router=router,
            gate_up=self._gate_up_table.data_ptr(),
            gate=self._gate_up[0].finish,
            down=self._down_table.data_ptr(),
            shared=shared or x._replace(width=0),
            buffers=buffers,
            kernels=Kernels._make(kernel.address() for kernel in kernels),
            result=recorder.allocate(x.width, x),
        )
        return recorder.record(mix, job)


@kernel(Mixture, Step)
def mix(jobs: Pointer, steps: Pointer, _: int) -> None:
    job, step = jobs[0], steps[0]
    num_tasks = ceil_divide(count_rows(step, job.x), _TASK_ROWS)
    if num_tasks:
        call = address_of(Call(job, step))
        run_tasks(step.threads, job.kernels.route, call, num_tasks)
        _sort_choices(job, step)
        run_tasks(step.threads, job.kernels.gather, call, num_tasks)
        inputs, gated = locate(step, job.buffers.inputs), locate(step, job.buffers.gated)
        _multiply(job, step, inputs, job.gate_up, gated, job.gate)
        _multiply(job, step, gated, job.down, inputs, int64(ASSIGN))
        run_tasks(step.threads, job.kernels.combine, call, num_tasks)


@inlined
def _row(step: Step, buffer: Buffer, row: int) -> Floats:
    return rows_from(locate(step, buffer), row).data


@inlined
def _rows_of_task(job: Mixture, step: Step, task: int) -> range:
    return range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, count_rows(step, job.x)))


@kernel(Call)
def route(calls: Pointer, task: int, _: int) -> None:
    job, step = calls[0]
    router, buffers = job.router, job.buffers
    for row in _rows_of_task(job, step, task):
        scores, ranking = _row(step, buffers.logits, row), _row(step, buffers.ranking, row)
        chosen, weights = cast(_row(step, buffers.places, row), "int32"), _row(step, buffers.weights, row)
        _score(router, scores)
        for expert in range(router.num_experts):
            corrected = scores[expert] + router.bias[expert] if router.bias else scores[expert]
            ranking[expert] = corrected if corrected > _LOWEST else _LOWEST
        if router.top_groups < router.num_groups:
            _rule_out_groups(router, ranking)
        total = 1e-20
        for choice in range(router.top_k):
            chosen[choice] = _take_best(ranking, router.num_experts)
            total += scores[chosen[choice]]
        for choice in range(router.top_k):
            weights[choice] = scores[chosen[choice]] * router.scale / (total if router.renormalize else 1.0)
            if router.scales:
                weights[choice] *= router.scales[chosen[choice]]


@inlined
def _score(router: Router, logits: Floats) -> None:
    if router.sigmoid:
        for expert in range(router.num_experts):
            logits[expert] = 1 / (1 + math.exp(-logits[expert]))
        return
    highest, total = logits[_best(logits, router.num_experts)], 0.0
    for expert in range(router.num_experts):
        logits[expert] = math.exp(logits[expert] - highest)
        total += logits[expert]
    for expert in range(router.num_experts):
        logits[expert] /= total


@inlined
def _rule_out_groups(router: Router, ranking: Floats) -> None:
    size, totals = router.num_experts // router.num_groups, ranking + router.num_experts
    for group in range(router.num_groups):
        first = second = _LOWEST
        for expert in range(group * size, (group + 1) * size):
            first, second = max(first, ranking[expert]), max(second, min(first, ranking[expert]))
        totals[group] = first + second
    for _ in range(router.top_groups):
        _take_best(totals, router.num_groups)
    for expert in range(router.num_experts):
        if totals[expert // size] > -math.inf:
            ranking[expert] = -math.inf


@inlined
def _best(values: Floats, count: int) -> int:
    best = 0
    for index in range(1, count):
        if values[index] > values[best]:
            best = index
    return best


@inlined
def _take_best(values: Floats, count: int) -> int:
    best = _best(values, count)
    values[best] = -math.inf
    return best


@inlined
def _sort_choices(job: Mixture, step: Step) -> None:
    """A counting sort, which gives each choice its row."""
    count, ends = count_rows(step, job.x), _ends(job, step)
    for expert in range(job.router.num_experts):
        ends[expert] = 0
    for row in range(count):
        for choice in range(job.router.top_k):
            ends[_places(job, step, row)[choice]] += 1
    start = 0
    for expert in range(job.router.num_experts):
        ends[expert], start = start, start + ends[expert]
    for row in range(count):
        places = _places(job, step, row)
        for choice in range(job.router.top_k):
            expert = places[choice]
            places[choice], ends[expert] = ends[expert], ends[expert] + 1


@inlined
def _places(job: Mixture, step: Step, row: int) -> Ints:
    return cast(_row(step, job.buffers.places, row), "int32")


@inlined
def _ends(job: Mixture, step: Step) -> Ints:
    return cast(locate(step, job.buffers.ends).data, "int32")


@kernel(Call)
def gather(calls: Pointer, task: int, _: int) -> None:
    job, step = calls[0]
    for row in _rows_of_task(job, step, task):
        source, width = _row(step, job.x, row), job.x.width
        for choice in range(job.router.top_k):
            target = _row(step, job.buffers.inputs, int64(_places(job, step, row)[choice]))
            for start in range(0, width, LANES):
                store_first(target + start, width - start, load_first(source + start, width - start, 0.0))


@compiled
def _multiply(job: Mixture, step: Step, x: Rows, matrices: Matrices, result: Rows, finish: int) -> None:
    """Each expert's rows times its matrix, as one round of tasks."""
    num_choices, ends = count_rows(step, job.x) * job.router.top_k, _ends(job, step)
    x = round_for(step.threads, matrices[0], x, num_choices, locate(step, job.buffers.rounded))
    first = cast(locate(step, job.buffers.products).data, Product)
    product, num_tasks = first, 0
    for expert in range(job.router.num_experts):
        start = int64(ends[expert - 1]) if expert else 0
        count = ends[expert] - start
        if count:
            rows, results = rows_from(x, start), rows_from(result, start)
            own = Multiplication(rows, count, matrices[expert], results, finish, 1.0, Rows(no_floats(), 0))
            num_tasks += matmul.count_tasks(own)
            product[0] = Product(own, num_tasks)
            product += 1
    run_tasks(step.threads, job.kernels.multiply_groups, address_of(Products(first)), num_tasks)


@kernel(Products)
def multiply_groups(jobs: Pointer, task: int, worker: int) -> None:
    product, first_task = jobs[0].first, 0
    while task >= product[0].end_task:
        product, first_task = product + 1, product[0].end_task
    own = product[0].multiplication
    call_kernel(own.weights.task_kernel, address_of(own), task - first_task, worker)


@kernel(Call)
def combine(calls: Pointer, task: int, _: int) -> None:
    job, step = calls[0]
    outputs = locate(step, job.buffers.inputs)
    for row in _rows_of_task(job, step, task):
        places, weights = _places(job, step, row), _row(step, job.buffers.weights, row)
        for start in range(0, job.x.width, LANES):
            left, target = job.x.width - start, _row(step, job.result, row) + start
            total = broadcast(0.0)
            if job.shared.width:
                total = load_first(_row(step, job.shared, row) + start, left, 0.0)
            for choice in range(job.router.top_k):
                output = load_first(outputs.data + places[choice] * outputs.stride + start, left, 0.0)
                total = multiply_add(output, weights[choice], total)
            if job.finish == ADD:
                total = total * job.scale + load_first(target, left, 0.0)
            store_first(target, left, total)
