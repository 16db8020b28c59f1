"""The threads that run kernels.

The calling thread leads: it announces a round of tasks, and waits until they are done. Each thread works out
its own share of them, so a round costs the leader one store however many threads there are. It never waits
for a thread: one that is asleep or descheduled just loses its share to the others. Results can't depend on
who ran what, as no two tasks add to the same number.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch

from radixserve.kernels.cpu.atomics import (
    atomic_add,
    atomic_load,
    atomic_store,
    call_kernel,
    compare_and_swap,
    lock,
    pause,
    sleep_on,
    unlock,
    wake_all,
    yield_core,
)
from radixserve.kernels.cpu.compiler import READS_ONE_STREAM, compiled, kernel
from radixserve.kernels.cpu.cores import usable_cores
from radixserve.kernels.cpu.memory import CACHE_LINE, STREAMS, Bytes, Longs, Pointer, prefetch, to_bytes
from radixserve.kernels.cpu.numa import move_to_own_nodes

# The words that the threads share. Those that different threads write are two cache lines apart.
_SPACING = 16
_ROUND, _KERNEL, _JOB, _UPCOMING = range(4)
_DONE, _ASLEEP, _MUTEX, _CONDITION, _SHARES = range(_SPACING, 6 * _SPACING, _SPACING)
# Above these bits is a round's number. In them are its tasks, or for a share those claimed in that round.
_TASK_BITS = 2**28 - 1
_ROUND_BITS = 2**62 - 1 - _TASK_BITS

# A claim waits for the last task's stores to land, so it takes this part of what is left of a share.
_CLAIMED_PART = 4
# A waiting thread spins, then yields its core, and then sleeps.
_SPINS = 768  # as each fetches a line of every stream, these fill most of a second-level cache of 512 KiB
_SPINS_PER_YIELD = 256
_YIELDS = 768  # a few hundred microseconds, which outlasts the gaps within an engine step

# Calls through this release the GIL.
_Lead = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)


class Planes(NamedTuple):
    start: Bytes
    size: int  # of each


class Upcoming(NamedTuple):
    """The two matrices that come next, of which threads fetch their part while they wait."""

    first: Planes
    second: Planes


class Threads(NamedTuple):
    """A pool as compiled code sees it."""

    shared: Longs
    size: int
    upcoming: Annotated[Any, Upcoming]  # only a hint, so races on it do no harm


class _Call(NamedTuple):
    threads: Threads
    kernel: int


@compiled
def _wait(threads: Threads, worker: int, word: Longs, seen: int) -> bool:
    """Whether a word changes before it is time to sleep."""
    (start, size), second = threads.upcoming[0]
    offset = 0
    for spin in range(1, _SPINS + _YIELDS):
        if atomic_load(word) != seen:
            return True
        if spin > _SPINS or spin % _SPINS_PER_YIELD == 0:
            yield_core()
            continue
        place = size * worker // threads.size + offset
        for stream in range(STREAMS if start else 0):
            prefetch(
                start + (place * STREAMS + stream * CACHE_LINE if READS_ONE_STREAM else place + stream * size)
            )
        pause()  # also paces the prefetches, which AMD's cores drop when they come faster than memory answers
        offset += CACHE_LINE
        if offset * threads.size >= size:
            (start, size), offset = second, 0
    return False


@compiled
def _run_share(threads: Threads, worker: int, turn: int, this_round: int) -> None:
    """Run what is left of a share of the tasks: at turn 0 the thread's own, then ever more distant ones."""
    owner = (worker + turn) % threads.size
    shared, share = threads.shared, threads.shared + _SHARES + owner * _SPACING
    stamp, num_tasks = this_round & _ROUND_BITS, this_round & _TASK_BITS
    start, stop = num_tasks * owner // threads.size, num_tasks * (owner + 1) // threads.size
    done = 0
    while start < stop:
        state = atomic_load(share)
        claimed = state & _TASK_BITS if state & _ROUND_BITS == stamp else 0
        if start + claimed == stop or atomic_load(shared + _ROUND) != this_round:
            break
        count = max(1, (stop - start - claimed) // _CLAIMED_PART)
        # A round can't end while one of its tasks is claimed, so its kernel is read after the claim.
        if compare_and_swap(share, state, stamp + claimed + count):
            for task in range(start + claimed, start + claimed + count):
                call_kernel(shared[_KERNEL], shared[_JOB], task, worker)
            done += count
    if done:
        atomic_add(shared + _DONE, done)


@compiled
def _wake_followers(shared: Longs) -> None:
    if atomic_load(shared + _ASLEEP):
        lock(shared + _MUTEX)
        atomic_store(shared + _ASLEEP, 0)
        unlock(shared + _MUTEX)
        wake_all(shared + _CONDITION)


@compiled
def run_tasks(threads: Threads, kernel: int, job: int, num_tasks: int) -> None:
    """Run a kernel's tasks on the whole pool. Only the leader may call this."""
    if num_tasks == 1:
        call_kernel(kernel, job, 0, 0)
        return
    shared = threads.shared
    shared[_KERNEL], shared[_JOB], shared[_DONE] = kernel, job, 0
    this_round = ((shared[_ROUND] | _TASK_BITS) + 1 & _ROUND_BITS) + num_tasks
    atomic_store(shared + _ROUND, this_round)
    _wake_followers(shared)
    turn = done = 0
    while done < num_tasks:
        if turn < threads.size:
            _run_share(threads, 0, turn, this_round)
        else:
            _wait(threads, 0, shared + _DONE, done)
        turn, done = turn + 1, atomic_load(shared + _DONE)


@kernel(_Call)
def _lead(calls: Pointer, job: int, num_tasks: int) -> None:
    threads = calls[0].threads
    _wake_followers(threads.shared)  # so that they are up by the first round
    run_tasks(threads, calls[0].kernel, job, num_tasks)


@kernel(Threads)
def _follow(pools: Pointer, _: int, worker: int) -> None:
    """Join every round, for ever. Sleeping here and not in Python, followers never queue for the GIL."""
    threads, shared = pools[0], pools[0].shared
    last_round = 0
    while True:
        if _wait(threads, worker, shared + _ROUND, last_round):
            last_round = atomic_load(shared + _ROUND)
            for turn in range(threads.size):
                if atomic_load(shared + _ROUND) == last_round:
                    _run_share(threads, worker, turn, last_round)
        else:
            lock(shared + _MUTEX)
            atomic_store(shared + _ASLEEP, 1)
            if atomic_load(shared + _ROUND) == last_round:
                sleep_on(shared + _CONDITION, shared + _MUTEX)
            unlock(shared + _MUTEX)


class ThreadPool:
    """The calling thread and `size - 1` followers, which sleep when they have had no work for a while."""

    def __init__(self, size: int) -> None:
        self._shared = torch.zeros(_SHARES + size * _SPACING, dtype=torch.int64)
        self.threads = Threads(self._shared.data_ptr(), size, self._shared[_UPCOMING:].data_ptr())
        self._lead, self._follow = _Lead(_lead.address()), _follow.for_python()
        self._calls = functools.cache(lambda kernel: to_bytes(_Call(self.threads, kernel)))
        self.recording = threading.local()  # a thread that gives it a list `calls` runs nothing
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def run(self, kernel: int, job: tuple[Any, ...], num_tasks: int = 1) -> None:
        """Run a kernel's tasks without the GIL. A lone task may lead the pool through other kernels."""
        if hasattr(self.recording, "calls"):
            self.recording.calls.append((kernel, job, num_tasks))
        else:
            self._run(self._calls(kernel), to_bytes(job), num_tasks)

    def bind(self, kernel: int, job: tuple[Any, ...]) -> Callable[[], None]:
        """A lone task, ready to run many times."""
        call, packed = self._calls(kernel), to_bytes(job)
        return lambda: self._run(call, packed, 1)

    def _run(self, call: bytes, job: bytes, num_tasks: int) -> None:
        with self._leading:
            if not self._has_followers:
                self._start_followers()
            self._lead(call, job, num_tasks)

    def _reset(self) -> None:
        """Begin with no followers, as the child of a fork also does."""
        self._shared.numpy().fill(0)
        libc = ctypes.CDLL(None)
        libc.pthread_mutex_init(ctypes.c_void_p(self._shared[_MUTEX:].data_ptr()), None)
        libc.pthread_cond_init(ctypes.c_void_p(self._shared[_CONDITION:].data_ptr()), None)
        self._leading = threading.Lock()
        self._has_followers = False

    def _start_followers(self) -> None:
        self._has_followers = True
        for worker in range(1, self.threads.size):
            threading.Thread(
                target=self._serve, args=[worker], name=f"radixserve-cpu-{worker}", daemon=True
            ).start()

    def _serve(self, worker: int) -> None:
        self._follow(to_bytes(self.threads), 0, worker)


@functools.cache
def shared_pool() -> ThreadPool:
    """The one pool of this process. Engines take turns on it, instead of fighting for the cores."""
    return ThreadPool(usable_cores())


def rank_pool(rank: int, num_ranks: int) -> ThreadPool:
    """The pool of one of several processes that divide this machine's cores."""
    size = max(1, usable_cores() // num_ranks)
    move_to_own_nodes(rank, num_ranks)
    return ThreadPool(size)
