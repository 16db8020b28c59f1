"""Run a recorded list of operations in one compiled call.

An instruction is a kernel that leads the threads through one operation. It gets its own job, which is the
same on every call, and the `Step`, which says where this call's tensors are.
"""

from typing import Annotated, Any, NamedTuple

from numba import int64

from radixserve.kernels.cpu import low_rank, matmul, norms, rounding
from radixserve.kernels.cpu.atomics import call_kernel
from radixserve.kernels.cpu.compiler import compiled, inlined, kernel
from radixserve.kernels.cpu.low_rank import Reduction, Update
from radixserve.kernels.cpu.matmul import ASSIGN, Multiplication, Weights
from radixserve.kernels.cpu.memory import Floats, Ints, Pointer, address_of, cast, no_floats
from radixserve.kernels.cpu.norms import Normalization
from radixserve.kernels.cpu.plan import Sequences
from radixserve.kernels.cpu.rounding import Rounding
from radixserve.kernels.cpu.threads import Threads, Upcoming, run_tasks
from radixserve.kernels.cpu.tiles import Rows


class Bases(NamedTuple):
    """The memory that a call's buffers lie in."""

    workspace: Floats
    hidden: Floats
    normed: Floats
    result: Floats
    exchange: Floats  # with a Python function that the program stops for


WORKSPACE, HIDDEN, NORMED, RESULT, EXCHANGE = range(len(Bases._fields))


class Buffer(NamedTuple):
    """Rows of `width` floats, wherever a call puts them."""

    base: int  # an index into `Bases`
    offset: int  # from there, in floats for each row of the call's capacity
    stride: int
    width: int
    selected: int  # whether it has a row for each of `Step.rows`, or for each token
    column: int = 0  # where in each row it starts


class Step(NamedTuple):
    threads: Threads
    bases: Bases
    capacity: int  # the rows that each buffer has room for
    sequences: Sequences
    rows: Ints
    num_rows: int
    plan: Floats  # room for how attention divides its work
    scratch: Rows
    adapters: Ints  # of each token, if any has one


class Instruction(NamedTuple):
    kernel: int
    job: int  # its offset among the jobs
    upcoming: Upcoming


class Run(NamedTuple):
    step: Step
    instructions: Annotated[Any, Instruction]
    jobs: int
    start: int
    stop: int


@kernel(Run)
def run_program(runs: Pointer, _task: int, _worker: int) -> None:
    step, instructions, jobs, start, stop = runs[0]
    step_address = address_of(step)
    for index in range(start, stop):
        step.threads.upcoming[0] = instructions[index].upcoming
        call_kernel(instructions[index].kernel, jobs + instructions[index].job, step_address, 0)


@inlined
def locate(step: Step, buffer: Buffer) -> Rows:
    return Rows(step.bases[buffer.base] + buffer.offset * step.capacity + buffer.column, buffer.stride)


@inlined
def count_tokens(step: Step) -> int:
    """Without the padding."""
    return int(int64(step.sequences.query_starts[step.sequences.num_sequences]))


@inlined
def count_rows(step: Step, buffer: Buffer) -> int:
    return step.num_rows if buffer.selected else count_tokens(step)


class Adapters(NamedTuple):
    updates: Annotated[Any, Update]
    reduced: Buffer
    reduce_kernel: int


class Linear(NamedTuple):
    x: Buffer
    weights: Weights
    rounded: Buffer  # room for the rounded input
    result: Buffer
    finish: int
    scale: float = 1.0
    adapters: Adapters = Adapters(0, Buffer(0, 0, 0, 0, 0), 0)


@kernel(Linear, Step)
def linear(jobs: Pointer, steps: Pointer, _: int) -> None:
    job, step = jobs[0], steps[0]
    x, count, reduced = locate(step, job.x), count_rows(step, job.x), Rows(no_floats(), 0)
    if job.adapters.updates and step.adapters:
        reduced = locate(step, job.adapters.reduced)
        tokens = step.rows if job.x.selected else cast(no_floats(), "int32")
        reduction = Reduction(x, count, job.x.width, job.adapters.updates, step.adapters, tokens, reduced)
        run_tasks(
            step.threads, job.adapters.reduce_kernel, address_of(reduction), low_rank.count_tasks(reduction)
        )
    x = round_for(step.threads, job.weights, x, count, locate(step, job.rounded))
    product = Multiplication(x, count, job.weights, locate(step, job.result), job.finish, job.scale, reduced)
    run_tasks(step.threads, job.weights.task_kernel, address_of(product), matmul.count_tasks(product))


@compiled
def round_for(threads: Threads, weights: Weights, x: Rows, count: int, room: Rows) -> Rows:
    """The rows as a product with these weights takes them."""
    if not weights.round_kernel:
        return x
    job = Rounding(x, count, weights.inputs, cast(room.data, "uint8"), weights.order, weights.input_scales)
    run_tasks(threads, weights.round_kernel, address_of(job), rounding.count_tasks(job))
    return Rows(room.data, weights.rounded_stride)


class Normalize(NamedTuple):
    x: Buffer
    weight: Floats
    eps: float
    norm_kernel: int
    result: Buffer
    finish: int = ASSIGN
    scale: float = 1.0
    bias: Floats = 0


@kernel(Normalize, Step)
def normalize(jobs: Pointer, steps: Pointer, _: int) -> None:
    (x, weight, eps, norm_kernel, result, finish, scale, bias), step = jobs[0], steps[0]
    job = Normalization(
        locate(step, x), count_rows(step, x), x.width, weight, eps, locate(step, result), finish, scale, bias
    )
    run_tasks(step.threads, norm_kernel, address_of(job), norms.count_tasks(job))


class Select(NamedTuple):
    x: Buffer
    result: Buffer


@kernel(Select, Step)
def select(jobs: Pointer, steps: Pointer, _: int) -> None:
    job, step = jobs[0], steps[0]
    x, result = locate(step, job.x), locate(step, job.result)
    for row in range(step.num_rows):
        if 0 <= step.rows[row] < count_tokens(step):
            source, target = x.data + step.rows[row] * x.stride, result.data + row * result.stride
            for column in range(job.x.width):
                target[column] = source[column]
