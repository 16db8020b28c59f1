"""Several replicas, with the surface of one engine."""

import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray

from radixserve.engine.distributed.replicas.dispatcher import Dispatcher
from radixserve.engine.distributed.replicas.link import Link, ReplicaLost
from radixserve.engine.distributed.replicas.placement import Share
from radixserve.engine.distributed.replicas.router import Router
from radixserve.engine.distributed.replicas.stats import ClusterStats
from radixserve.engine.multimodal.source import ModelSource
from radixserve.engine.requests.builder import RequestBuilder
from radixserve.engine.requests.request import Request
from radixserve.engine.types.data import Prompt
from radixserve.engine.types.errors import EngineFailure
from radixserve.engine.types.faults import catch_fault
from radixserve.engine.types.outputs import RequestStreamOutput
from radixserve.engine.types.params import SamplingParams
from radixserve.engine.types.settings import Settings
from radixserve.engine.types.tasks import PoolingParams

_WAIT_SECONDS = 0.02
_MAX_FAILED_STARTS = 3


class Cluster:
    """An `AnyEngine` that loads no weights itself. Ray must be connected. `router` is for benchmarks."""

    def __init__(self, settings: Settings, router: Router | None = None) -> None:
        self.settings = settings
        share = Share.divide(settings)
        self._links = [
            Link(f"{role}-{index}", settings, share, prefills=role == "prefill")
            for role, count in (("decode", settings.replicas), ("prefill", settings.prefill_replicas))
            for index in range(count)
        ]
        self.close = weakref.finalize(self, _stop, self._links)
        try:
            source = ModelSource(settings)
            announcements = [link.wait_until_loaded() for link in self._links]
        except BaseException:
            self.close()
            raise
        self.tokenizer, self.abilities = source.tokenizer, source.abilities
        self.max_model_len = min(ready.max_model_len for ready in announcements)
        self._builder = RequestBuilder(source, self.max_model_len)
        self._router = router or Router(settings.page_size)
        self._dispatcher = Dispatcher(
            self._links, self._router, self._builder, announcements[0].report.stats["kv"]
        )
        self._stats = ClusterStats(self._links)
        self._outputs: list[RequestStreamOutput] = []
        self._exchange()

    @property
    def has_work(self) -> bool:
        return bool(self._dispatcher.requests or self._outputs) or any(link.has_work for link in self._links)

    def prepare(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | PoolingParams,
        cache_salt: str | None = None,
        tenant: str = "",
        sibling: Request | None = None,
    ) -> Request:
        request = self._builder.build(request_id, prompt, params, cache_salt, tenant, sibling)
        for image in request.images.values():
            image.tiles = None  # far larger than the file, from which the replica makes them again
        return replace(request, matcher=None)

    def add(self, request: Request) -> None:
        self._dispatcher.open(request)

    def cancel(self, request_id: str) -> None:
        self._dispatcher.cancel(request_id)
        self._outputs = [output for output in self._outputs if output.request_id != request_id]

    def step(self, seconds: float = 0.0) -> list[RequestStreamOutput]:
        """What the replicas have to say, waiting a moment if they have nothing."""
        self._exchange()
        if not self._outputs and self.has_work:
            if calls := [link.calls[0] for link in self._links if link.calls]:
                ray.wait(calls, timeout=_WAIT_SECONDS)
            else:
                time.sleep(_WAIT_SECONDS)
            self._exchange()
        if all(link.num_failed_starts >= _MAX_FAILED_STARTS for link in self._links if not link.prefills):
            raise EngineFailure("no replica can be restarted")
        outputs, self._outputs = self._outputs, []
        return outputs

    def stats(self) -> dict[str, Any]:
        """As of each replica's last report. Asking also finds a replica that has died while idle."""
        self._exchange()
        for link in self._links:
            link.ask_for_report()
            link.send()
        return self._stats.read(len(self._dispatcher.requests))

    def cache_events(self, cursor: str | None = None) -> dict[str, Any]:
        return self._router.events.read(cursor)

    def _exchange(self) -> None:
        if fault := catch_fault("Talking to the replicas", self._receive_and_send):
            raise EngineFailure(f"the cluster can't be reached ({fault.kind})")

    def _receive_and_send(self) -> None:
        for link in self._links:
            for output in self._receive(link):
                self._outputs.append(output)
                if output.usage:
                    self._stats.count(output.usage)
        self._dispatcher.place_waiting()
        for link in self._links:
            link.send()

    def _receive(self, link: Link) -> list[RequestStreamOutput]:
        outputs: list[RequestStreamOutput] = []
        try:
            while report := link.receive():
                self._stats.update(link, report.stats)
                self._router.learn(link.name, report.cache_events)
                outputs += filter(None, (self._dispatcher.take(link, answer) for answer in report.answers))
        except ReplicaLost:
            for other in self._links:  # they may have shared its node, and requests mustn't try each in turn
                other.ask_for_report()
            self._stats.retire(link)
            self._router.forget(link.name)
            outputs += self._dispatcher.recover_from(link)
        return outputs


def _stop(links: Sequence[Link]) -> None:
    for link in links:
        link.stop()
