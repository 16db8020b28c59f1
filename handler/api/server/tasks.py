"""Runs the stages of requests: the quick ones at once, and the others in the background."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from queue import Empty, SimpleQueue

from radixserve.handler.api.core.route import Outcome, Task
from radixserve.handler.api.server.background import FairPool
from radixserve.handler.api.server.exchange import Exchange

# Quick tasks add up in a flood. Past this much between two slices, they too go to the background.
QUICK_TASKS_SECONDS = 0.25


class Tasks:
    def __init__(self) -> None:
        # Reading has threads of its own, so that a deadline is known while its request waits for the others.
        self._pools = {
            "reading": FairPool[Outcome](num_threads=2, tenant_threads=1),
            "working": FairPool[Outcome](num_threads=16, tenant_threads=4),
        }
        self._pending: dict[Exchange, Future[Outcome]] = {}
        self._finished: SimpleQueue[tuple[Exchange, Future[Outcome]]] = SimpleQueue()
        self._quick_seconds = 0.0

    def __contains__(self, exchange: Exchange) -> bool:
        return exchange in self._pending

    def renew_budget(self) -> None:
        self._quick_seconds = 0.0

    def can_run_now(self, task: Task) -> bool:
        return task.is_quick and self._quick_seconds < QUICK_TASKS_SECONDS

    def run_now(self, task: Task) -> Outcome:
        started = time.monotonic()
        try:
            return task.run()
        finally:
            self._quick_seconds += time.monotonic() - started

    def defer(self, exchange: Exchange, task: Task) -> None:
        future = self._pending[exchange] = self._pools[task.stage].submit(exchange.tenant, task.run)
        future.add_done_callback(lambda done: self._finished.put((exchange, done)))

    def cancel(self, exchange: Exchange) -> None:
        """A task that has begun runs to its end, and its result is dropped."""
        if future := self._pending.pop(exchange, None):
            future.cancel()

    def take_finished(self, wait_seconds: float = 0) -> Iterator[tuple[Exchange, Future[Outcome]]]:
        """Waits only for the first, and only if any is pending."""
        while not self._finished.empty() or (wait_seconds and self._pending):
            try:
                exchange, future = self._finished.get(timeout=wait_seconds)
            except Empty:
                return
            wait_seconds = 0
            if self._pending.pop(exchange, None):
                yield exchange, future
