"""What this processor can do at best: its rate of reading memory, and of a bare loop of multiply-adds."""

import functools
import time
from typing import Any, NamedTuple

import torch
from numba import types
from numba.core import cgutils

from radixserve.kernels.cpu.compiler import HAS_AVX512, Kernel, kernel
from radixserve.kernels.cpu.elements import emit_load, load, store
from radixserve.kernels.cpu.instructions import INT32, Emit, instruction
from radixserve.kernels.cpu.integers import PAIRS_IR, emit_multiply_add_pairs, emit_multiply_add_quads
from radixserve.kernels.cpu.memory import CACHE_LINE, STREAMS, Floats, Pointer, prefetch
from radixserve.kernels.cpu.tensors import prefer_huge_pages
from radixserve.kernels.cpu.threads import shared_pool
from radixserve.kernels.cpu.tiles import ONE_STREAM_AHEAD
from radixserve.kernels.cpu.vector import FLOATS_IR, LANES, broadcast, emit_multiply_add
from radixserve.kernels.interface import Precision

_READ_BYTES = 2**30
_TASKS = 64
_LOOPS = 400_000
_CHAINS = 24 if HAS_AVX512 else 6  # independent sums, which fill the registers
_TRIES = 5


class Span(NamedTuple):
    start: Floats
    task_floats: int


@kernel(Span)
def read_streams(spans: Pointer, task: int, _: int) -> None:
    start, task_floats = spans[0]
    start, stride = start + task * task_floats, task_floats // STREAMS - LANES * STREAMS
    total = broadcast(0.0)
    for offset in range(0, stride, LANES):
        for stream in range(STREAMS):
            prefetch(start + stream * stride + offset + 2 * CACHE_LINE)
        part = load(start + offset)
        for stream in range(1, STREAMS):
            part += load(start + stream * stride + offset)
        total += part
    store(start, total)


@kernel(Span)
def read_one_stream(spans: Pointer, task: int, _: int) -> None:
    start, task_floats = spans[0]
    start, total = start + task * task_floats, broadcast(0.0)
    for offset in range(0, task_floats, LANES):
        prefetch(start + offset + ONE_STREAM_AHEAD // 4)
        total += load(start + offset)
    store(start, total)


def _bare_loop(add: Emit) -> Any:
    def emit(builder: Any, start: Any) -> None:
        factor = emit_load(builder, "float32", start)
        firsts = [emit_load(builder, "float32", start, index) for index in range(_CHAINS)]
        sums = [cgutils.alloca_once_value(builder, first) for first in firsts]
        with cgutils.for_range(builder, INT32(_LOOPS)):
            for held in sums:
                other = factor if add is emit_multiply_add else builder.bitcast(builder.load(held), PAIRS_IR)
                builder.store(add(builder, factor, other, builder.load(held)), held)
        for index, held in enumerate(sums):
            place = builder.gep(builder.bitcast(start, FLOATS_IR.as_pointer()), [INT32(index)])
            builder.store(builder.load(held), place, align=1)

    return instruction(types.void, None)(emit)


_LOOP_FLOATS, _LOOP_PAIRS, _LOOP_QUADS = map(
    _bare_loop, (emit_multiply_add, emit_multiply_add_pairs, emit_multiply_add_quads)
)


@kernel(Span)
def multiply_floats(spans: Pointer, task: int, _: int) -> None:
    _LOOP_FLOATS(spans[0].start + task * spans[0].task_floats)


@kernel(Span)
def multiply_pairs(spans: Pointer, task: int, _: int) -> None:
    _LOOP_PAIRS(spans[0].start + task * spans[0].task_floats)


@kernel(Span)
def multiply_quads(spans: Pointer, task: int, _: int) -> None:
    _LOOP_QUADS(spans[0].start + task * spans[0].task_floats)


@functools.cache
def _zeros() -> torch.Tensor:
    memory = torch.empty(_READ_BYTES // 4)
    prefer_huge_pages(memory)
    return memory.zero_()


def _best_seconds(tasks: Kernel) -> float:
    job, seconds = Span(_zeros().data_ptr(), len(_zeros()) // _TASKS), []
    for _ in range(_TRIES):
        started = time.perf_counter()
        shared_pool().run(tasks.address(), job, _TASKS)
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def read_rate() -> float:
    """Bytes per second, on every usable core, in the pattern that suits this processor."""
    return _READ_BYTES / min(map(_best_seconds, (read_streams, read_one_stream)))


def operation_rate(precision: Precision) -> float:
    """Operations per second, two to a multiply-add, on every usable core."""
    loops = {"float32": (multiply_floats, 1), "int8": (multiply_quads, 4)}
    loop, per_lane = loops.get(precision, (multiply_pairs, 2))
    return 2 * _TASKS * _LOOPS * _CHAINS * LANES * per_lane / _best_seconds(loop)


if __name__ == "__main__":
    print(f"Reading memory: {read_rate() / 1e9:.1f} GB/s")
    for each in ("float32", "int16", "int8"):
        print(f"{each}: {operation_rate(each) / 1e9:.0f} G operations/s")
