"""Sends each request to a replica, by way of a prefilling one if that pays, and again if a replica dies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from radixserve.engine.core.request import Request, RequestBuilder
from radixserve.engine.distributed.replicas.link import Link
from radixserve.engine.distributed.replicas.messages import (
    Answer,
    Cancel,
    Generate,
    Lacking,
    NameLacking,
    Prefill,
    Prefilled,
)
from radixserve.engine.distributed.replicas.router import Router
from radixserve.engine.distributed.replicas.ticket import Ticket
from radixserve.engine.types.outputs import RequestStreamOutput

# A decoding replica computes fewer tokens than this sooner than it could be sent them.
_MIN_HANDOVER_TOKENS = 64
# KV on its way to one replica waits in host memory. Past this, the replica reads prompts itself.
_MAX_SHIPPED_BYTES = 4 * 2**30
# A request that is on every replica that dies may be what kills them.
_MAX_LOSSES = 3


class Dispatcher:
    def __init__(
        self, links: Sequence[Link], router: Router, builder: RequestBuilder, kv_stats: dict[str, Any]
    ) -> None:
        self.tickets: dict[str, Ticket] = {}
        self._links = links
        self._router = router
        self._builder = builder
        self._page_size: int = kv_stats["page_size"]
        self._max_shipped_blocks = _MAX_SHIPPED_BYTES // sum(pool["page_bytes"] for pool in kv_stats["pools"])
        # For each decoder: the requests whose KV is on its way, and those that wait for the same blocks.
        self._shipping: dict[Link, dict[Ticket, list[Ticket]]] = {link: {} for link in links}
        self._unplaced: dict[str, Ticket] = {}

    def open(self, request: Request) -> None:
        if request.request_id in self.tickets:
            raise ValueError(f"request {request.request_id!r} is already running")
        self.tickets[request.request_id] = self._unplaced[request.request_id] = Ticket(
            request, self._page_size
        )

    def cancel(self, request_id: str) -> None:
        if ticket := self.tickets.pop(request_id, None):
            self._withdraw(ticket)

    def place_waiting(self) -> None:
        for ticket in list(self._unplaced.values()):
            ticket.decoder = decoder = self._assign(ticket, prefills=False)
            if decoder is None:
                return
            del self._unplaced[ticket.request_id]
            is_long = len(ticket.request.prompt_ids) > _MIN_HANDOVER_TOKENS
            if is_long and self._ready(prefills=True) and not ticket.transcript.has_output:
                ticket.head = ticket.cut_head(self._builder)
            decoder.order(
                NameLacking(ticket.head) if ticket.head else Generate(ticket.transcript.remainder())
            )

    def take(self, link: Link, answer: Answer) -> RequestStreamOutput | None:
        """Act on a replica's answer. Returns what it gives the client, if anything."""
        ticket = self.tickets.get(answer.request_id)
        if ticket is None or link not in (ticket.decoder, ticket.prefiller):
            return None
        match answer:
            case Lacking(_, hashes):
                self._prefill(ticket, link, hashes)
            case Prefilled(_, shipment, usage):
                ticket.prefill_usage = usage
                self._decode(ticket, shipment)
            case RequestStreamOutput():
                return self._pass_on(ticket, link, answer)
        return None

    def recover_from(self, lost: Link) -> list[RequestStreamOutput]:
        """Move the requests of a replica that has died. Returns the errors of those that are given up."""
        errors = []
        for ticket in list(self.tickets.values()):
            if ticket.prefiller is lost:
                self._decode(ticket, shipment=None)
            elif ticket.decoder is lost:
                self._withdraw(ticket)
                ticket.num_losses += 1
                if ticket.num_losses < _MAX_LOSSES:
                    self._unplaced[ticket.request_id] = ticket
                else:
                    del self.tickets[ticket.request_id]
                    reason = f"{_MAX_LOSSES} replicas in a row died while working on this request"
                    errors.append(RequestStreamOutput(ticket.request_id, error=reason))
        return errors

    def _ready(self, prefills: bool) -> dict[str, Link]:
        return {link.name: link for link in self._links if link.greeting and link.prefills == prefills}

    def _assign(self, ticket: Ticket, prefills: bool) -> Link | None:
        if not (ready := self._ready(prefills)):
            return None
        name = self._router.choose(ticket.demand, list(ready))
        self._router.claim(ticket.request_id, ticket.demand, name)
        return ready[name]

    def _prefill(self, ticket: Ticket, decoder: Link, lacking: list[bytes]) -> None:
        shipping = self._shipping[decoder]
        min_blocks = _MIN_HANDOVER_TOKENS / self._page_size
        if len(lacking) >= min_blocks:
            # It waits only once, or the blocks that a window drops would put a burst in single file.
            for other in () if ticket.has_waited else shipping:
                if len(other.shipped.intersection(lacking)) >= max(min_blocks, len(other.shipped) / 2):
                    ticket.awaited, ticket.has_waited = other, True
                    shipping[other].append(ticket)
                    return
            if len(lacking) + sum(len(other.shipped) for other in shipping) <= self._max_shipped_blocks:
                ticket.prefiller = self._assign(ticket, prefills=True)
        if ticket.prefiller and ticket.head:
            ticket.shipped, shipping[ticket] = set(lacking), []
            ticket.prefiller.order(Prefill(ticket.head, lacking))
        else:
            self._decode(ticket, shipment=None)

    def _decode(self, ticket: Ticket, shipment: Any) -> None:
        """Without a shipment, the decoding replica computes the prompt itself."""
        assert ticket.decoder
        if ticket.prefiller:
            self._router.release(ticket.request_id, ticket.prefiller.name)
        ticket.prefiller = ticket.head = None
        ticket.decoder.order(Generate(ticket.request, shipment))

    def _pass_on(self, ticket: Ticket, decoder: Link, output: RequestStreamOutput) -> RequestStreamOutput:
        if output.choices:
            ticket.transcript.record(output)
            ticket.num_losses = 0
            self._router.mark_read(ticket.request_id, decoder.name)
            self._end_shipment(ticket, decoder)
            return output
        usage = output.usage and ticket.transcript.whole_usage(output.usage, ticket.prefill_usage)
        del self.tickets[ticket.request_id]
        self._withdraw(ticket, cancels=False)
        return replace(output, usage=usage)

    def _withdraw(self, ticket: Ticket, cancels: bool = True) -> None:
        self._unplaced.pop(ticket.request_id, None)
        if ticket.decoder:
            self._end_shipment(ticket, ticket.decoder)
        for link in filter(None, (ticket.decoder, ticket.prefiller)):
            self._router.release(ticket.request_id, link.name)
            if cancels and link.greeting:
                link.order(Cancel(ticket.request_id))
        ticket.decoder = ticket.prefiller = ticket.head = ticket.awaited = None

    def _end_shipment(self, ticket: Ticket, decoder: Link) -> None:
        """Those that waited for it may now lack less."""
        ticket.shipped = set()
        for waiter in self._shipping[decoder].pop(ticket, ()):
            if waiter.awaited is ticket and waiter.head and decoder.greeting:
                waiter.awaited = None
                decoder.order(NameLacking(waiter.head))
