"""The front door's line to one replica, which it restarts when it dies."""

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import ray

from radixserve.engine.distributed.replicas.messages import Order, ReplicaReady, Report
from radixserve.engine.distributed.replicas.placement import Processes, Share, replica_settings
from radixserve.engine.types.errors import EngineFailure
from radixserve.engine.types.settings import Settings

logger = logging.getLogger(__name__)

# While the report of one call is being passed on, the replica works on the next.
_CALLS_IN_FLIGHT = 2
_SILENCE_SECONDS = 120  # as long as TorchServe gives a worker for one call
_MAX_PAUSE_SECONDS = 30


class ReplicaLost(Exception):
    """Its requests and its cache are gone, and it is being restarted."""


class Link:
    """No method but `wait_until_loaded` waits for the replica."""

    def __init__(self, name: str, settings: Settings, share: Share, *, prefills: bool) -> None:
        self.name = name
        self.prefills = prefills
        self.ready: ReplicaReady | None = None  # None while the replica loads
        self.num_restarts = 0
        self.num_failed_starts = 0  # in a row
        self.calls: deque[Any] = deque()
        self._settings = replica_settings(settings, share, prefills)
        self._share = share
        self._orders: list[Order] = []
        self._expects_more = False
        self._last_heard = 0.0
        self._start()

    @property
    def has_work(self) -> bool:
        return self._expects_more or bool(self._orders or self.calls)

    def wait_until_loaded(self) -> ReplicaReady:
        return self._loading.result()

    def order(self, order: Order) -> None:
        self._orders.append(order)

    def ask_for_report(self) -> None:
        self._expects_more |= self.ready is not None and not self.calls

    def send(self) -> None:
        while (self._orders or self._expects_more) and len(self.calls) < _CALLS_IN_FLIGHT:
            if not self.calls:
                self._last_heard = time.monotonic()
            self.calls.append(self._processes.ranks[0].exchange.remote(self._orders))
            self._expects_more |= bool(self._orders)
            self._orders = []

    def receive(self) -> Report | None:
        """The next report, if it is here. Raises ReplicaLost."""
        if self.ready is None:
            return self._finish_loading() if self._loading.done() else None
        if not self.calls:
            return None
        if not ray.wait([self.calls[0]], timeout=0)[0]:
            if self._processes.has_lost_a_follower():
                raise self._lose("one of its ranks has died")
            if time.monotonic() - self._last_heard > _SILENCE_SECONDS:
                raise self._lose(f"it has been silent for {_SILENCE_SECONDS} s")
            return None
        try:
            report: Report = ray.get(self.calls.popleft())
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error  # whose message, unless ours, may quote a prompt
            raise self._lose(
                str(cause) if isinstance(cause, EngineFailure) else type(cause).__name__
            ) from error
        self._expects_more, self._last_heard = report.has_work, time.monotonic()
        return report

    def stop(self) -> None:
        self._processes.stop()

    def _start(self) -> None:
        processes = self._processes = Processes(self._settings, self._share)
        loading: Future[ReplicaReady] = Future()
        pause = min(2**self.num_failed_starts - 1, _MAX_PAUSE_SECONDS)

        def load() -> None:
            time.sleep(pause)
            try:
                loading.set_result(processes.load())
            except Exception as error:
                loading.set_exception(error)

        self._loading = loading
        threading.Thread(target=load, daemon=True).start()  # a pool's thread would hold up the exit

    def _finish_loading(self) -> Report | None:
        try:
            ready = self._loading.result()
        except Exception as error:
            logger.warning("Replica %s couldn't be restarted, and is tried again: %s", self.name, error)
            self.num_failed_starts += 1
            self.stop()
            self._start()
            return None
        self.ready, self.num_failed_starts = ready, 0
        # Less memory looks free once the others have filled their pools, yet its next life needs as much.
        kv = ready.report.stats["kv"]
        num_tokens = kv["pools"][0]["total_pages"] * kv["page_size"]  # the other pools' sizes follow from it
        self._settings = replace(self._settings, kv_cache_tokens=num_tokens)
        logger.info("Replica %s is ready, with a context of %d tokens", self.name, ready.max_model_len)
        return ready.report

    def _lose(self, reason: str) -> ReplicaLost:
        logger.warning("Replica %s is lost, and is being restarted: %s", self.name, reason)
        self.ready, self._orders, self._expects_more = None, [], False
        self.calls.clear()
        self.num_restarts += 1
        self.stop()
        self._start()
        return ReplicaLost(self.name)
