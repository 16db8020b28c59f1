"""Sends each request to a replica, by way of a prefilling one if that pays, and again if a replica dies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from radixserve.engine.distributed.replicas.link import Link
from radixserve.engine.distributed.replicas.messages import (
    Answer,
    Cancel,
    Generate,
    MissingBlocks,
    Prefill,
    Prefilled,
    QueryMissingBlocks,
)
from radixserve.engine.distributed.replicas.routed_request import RoutedRequest
from radixserve.engine.distributed.replicas.router import Router
from radixserve.engine.requests.builder import RequestBuilder
from radixserve.engine.requests.request import Request
from radixserve.engine.types.outputs import RequestStreamOutput

# A decoding replica computes fewer tokens than this sooner than it could be sent them.
_MIN_TRANSFER_TOKENS = 64
# KV on its way to one replica waits in host memory. Past this, the replica reads prompts itself.
_MAX_TRANSIT_BYTES = 4 * 2**30
# A request that is on every replica that dies may be what kills them.
_MAX_LOSSES = 3


class Dispatcher:
    def __init__(
        self, links: Sequence[Link], router: Router, builder: RequestBuilder, kv_stats: dict[str, Any]
    ) -> None:
        self.requests: dict[str, RoutedRequest] = {}
        self._links = links
        self._router = router
        self._builder = builder
        self._page_size: int = kv_stats["page_size"]
        self._max_transit_blocks = _MAX_TRANSIT_BYTES // sum(pool["page_bytes"] for pool in kv_stats["pools"])
        # For each decoder: the requests whose KV is on its way, and those that wait for the same blocks.
        self._transfers: dict[Link, dict[RoutedRequest, list[RoutedRequest]]] = {link: {} for link in links}
        self._unplaced: dict[str, RoutedRequest] = {}

    def open(self, request: Request) -> None:
        if request.request_id in self.requests:
            raise ValueError(f"request {request.request_id!r} is already running")
        self.requests[request.request_id] = self._unplaced[request.request_id] = RoutedRequest(
            request, self._page_size
        )

    def cancel(self, request_id: str) -> None:
        if routed := self.requests.pop(request_id, None):
            self._withdraw(routed)

    def place_waiting(self) -> None:
        for routed in list(self._unplaced.values()):
            routed.decoder = decoder = self._assign(routed, prefills=False)
            if decoder is None:
                return
            del self._unplaced[routed.request_id]
            is_long = len(routed.request.prompt_ids) > _MIN_TRANSFER_TOKENS
            if is_long and self._ready(prefills=True) and not routed.transcript.has_output:
                routed.head = routed.cut_head(self._builder)
            decoder.order(
                QueryMissingBlocks(routed.head) if routed.head else Generate(routed.transcript.remainder())
            )

    def take(self, link: Link, answer: Answer) -> RequestStreamOutput | None:
        """Act on a replica's answer. Returns what it gives the client, if anything."""
        routed = self.requests.get(answer.request_id)
        if routed is None or link not in (routed.decoder, routed.prefiller):
            return None
        match answer:
            case MissingBlocks(_, hashes):
                self._prefill(routed, link, hashes)
            case Prefilled(_, payload, usage):
                routed.prefill_usage = usage
                self._decode(routed, payload)
            case RequestStreamOutput():
                return self._pass_on(routed, link, answer)
        return None

    def recover_from(self, lost: Link) -> list[RequestStreamOutput]:
        """Move the requests of a replica that has died. Returns the errors of those that are given up."""
        errors = []
        for routed in list(self.requests.values()):
            if routed.prefiller is lost:
                self._decode(routed, payload=None)
            elif routed.decoder is lost:
                self._withdraw(routed)
                routed.num_losses += 1
                if routed.num_losses < _MAX_LOSSES:
                    self._unplaced[routed.request_id] = routed
                else:
                    del self.requests[routed.request_id]
                    reason = f"{_MAX_LOSSES} replicas in a row died while working on this request"
                    errors.append(RequestStreamOutput(routed.request_id, error=reason))
        return errors

    def _ready(self, prefills: bool) -> dict[str, Link]:
        return {link.name: link for link in self._links if link.ready and link.prefills == prefills}

    def _assign(self, routed: RoutedRequest, prefills: bool) -> Link | None:
        if not (ready := self._ready(prefills)):
            return None
        name = self._router.choose(routed.demand, list(ready))
        self._router.claim(routed.request_id, routed.demand, name)
        return ready[name]

    def _prefill(self, routed: RoutedRequest, decoder: Link, missing: list[bytes]) -> None:
        transfers = self._transfers[decoder]
        min_blocks = _MIN_TRANSFER_TOKENS / self._page_size
        if len(missing) >= min_blocks:
            # It waits only once, or the blocks that a window drops would put a burst in single file.
            for other in () if routed.has_waited else transfers:
                if len(other.in_transit.intersection(missing)) >= max(min_blocks, len(other.in_transit) / 2):
                    routed.awaited, routed.has_waited = other, True
                    transfers[other].append(routed)
                    return
            if len(missing) + sum(len(other.in_transit) for other in transfers) <= self._max_transit_blocks:
                routed.prefiller = self._assign(routed, prefills=True)
        if routed.prefiller and routed.head:
            routed.in_transit, transfers[routed] = set(missing), []
            routed.prefiller.order(Prefill(routed.head, missing))
        else:
            self._decode(routed, payload=None)

    def _decode(self, routed: RoutedRequest, payload: Any) -> None:
        """Without a payload, the decoding replica computes the prompt itself."""
        assert routed.decoder
        if routed.prefiller:
            self._router.release(routed.request_id, routed.prefiller.name)
        routed.prefiller = routed.head = None
        routed.decoder.order(Generate(routed.request, payload))

    def _pass_on(
        self, routed: RoutedRequest, decoder: Link, output: RequestStreamOutput
    ) -> RequestStreamOutput:
        if output.choices:
            routed.transcript.record(output)
            routed.num_losses = 0
            self._router.mark_read(routed.request_id, decoder.name)
            self._end_transfer(routed, decoder)
            return output
        usage = output.usage and routed.transcript.whole_usage(output.usage, routed.prefill_usage)
        del self.requests[routed.request_id]
        self._withdraw(routed, cancels=False)
        return replace(output, usage=usage)

    def _withdraw(self, routed: RoutedRequest, cancels: bool = True) -> None:
        self._unplaced.pop(routed.request_id, None)
        if routed.decoder:
            self._end_transfer(routed, routed.decoder)
        for link in filter(None, (routed.decoder, routed.prefiller)):
            self._router.release(routed.request_id, link.name)
            if cancels and link.ready:
                link.order(Cancel(routed.request_id))
        routed.decoder = routed.prefiller = routed.head = routed.awaited = None

    def _end_transfer(self, routed: RoutedRequest, decoder: Link) -> None:
        """Those that waited for it may now lack less."""
        routed.in_transit = set()
        for waiter in self._transfers[decoder].pop(routed, ()):
            if waiter.awaited is routed and waiter.head and decoder.ready:
                waiter.awaited = None
                decoder.order(QueryMissingBlocks(waiter.head))
