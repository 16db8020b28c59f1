"""Prefixes that are kept for a time, within a quota."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from radixserve.engine.cache.block_table import DROPPED, CacheEntry
from radixserve.engine.cache.blocks import hash_blocks
from radixserve.engine.cache.kv_cache import KVCache


class _Pin(NamedTuple):
    entry: CacheEntry
    expiry: float


class Pins:
    """A pinned prefix is evicted only when running sequences need its pages and all else is gone."""

    def __init__(self, cache: KVCache, share: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.quota_pages = int(share * cache.pools[0].num_pages)
        self._cache = cache
        self._clock = clock
        self._pins: dict[bytes, _Pin] = {}
        self._next_expiry = float("inf")

    @property
    def num_pages(self) -> int:
        return self._count_pages(list(self._cache.pinned))

    def pin(self, salt: int, keys: Sequence[int], seconds: float) -> int:
        """Keep as much of a prefix as is cached, and return its length, or 0 if it exceeds the quota."""
        self.expire()
        (name,) = hash_blocks(salt, keys, len(keys))
        previous = self._pins.get(name)
        entry = self._cache.open(salt, keys)
        others = [other for other in self._cache.pinned if not previous or other is not previous.entry]
        if not entry.length or self._count_pages([entry, *others]) > self.quota_pages:
            self._cache.discard(entry)
            return 0
        expiry = self._clock() + seconds
        if previous and previous.entry in self._cache.pinned:
            self._cache.discard(previous.entry)
            expiry = max(expiry, previous.expiry)
        self._cache.retire(entry, pin=True)
        self._pins = {key: pin for key, pin in self._pins.items() if pin.entry in self._cache.pinned}
        self._pins[name] = _Pin(entry, expiry)
        self._next_expiry = min(self._next_expiry, expiry)
        return entry.length

    def expire(self) -> None:
        """Turn the pins whose time is up into ordinary cached sequences."""
        if (now := self._clock()) < self._next_expiry:
            return
        for name in [name for name, pin in self._pins.items() if pin.expiry <= now]:
            self._cache.unpin(self._pins.pop(name).entry)
        self._next_expiry = min((pin.expiry for pin in self._pins.values()), default=float("inf"))

    @staticmethod
    def _count_pages(entries: Sequence[CacheEntry]) -> int:
        return len({page for entry in entries for page in entry.tables[0].pages} - {DROPPED})
