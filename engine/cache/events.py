"""A bounded log of stored and removed blocks, for a router to follow."""

import secrets
import threading
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import Any, Literal

Tier = Literal["device", "host", "disk"]
Change = Literal["stored", "removed"]

_CAPACITY = 65_536


class KVEventLog:
    """Safe to use from several threads."""

    def __init__(self, capacity: int = _CAPACITY) -> None:
        self._events: deque[tuple[Tier, Change, bytes]] = deque(maxlen=capacity)
        self._held: dict[Tier, set[bytes]] = {"device": set(), "host": set(), "disk": set()}
        self._count = 0
        self._run = secrets.token_hex(4)  # a cursor from before a restart must not look current
        self._lock = threading.Lock()

    def record(self, tier: Tier, change: Change, blocks: Iterable[bytes]) -> None:
        held = self._held[tier]
        with self._lock:
            for block in blocks:
                if (block in held) != (change == "stored"):
                    (held.add if change == "stored" else held.remove)(block)
                    self._events.append((tier, change, block))
                    self._count += 1

    def read(self, cursor: str | None = None) -> dict[str, Any]:
        """The events since `cursor`. A reader that is new or too far behind is told to start afresh."""
        run, _, position = (cursor or "").partition("-")
        events: list[tuple[Tier, Change, bytes]]
        with self._lock:
            is_ours = run == self._run and position.isdecimal() and len(position) < 20
            missed = self._count - int(position) if is_ours else -1
            reset = not 0 <= missed <= len(self._events)
            if reset:
                events = [(tier, "stored", block) for tier, blocks in self._held.items() for block in blocks]
            else:
                events = [*islice(reversed(self._events), missed)][::-1]
            cursor = f"{self._run}-{self._count}"
        listed = [{"tier": tier, "change": change, "hash": block.hex()} for tier, change, block in events]
        return {"cursor": cursor, "reset": reset, "events": listed}
