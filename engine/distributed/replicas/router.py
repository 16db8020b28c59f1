"""Chooses a replica for each request, by the longest cached prefix weighed against load."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from radixserve.engine.cache.events import Change, KVEventLog, Tier

# Costs are in prompt tokens to compute. A reply in progress slows a newcomer about as much as this many.
_CHOICE_COST = 64
# A miss is extra work for the whole cluster, while a prompt ahead in the queue only delays this request.
_BACKLOG_WEIGHT = 0.25
# A smaller match is a chat template's opening, and would draw every new prefix to the first replica.
_MIN_MATCHED_SHARE = 1 / 8


class Demand(NamedTuple):
    """What the router needs to know about a request."""

    hashes: Sequence[bytes]  # of its prompt's full blocks
    num_choices: int


@dataclass
class _Claim:
    demand: Demand
    num_unread_tokens: int


@dataclass
class _Known:
    """A replica as the router sees it."""

    blocks: defaultdict[Tier, set[bytes]] = field(default_factory=lambda: defaultdict(set))
    coming: Counter[bytes] = field(default_factory=Counter)  # the blocks of its open requests
    claims: dict[str, _Claim] = field(default_factory=dict)
    load: float = 0
    num_missed_tokens: int = 0


class Router:
    """Replicas are known by name. `events` tells of blocks that any of them holds."""

    def __init__(self, page_size: int) -> None:
        self.events = KVEventLog()
        self._page_size = page_size
        self._replicas: defaultdict[str, _Known] = defaultdict(_Known)

    def choose(self, demand: Demand, names: Sequence[str]) -> str:
        """Of equals, the one that has had to cache the least, so that new prefixes spread."""
        num_tokens = len(demand.hashes) * self._page_size

        def cost(name: str) -> tuple[float, int]:
            matched = num_tokens - self.count_missing(demand, name)
            saved = matched if matched >= _MIN_MATCHED_SHARE * num_tokens else 0
            return self._replicas[name].load - saved, self._replicas[name].num_missed_tokens

        return min(names, key=cost)

    def count_missing(self, demand: Demand, name: str) -> int:
        """The tokens past the longest prefix that the replica has, or will have by the request's turn."""
        replica = self._replicas[name]
        for index, block in enumerate(demand.hashes):
            if block not in replica.coming and not any(block in held for held in replica.blocks.values()):
                return (len(demand.hashes) - index) * self._page_size
        return 0

    def claim(self, request_id: str, demand: Demand, name: str) -> None:
        replica, num_missing = self._replicas[name], self.count_missing(demand, name)
        replica.claims[request_id] = _Claim(demand, num_missing)
        replica.coming.update(demand.hashes)
        replica.load += _CHOICE_COST * demand.num_choices + _BACKLOG_WEIGHT * num_missing
        replica.num_missed_tokens += num_missing or 1

    def mark_read(self, request_id: str, name: str) -> None:
        """The request's prompt has been computed."""
        replica = self._replicas[name]
        claim = replica.claims[request_id]
        replica.load -= _BACKLOG_WEIGHT * claim.num_unread_tokens
        claim.num_unread_tokens = 0

    def release(self, request_id: str, name: str) -> None:
        self.mark_read(request_id, name)
        replica = self._replicas[name]
        demand = replica.claims.pop(request_id).demand
        replica.load -= _CHOICE_COST * demand.num_choices
        for block in demand.hashes:
            replica.coming[block] -= 1
            if not replica.coming[block]:
                del replica.coming[block]

    def learn(self, name: str, cache_events: dict[str, Any]) -> None:
        """Follow a replica's event log."""
        if cache_events["reset"]:
            self.forget(name)
        for event in cache_events["events"]:
            self._record(name, event["tier"], event["change"], bytes.fromhex(event["hash"]))

    def forget(self, name: str) -> None:
        for tier, blocks in list(self._replicas[name].blocks.items()):
            for block in list(blocks):
                self._record(name, tier, "removed", block)

    def _record(self, name: str, tier: Tier, change: Change, block: bytes) -> None:
        held = self._replicas[name].blocks[tier]
        (held.add if change == "stored" else held.discard)(block)
        is_anywhere = any(block in replica.blocks[tier] for replica in self._replicas.values())
        self.events.record(tier, "stored" if is_anywhere else "removed", [block])
