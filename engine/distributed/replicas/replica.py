"""One engine, as a Ray actor runs it."""

import logging
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import ray

from radixserve.engine.distributed.replicas.messages import (
    Answer,
    Cancel,
    Generate,
    MissingBlocks,
    Order,
    Prefill,
    Prefilled,
    QueryMissingBlocks,
    ReplicaReady,
    Report,
)
from radixserve.engine.distributed.tensor_parallel.leader import start_engine
from radixserve.engine.kv_transfer.remote import KVTransfer
from radixserve.engine.kv_transfer.tier import BlockKey
from radixserve.engine.requests.request import Request
from radixserve.engine.runner.page_mover import Page
from radixserve.engine.types.faults import catch_fault
from radixserve.engine.types.outputs import RequestStreamOutput
from radixserve.engine.types.settings import Settings

logger = logging.getLogger(__name__)

# A call through Ray costs about a millisecond, so quick steps share one.
_SLICE_SECONDS = 0.02
_TRANSFER_SECONDS = 30
_BACKGROUND_THREADS = 4

_Arrival = tuple[Request, dict[BlockKey, Page]]


class Replica:
    """It works only during `exchange`, so a front door that has gone leaves nothing running."""

    def set_up(self, environment: Mapping[str, str]) -> None:
        os.environ.update(environment)
        logging.basicConfig(level=logging.WARNING, format="%(message)s")

    def name_gpus(self) -> str:
        return os.environ.get("CUDA_VISIBLE_DEVICES", "")

    def find_free_port(self) -> int:
        with socket.create_server(("127.0.0.1", 0)) as server:
            return int(server.getsockname()[1])

    def follow(self, settings: Settings, memory_share: float) -> None:
        """Be a tensor-parallel rank of another actor's engine."""
        from radixserve.engine.distributed.tensor_parallel.follower import follow

        follow(settings, memory_share)

    def start(self, settings: Settings, memory_share: float) -> ReplicaReady:
        engine = self._engine = start_engine(settings, memory_share=memory_share)
        self._transfer = (
            KVTransfer(engine.scheduler.cache, engine.connector) if settings.prefill_replicas else None
        )
        self._compilers = ThreadPoolExecutor(_BACKGROUND_THREADS, "radixserve-grammars")
        self._carriers = ThreadPoolExecutor(_BACKGROUND_THREADS, "radixserve-transfers")
        self._arriving: dict[str, Future[_Arrival]] = {}
        self._prefilling: dict[str, Prefill] = {}
        self._sending: dict[str, Future[Prefilled]] = {}
        self._answers: list[Answer] = []
        self._cursor: str | None = None
        node = ray.get_runtime_context().get_node_id()
        return ReplicaReady(node, os.getpid(), self._engine.max_model_len, self._report())

    def exchange(self, orders: Sequence[Order]) -> Report:
        """Take orders, and work for a slice of time or until a request has something final to say."""
        deadline = time.perf_counter() + _SLICE_SECONDS
        for order in orders:
            self._take(order)
        if not self._engine.has_work and not self._answers:
            wait(self._in_background(), _SLICE_SECONDS, FIRST_COMPLETED)
        self._collect_background()
        while self._engine.has_work:
            if self._step(deadline - time.perf_counter()) or time.perf_counter() >= deadline:
                break
        return self._report()

    def _take(self, order: Order) -> None:
        match order:
            case Generate(request, payload) if payload is not None or request.params.grammar:
                pool = self._compilers if request.params.grammar else self._carriers
                self._arriving[request.request_id] = pool.submit(self._receive, request, payload)
            case Generate(request):
                self._add(request.request_id, lambda: self._receive(request, None))
            case QueryMissingBlocks(request):
                missing = MissingBlocks(request.request_id, [])  # after a fault, the prompt is computed here
                if transfer := self._transfer:
                    catch_fault(
                        "Finding missing blocks",
                        lambda: missing.hashes.extend(transfer.find_missing(request)),
                    )
                self._answers.append(missing)
            case Prefill(request):
                self._take(Cancel(request.request_id))  # it may be here for a decoder that has since died
                self._prefilling[request.request_id] = order
                self._add(request.request_id, lambda: self._receive(request, None))
            case Cancel(request_id):
                self._engine.cancel(request_id)
                self._prefilling.pop(request_id, None)
                self._release_pages(request_id)
                for futures in (self._arriving, self._sending):
                    if future := futures.pop(request_id, None):
                        future.cancel()

    def _receive(self, request: Request, payload: Any) -> _Arrival:
        request = self._engine.builder.adopt(request)
        if payload is None or self._transfer is None:
            return request, {}
        try:
            return request, self._transfer.unpack(request, ray.get(payload, timeout=_TRANSFER_SECONDS))
        except (ValueError, ray.exceptions.RayError) as error:
            logger.warning("A KV transfer failed, so its prompt is computed here: %s", error)
            self._transfer.inbox.counts["failed"] += 1
            return request, {}

    def _add(self, request_id: str, receive: Callable[[], _Arrival]) -> None:
        def add() -> None:
            request, pages = receive()
            if self._transfer and pages:
                self._transfer.inbox.hold(request_id, pages)
            self._engine.add(request)

        if fault := catch_fault("Taking a request", add):
            self._pass_on(RequestStreamOutput(request_id, error=fault.reason))

    def _in_background(self) -> list[Future[Any]]:
        return [*self._arriving.values(), *self._sending.values()]

    def _collect_background(self) -> None:
        for request_id in [key for key, future in self._arriving.items() if future.done()]:
            self._add(request_id, self._arriving.pop(request_id).result)
        for request_id in [key for key, future in self._sending.items() if future.done()]:
            sending = self._sending.pop(request_id)
            if error := sending.exception():
                logger.warning("A prompt's KV couldn't be sent: %r", error)
            self._answers.append(Prefilled(request_id) if error else sending.result())

    def _step(self, seconds: float) -> bool:
        """True if a request has ended."""
        outputs = self._engine.step(seconds)
        for output in outputs:
            self._pass_on(output)
        return any(not output.choices for output in outputs)

    def _pass_on(self, output: RequestStreamOutput) -> None:
        self._release_pages(output.request_id)
        if output.request_id not in self._prefilling:
            self._answers.append(output)
        elif not output.choices:
            order = self._prefilling.pop(output.request_id)
            if output.error is not None or catch_fault("Packing KV", lambda: self._send_kv(order, output)):
                self._answers.append(Prefilled(output.request_id))

    def _send_kv(self, order: Prefill, last: RequestStreamOutput) -> None:
        """Call it before the next step, which may evict the prompt."""
        assert self._transfer
        finish = self._transfer.pack(order.request, order.wanted)
        self._sending[last.request_id] = self._carriers.submit(
            lambda: Prefilled(last.request_id, ray.put(finish()), last.usage)
        )

    def _release_pages(self, request_id: str) -> None:
        if self._transfer:
            self._transfer.inbox.release(request_id)

    def _report(self) -> Report:
        self._collect_background()
        answers, self._answers = self._answers, []
        events = self._engine.cache_events(self._cursor)
        self._cursor = events["cursor"]
        stats = self._engine.stats()
        if self._transfer:
            stats["transfers"] = self._transfer.inbox.stats()
        return Report(answers, self._engine.has_work or bool(self._in_background()), stats, events)
