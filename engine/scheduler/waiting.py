"""The sequences that wait for a slot."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Generic

from radixserve.engine.scheduler.sequence import S, Sequence


class _Line(Generic[S]):
    """One tenant's sequences, by priority and then in order of arrival."""

    def __init__(self) -> None:
        self.priorities: list[int] = []  # ascending
        self.lanes: dict[int, OrderedDict[S, None]] = {}

    def __iter__(self) -> Iterator[S]:
        return chain.from_iterable(map(self.lanes.__getitem__, self.priorities))


class WaitingQueue(Generic[S]):
    """A line for each tenant. No operation's cost follows the length of a line."""

    def __init__(self) -> None:
        self.lines: OrderedDict[str, _Line[S]] = OrderedDict()  # the tenant served longest ago is first
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[S]:
        return chain.from_iterable(self.lines.values())

    def __contains__(self, sequence: object) -> bool:
        if not isinstance(sequence, Sequence) or sequence.tenant not in self.lines:
            return False
        return sequence in self.lines[sequence.tenant].lanes.get(sequence.priority, ())

    def add(self, sequence: S, first: bool = False) -> None:
        """With `first`, it goes ahead of the others of its tenant and priority."""
        if (line := self.lines.get(sequence.tenant)) is None:
            line = self.lines[sequence.tenant] = _Line()
        if (lane := line.lanes.get(sequence.priority)) is None:
            lane = line.lanes[sequence.priority] = OrderedDict()
            insort(line.priorities, sequence.priority)
        self._length += sequence not in lane
        lane[sequence] = None
        if first:
            lane.move_to_end(sequence, last=False)

    def discard(self, sequence: S, was_served: bool = False) -> None:
        if sequence not in self:
            return
        line = self.lines[sequence.tenant]
        del line.lanes[sequence.priority][sequence]
        self._length -= 1
        if not line.lanes[sequence.priority]:
            del line.lanes[sequence.priority]
            del line.priorities[bisect_left(line.priorities, sequence.priority)]
        if not line.lanes:
            del self.lines[sequence.tenant]
        elif was_served:
            self.lines.move_to_end(sequence.tenant)

    def in_turn(self, share_of: Callable[[str], float], closed: set[str]) -> Iterator[S]:
        """Each time, the next sequence of the tenant with the least share, leaving out those in `closed`.

        Shares and `closed` may change on the way, but the queue may not.
        """
        remaining: dict[str, Iterator[S]] = {}
        while (tenant := self._neediest(share_of, closed)) is not None:
            if tenant not in remaining:
                remaining[tenant] = iter(self.lines[tenant])
            if (sequence := next(remaining[tenant], None)) is None:
                closed.add(tenant)
            else:
                yield sequence

    def _neediest(self, share_of: Callable[[str], float], closed: set[str]) -> str | None:
        neediest, least = None, float("inf")
        for tenant in self.lines:
            if tenant not in closed:
                if len(self.lines) == 1 or not (share := share_of(tenant)):
                    return tenant
                if share < least:
                    neediest, least = tenant, share
        return neediest
