"""Threads for the work that would stall the engine, shared fairly between tenants."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

Result = TypeVar("Result")
THREAD_NAME = "radixserve-task"


class FairPool(Generic[Result]):
    """A tenant gets another thread only while it has fewer than are free, so some stay free for others.

    The threads are daemons: slow work doesn't keep the process from exiting.
    """

    def __init__(self, num_threads: int, tenant_threads: int) -> None:
        self._num_threads = num_threads
        self._tenant_threads = tenant_threads
        self._waiting: dict[str, dict[Future[Result], Callable[[], Result]]] = {}  # tenants in turn
        self._running: Counter[str] = Counter()
        self._lock = threading.Lock()

    def submit(self, tenant: str, work: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        future.add_done_callback(lambda _: self._forget(tenant, future))
        with self._lock:
            self._waiting.setdefault(tenant, {})[future] = work
            self._start_what_fits()
        return future

    def _forget(self, tenant: str, future: Future[Result]) -> None:
        """Cancelled work lets go of its request's body at once."""
        with self._lock:
            if self._waiting.get(tenant, {}).pop(future, None) and not self._waiting[tenant]:
                del self._waiting[tenant]

    def _start_what_fits(self) -> None:
        while self._waiting:
            tenant = min(self._waiting, key=self._running.__getitem__)
            if self._running[tenant] >= min(self._tenant_threads, self._num_threads - self._running.total()):
                return
            queue = self._waiting.pop(tenant)
            future = next(iter(queue))
            work = queue.pop(future)
            if queue:
                self._waiting[tenant] = queue
            if future.set_running_or_notify_cancel():
                threading.Thread(None, self._run, THREAD_NAME, (tenant, future, work), daemon=True).start()
                self._running[tenant] += 1

    def _run(self, tenant: str, future: Future[Result], work: Callable[[], Result]) -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # a panic in a Rust library is no Exception
            future.set_exception(error)
        with self._lock:
            self._running -= Counter([tenant])
            self._start_what_fits()
