"""The threads that run kernels.

The calling thread leads: it deals a kernel's tasks into one share per thread, and waits until the tasks
are done. It never waits for a thread, so one that is asleep or descheduled just loses its share to the
others. Results can't depend on who ran what, as no two tasks add to the same number.
"""

import ctypes
import functools
import os
import threading
from typing import Annotated, Any, NamedTuple

import torch

from radixserve.kernels.cpu.atomics import (
    atomic_add,
    atomic_load,
    atomic_store,
    call_kernel,
    compare_and_swap,
    pause,
    yield_core,
)
from radixserve.kernels.cpu.compiler import compiled, inlined, kernel
from radixserve.kernels.cpu.cores import usable_cores
from radixserve.kernels.cpu.memory import CACHE_LINE, STREAMS, Bytes, Longs, Pointer, prefetch, to_bytes

# The words that the threads share. Those that different threads write are two cache lines apart.
_SPACING = 16
_ROUND, _KERNEL, _JOB, _IN_CALL, _UPCOMING = range(5)
_DONE = _SPACING
_SHARES = 2 * _SPACING  # each holds the end of a share in its high half, and its next task in its low half

_SPINS_BEFORE_YIELD = 256
_SPINS_BEFORE_SLEEP = 1024  # a few hundred microseconds, which outlasts the gaps within an engine step

# Calls through these release the GIL.
_Lead = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)
_Follow = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


class Upcoming(NamedTuple):
    """The planes of the matrix that comes next, of which threads fetch their part while they wait."""

    start: Bytes
    stride: int


class Threads(NamedTuple):
    """A pool as compiled code sees it."""

    shared: Longs
    size: int
    upcoming: Annotated[Any, Upcoming]  # only a hint, so races on it do no harm


class _Call(NamedTuple):
    threads: Threads
    kernel: int


@inlined
def _wait(threads: Threads, worker: int, spins: int) -> None:
    start, stride = threads.upcoming[0]
    if start and spins < _SPINS_BEFORE_YIELD:
        line = start + stride * worker // threads.size + spins * CACHE_LINE
        for stream in range(STREAMS):
            prefetch(line + stream * stride)
    elif spins < _SPINS_BEFORE_YIELD:
        pause()
    else:
        yield_core()


@compiled
def _work(threads: Threads, worker: int) -> None:
    """Run this thread's share of the tasks, then what is left of the others'."""
    shared = threads.shared
    done = 0
    for offset in range(threads.size):
        share = shared + _SHARES + (worker + offset) % threads.size * _SPACING
        while True:
            state = atomic_load(share)
            task = state & 0xFFFFFFFF
            if task >= state >> 32:
                break
            # A round can't end while one of its tasks is claimed, so its kernel is read after the claim.
            if compare_and_swap(share, state, state + 1):
                call_kernel(shared[_KERNEL], shared[_JOB], task, worker)
                done += 1
    if done:
        atomic_add(shared + _DONE, done)


@compiled
def run_tasks(threads: Threads, kernel: int, job: int, num_tasks: int) -> None:
    """Run a kernel's tasks on the whole pool. Only the leader may call this."""
    if num_tasks == 1:
        call_kernel(kernel, job, 0, 0)
        return
    shared = threads.shared
    shared[_KERNEL], shared[_JOB], shared[_DONE] = kernel, job, 0
    for worker in range(threads.size):
        start, stop = num_tasks * worker // threads.size, num_tasks * (worker + 1) // threads.size
        atomic_store(shared + _SHARES + worker * _SPACING, stop << 32 | start)
    atomic_store(shared + _ROUND, shared[_ROUND] + 1)
    _work(threads, 0)
    spins = 0
    while atomic_load(shared + _DONE) < num_tasks:
        _wait(threads, 0, spins)
        spins += 1


@kernel(_Call)
def _lead(calls: Pointer, job: int, num_tasks: int) -> None:
    threads = calls[0].threads
    atomic_store(threads.shared + _IN_CALL, 1)
    run_tasks(threads, calls[0].kernel, job, num_tasks)
    atomic_store(threads.shared + _UPCOMING, 0)
    atomic_store(threads.shared + _IN_CALL, 0)


@kernel(Threads)
def _follow(pools: Pointer, _: int, worker: int) -> None:
    """Join every round, and return once no call has been running for a while."""
    threads = pools[0]
    last_round, spins = -1, 0
    while spins < _SPINS_BEFORE_SLEEP or atomic_load(threads.shared + _IN_CALL):
        this_round = atomic_load(threads.shared + _ROUND)
        if this_round != last_round:
            _work(threads, worker)
            last_round, spins = this_round, 0
        _wait(threads, worker, spins)
        spins += 1


class ThreadPool:
    """The calling thread and `size - 1` followers, which sleep between bursts of calls."""

    def __init__(self, size: int) -> None:
        self._shared = torch.zeros(_SHARES + size * _SPACING, dtype=torch.int64)
        self.threads = Threads(self._shared.data_ptr(), size, self._shared[_UPCOMING:].data_ptr())
        self._lead, self._follow = _Lead(_lead.address()), _Follow(_follow.address())
        self._calls = functools.cache(lambda kernel: to_bytes(_Call(self.threads, kernel)))
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def run(self, kernel: int, job: tuple[Any, ...], num_tasks: int = 1) -> None:
        """Run a kernel's tasks without the GIL. A lone task may lead the pool through other kernels."""
        with self._leading:
            if len(self._wakeups) < self.threads.size - 1:
                self._start_followers()
            for wakeup in self._wakeups:
                if wakeup.locked():
                    wakeup.release()
            self._lead(self._calls(kernel), to_bytes(job), num_tasks)

    def _reset(self) -> None:
        """Begin with no followers, as the child of a fork also does."""
        self._shared.numpy().fill(0)
        self._leading = threading.Lock()
        self._wakeups: list[threading.Lock] = []

    def _start_followers(self) -> None:
        for worker in range(len(self._wakeups) + 1, self.threads.size):
            wakeup = threading.Lock()
            name = f"radixserve-cpu-{worker}"
            threading.Thread(target=self._serve, args=(worker, wakeup), name=name, daemon=True).start()
            self._wakeups.append(wakeup)

    def _serve(self, worker: int, wakeup: threading.Lock) -> None:
        while wakeup.acquire():
            self._follow(to_bytes(self.threads), 0, worker)


@functools.cache
def shared_pool() -> ThreadPool:
    """The one pool of this process. Engines take turns on it, instead of fighting for the cores."""
    return ThreadPool(usable_cores())
