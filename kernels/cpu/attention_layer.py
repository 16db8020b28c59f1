"""Attention as an instruction of a program."""

from typing import Any, NamedTuple

from radixserve.kernels.cpu import attention, attention_float32, attention_int16
from radixserve.kernels.cpu.attention import Attention
from radixserve.kernels.cpu.bundles import Work, count_tasks, lay_out_plan, make_bundles
from radixserve.kernels.cpu.compiler import kernel
from radixserve.kernels.cpu.heads import Heads, Store, store_kv
from radixserve.kernels.cpu.memory import Pointer, address_of
from radixserve.kernels.cpu.pages import Cache
from radixserve.kernels.cpu.plan import list_queries, select_queries, sort_queries
from radixserve.kernels.cpu.program import Buffer, Step, count_tokens, locate
from radixserve.kernels.cpu.softmax import Arithmetic
from radixserve.kernels.cpu.threads import run_tasks
from radixserve.kernels.interface import KVDtype, Precision


class Attend(NamedTuple):
    qkv: Buffer
    heads: Heads
    cache: Cache
    arithmetic: Arithmetic
    store_kernel: int
    attend_kernel: int
    merge_kernel: int
    result: Buffer
    widest: Cache  # of the layer with the widest window, whose block tables tell best what is shared
    is_first: int = True  # and so sorts the queries for every layer
    has_new_shape: int = True


def describe_layer(
    qkv: Buffer, heads: Heads, cache: Cache, kv_dtype: KVDtype, precision: Precision, result: Buffer
) -> Attend:
    arithmetic = (attention_float32 if precision == "float32" else attention_int16).arithmetic(kv_dtype)
    kernels = store_kv.address(kv_dtype), attention.attend.address(), attention.merge_split.address()
    return Attend(qkv, heads, cache, arithmetic, *kernels, result, cache)


def share_plans(jobs: list[Any]) -> None:
    """Let each attention layer among a program's jobs reuse what it can of the plan before it."""
    layers = {index: job for index, job in enumerate(jobs) if isinstance(job, Attend)}
    by_window, shape = sorted(layers.values(), key=lambda job: job.heads.shape.window), None
    for index, job in layers.items():
        jobs[index] = job._replace(
            widest=by_window[-1].cache, is_first=shape is None, has_new_shape=job.heads.shape != shape
        )
        shape = job.heads.shape


@kernel(Attend, Step)
def attend_layer(jobs: Pointer, steps: Pointer, _: int) -> None:
    job, step = jobs[0], steps[0]
    threads, sequences, shape, qkv = step.threads, step.sequences, job.heads.shape, locate(step, job.qkv)
    plan, count = lay_out_plan(step.plan, step.capacity, threads.size), count_tokens(step)
    if job.is_first:
        sort_queries(job.widest, plan.queries, list_queries(sequences, plan.queries), plan.shared)
    store = Store(job.heads, job.cache, sequences, qkv, plan.queries, step.scratch)
    run_tasks(threads, job.store_kernel, address_of(store), count)

    if job.result.selected:
        listed = plan.queries + step.capacity
        count = select_queries(
            listed, list_queries(sequences, listed), step.rows, step.num_rows, plan.queries
        )
        sort_queries(job.widest, plan.queries, count, plan.shared)
    work = Work(plan, shape, sequences, job.arithmetic.segment, threads.size)
    if job.has_new_shape or job.result.selected:
        make_bundles(work, count)
    result = locate(step, job.result)
    call = address_of(Attention(job.heads, job.cache, job.arithmetic, work, qkv, result, step.scratch))
    run_tasks(threads, job.attend_kernel, call, count_tasks(work))
    if plan.counts[0].split:
        run_tasks(threads, job.merge_kernel, call, plan.counts[0].split * shape.num_kv_heads * shape.group)
