"""Multiply each head by a matrix of its own."""

from typing import Annotated, Any, NamedTuple

from torch import Tensor

from radixserve.kernels.cpu import matmul
from radixserve.kernels.cpu.atomics import call_kernel
from radixserve.kernels.cpu.compiler import inlined, kernel
from radixserve.kernels.cpu.matmul import ASSIGN, Multiplication, Weights
from radixserve.kernels.cpu.memory import Pointer, address_of, no_floats
from radixserve.kernels.cpu.packing import Packer
from radixserve.kernels.cpu.program import Buffer, Step, count_rows, locate
from radixserve.kernels.cpu.recorder import Recorder
from radixserve.kernels.cpu.tensors import struct_array
from radixserve.kernels.cpu.threads import run_tasks
from radixserve.kernels.cpu.tiles import Rows
from radixserve.kernels.interface import Projection


class HeadProducts(NamedTuple):
    x: Buffer
    matrices: Annotated[Any, Weights]
    num_heads: int
    head_kernel: int
    result: Buffer


class Call(NamedTuple):
    job: HeadProducts
    step: Step


class PackedHeads:
    def __init__(self, packer: Packer, weight: Tensor) -> None:
        self._shape = weight.shape
        self._matrices = [packer.pack(Projection.of(head.contiguous()), None) for head in weight]
        self._table, _ = struct_array(matrix.weights for matrix in self._matrices)

    def record(self, recorder: Recorder, x: Buffer) -> Buffer:
        num_heads, outputs, inputs = self._shape
        if x.width % num_heads or x.width < num_heads * inputs:
            raise ValueError(f"rows of size {x.width} don't hold {num_heads} heads of {inputs} or more")
        result = recorder.allocate(x.width + num_heads * (outputs - inputs), x)
        job = HeadProducts(x, self._table.data_ptr(), num_heads, multiply_head.address(), result)
        return recorder.record(linear_heads, job)


@inlined
def _product(job: HeadProducts, step: Step, head: int) -> Multiplication:
    x, result = locate(step, job.x), locate(step, job.result)
    x = Rows(x.data + head * job.x.width // job.num_heads, x.stride)
    result = Rows(result.data + head * job.result.width // job.num_heads, result.stride)
    count = count_rows(step, job.x)
    return Multiplication(x, count, job.matrices[head], result, ASSIGN, 1.0, Rows(no_floats(), 0))


@kernel(HeadProducts, Step)
def linear_heads(jobs: Pointer, steps: Pointer, _: int) -> None:
    job, step = jobs[0], steps[0]
    if count_rows(step, job.x):
        num_tasks = job.num_heads * matmul.count_tasks(_product(job, step, 0))
        run_tasks(step.threads, job.head_kernel, address_of(Call(job, step)), num_tasks)


@kernel(Call)
def multiply_head(calls: Pointer, task: int, worker: int) -> None:
    """One task of a head's product. The first also passes on the elements that the matrix doesn't take."""
    job, step = calls[0]
    head, part = divmod(task, matmul.count_tasks(_product(job, step, 0)))
    product = _product(job, step, head)
    call_kernel(product.weights.task_kernel, address_of(product), part, worker)
    x, result, weights = product.x, product.result, product.weights
    for row in range(0 if part else product.num_rows):
        source = x.data + row * x.stride + weights.inputs
        target = result.data + row * result.stride + weights.outputs
        for column in range(job.x.width // job.num_heads - weights.inputs):
            target[column] = source[column]
