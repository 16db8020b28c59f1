"""A recurrent mixer as an instruction of a program, and the replay of its accepted drafts."""

from dataclasses import astuple
from typing import NamedTuple

import torch
from torch import Tensor

from radixserve.kernels.cpu.compiler import kernel
from radixserve.kernels.cpu.convolution import Convolution, Filter, convolve
from radixserve.kernels.cpu.memory import Floats, Pointer, address_of
from radixserve.kernels.cpu.plan import Sequences
from radixserve.kernels.cpu.program import Buffer, Step, count_tokens, locate
from radixserve.kernels.cpu.scan import Scan, count_tasks, scan
from radixserve.kernels.cpu.states import Shape, States, describe_states
from radixserve.kernels.cpu.tensors import address
from radixserve.kernels.cpu.threads import ThreadPool, run_tasks
from radixserve.kernels.cpu.tiles import Rows
from radixserve.kernels.interface import LayerCache, Recurrence, StatePool


class Recur(NamedTuple):
    x: Buffer
    shape: Shape
    weights: Filter
    skip: Floats
    states: States
    convolve_kernel: int
    scan_kernel: int
    prepared: Buffer  # for the heads
    result: Buffer


def describe(x: Buffer, recurrence: Recurrence, cache: LayerCache, prepared: Buffer, result: Buffer) -> Recur:
    tensors = (recurrence.taps, recurrence.conv_bias, recurrence.decay_rate, recurrence.step_bias)
    weights = Filter._make([*(address(each, torch.float32) for each in tensors), *recurrence.step_limits])
    shape, skip = Shape(*astuple(recurrence.spec)), address(recurrence.skip, torch.float32)
    return Recur(
        x, shape, weights, skip, describe_states(cache), convolve.address(), scan.address(), prepared, result
    )


@kernel(Recur, Step)
def recur(jobs: Pointer, steps: Pointer, _: int) -> None:
    job, step = jobs[0], steps[0]
    x, result = locate(step, job.x), locate(step, job.result)
    prepared = locate(step, job.prepared if job.shape.num_heads else job.result)
    convolution = Convolution(job.shape, job.weights, job.states, step.sequences, x, prepared)
    run_tasks(step.threads, job.convolve_kernel, address_of(convolution), count_tokens(step))
    scanning = Scan(job.shape, job.states, step.sequences, 1, x, prepared, job.skip, result, step.scratch)
    run_tasks(step.threads, job.scan_kernel, address_of(scanning), count_tasks(scanning))


def replay(threads: ThreadPool, drafts: Tensor, pool: StatePool, sequences: Sequences) -> None:
    """Take rows of `pool.drafts` in as text, in every layer."""
    states, nowhere = describe_states(LayerCache(pool, 0)), Rows(0, 0)
    prepared = Rows(address(drafts, torch.float32), drafts.stride(0))
    inputs = Rows(prepared.data + 4 * states.prepared_width, prepared.stride)
    shape = Shape(*astuple(pool.spec.layer))
    job = Scan(shape, states, sequences, pool.spec.num_layers, inputs, prepared, 0, nowhere, nowhere)
    threads.run(scan.address(), job, count_tasks(job))
