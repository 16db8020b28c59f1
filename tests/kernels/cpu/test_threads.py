import threading
import time
from typing import NamedTuple

import pytest
import torch

from radixserve.kernels.cpu import threads
from radixserve.kernels.cpu.atomics import atomic_add, atomic_load, yield_core
from radixserve.kernels.cpu.compiler import kernel
from radixserve.kernels.cpu.memory import Longs
from radixserve.kernels.cpu.threads import ThreadPool


class Tally(NamedTuple):
    runs: Longs
    workers: Longs
    arrived: Longs
    quorum: int


@kernel(Tally)
def tally(jobs, task, worker):
    """No task ends before `quorum` have begun."""
    runs, workers, arrived, quorum = jobs[0]
    atomic_add(runs + task, 1)
    workers[task] = worker
    atomic_add(arrived, 1)
    while atomic_load(arrived) < quorum:
        yield_core()


def run(pool, num_tasks, quorum=0):
    runs, workers, arrived = torch.zeros(3, num_tasks + 1, dtype=torch.int64)
    pool.run(
        tally.address(), Tally(runs.data_ptr(), workers.data_ptr(), arrived.data_ptr(), quorum), num_tasks
    )
    assert runs.tolist() == [1] * num_tasks + [0]
    return workers[:-1].tolist()


@pytest.mark.parametrize("size", [1, 2, 5, 64])
def test_each_task_runs_once_while_the_round_number_wraps(size):
    pool = ThreadPool(size)
    pool._shared[threads._ROUND] = threads._ROUND_BITS - 20 * (threads._TASK_BITS + 1)
    for num_tasks in [0, 1, 2, 3, 63, 64, 65, 1000] * 10:
        run(pool, num_tasks)


def test_64_idle_threads_sleep_and_all_wake_for_their_own_share():
    before, pool = set(threading.enumerate()), ThreadPool(64)
    run(pool, 64)
    clocks = [time.pthread_getcpuclockid(each.ident) for each in set(threading.enumerate()) - before]
    used = None
    while used != (used := list(map(time.clock_gettime_ns, clocks))):  # ends only if none of them spins
        time.sleep(0.05)
    assert run(pool, 64, quorum=64) == list(range(64))
