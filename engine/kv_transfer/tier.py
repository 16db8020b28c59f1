"""What the tiers have in common."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

from radixserve.engine.cache.events import Change, KVEventLog, Tier
from radixserve.engine.runner.page_mover import Page

# Past this, blocks are dropped: a tier that can't keep up must not slow the steps or fill the memory.
_MAX_BACKLOG_BYTES = 512 * 2**20


class BlockKey(NamedTuple):
    hash: bytes
    pool: int


class PageSource(Protocol):
    """What prefixes can be restored from."""

    counts: Counter[str]  # the restorer adds its "hits"

    def __contains__(self, key: BlockKey) -> bool: ...

    def get(self, key: BlockKey) -> Page | None: ...


class BaseTier(ABC):
    """Stores pages on a thread of its own. `get` may be called from any one other thread."""

    name: Tier

    def __init__(self, capacity_bytes: int, events: KVEventLog) -> None:
        self.capacity_bytes = capacity_bytes
        self.num_bytes = 0
        self.enabled = True
        self.counts: Counter[str] = Counter(hits=0, evictions=0, dropped=0)  # in pages
        self._events = events
        self._writer = ThreadPoolExecutor(1, f"radixserve-{self.name}")
        self._queued: dict[BlockKey, Future[None]] = {}
        self._backlog_bytes = 0
        self._lock = threading.Lock()

    def __contains__(self, key: BlockKey) -> bool:
        """Whether the page is here, or about to be."""
        return self.enabled and (key in self._queued or self._has(key))

    def has_room_for(self, num_pages: int, num_bytes: int) -> bool:
        """Whether to queue more pages. Those that are refused count as dropped."""
        is_behind = self._backlog_bytes > 0 and self._backlog_bytes + num_bytes > _MAX_BACKLOG_BYTES
        self.counts["dropped"] += num_pages * is_behind
        return not is_behind

    def put(self, keys: Sequence[BlockKey], num_bytes: int, read: Callable[[], Page]) -> None:
        """Queue pages for storing. `read` gives them, a row each, and may wait for the device."""

        def store() -> None:
            try:
                for key, page in zip(keys, read(), strict=True):
                    if self.enabled:
                        self._store(key, page)
            finally:
                with self._lock:
                    self._backlog_bytes -= num_bytes
                    for key in keys:
                        self._queued.pop(key, None)

        with self._lock:
            self._backlog_bytes += num_bytes
            self._queued.update(dict.fromkeys(keys, self._writer.submit(store)))

    def get(self, key: BlockKey) -> Page | None:
        if queued := self._queued.get(key):
            queued.result()
        return self._load(key) if self.enabled else None

    def flush(self) -> None:
        """Wait until all that is queued has been stored."""
        self._writer.submit(lambda: None).result()

    def stats(self) -> dict[str, int]:
        return {
            "enabled": self.enabled,
            "bytes": self.num_bytes,
            "capacity_bytes": self.capacity_bytes,
            **self.counts,
        }

    def _announce(self, change: Change, keys: Sequence[BlockKey]) -> None:
        self._events.record(self.name, change, [key.hash for key in keys if key.pool == 0])

    @abstractmethod
    def _has(self, key: BlockKey) -> bool: ...

    @abstractmethod
    def _store(self, key: BlockKey, page: Page) -> None: ...

    @abstractmethod
    def _load(self, key: BlockKey) -> Page | None: ...
