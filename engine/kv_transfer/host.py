"""Evicted pages in host memory."""

from collections import OrderedDict

from radixserve.engine.cache.events import KVEventLog
from radixserve.engine.kv_transfer.tier import BaseTier, BlockKey
from radixserve.engine.runner.page_mover import Page


class HostTier(BaseTier):
    """Pages arrive tail first, so dropping the oldest keeps every prefix whole for as long as possible."""

    name = "host"

    def __init__(self, capacity_bytes: int, events: KVEventLog) -> None:
        super().__init__(capacity_bytes, events)
        self._pages: OrderedDict[BlockKey, Page] = OrderedDict()

    def refresh(self, key: BlockKey) -> None:
        """The page has been evicted from the device once more."""
        with self._lock:
            if key in self._pages:
                self._pages.move_to_end(key)

    def _has(self, key: BlockKey) -> bool:
        return key in self._pages

    def _store(self, key: BlockKey, page: Page) -> None:
        own = page.copy()  # a view would keep its whole batch alive
        with self._lock:
            if key not in self._pages:
                self._pages[key] = own
                self.num_bytes += own.nbytes
                self._announce("stored", [key])
            while self.num_bytes > self.capacity_bytes:
                oldest, dropped = self._pages.popitem(last=False)
                self.num_bytes -= dropped.nbytes
                self.counts["evictions"] += 1
                self._announce("removed", [oldest])

    def _load(self, key: BlockKey) -> Page | None:
        return self._pages.get(key)
