"""Prefixes that are kept for a time, within a quota."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.cache.blocks import hash_blocks
from radixserve.engine.cache.kv_cache import KVCache


class _Pin(NamedTuple):
    entry: CacheEntry
    expiry: float
    tenant: str


class Pins:
    """A pinned prefix is evicted only when running sequences need its pages and all else is gone.

    A tenant may use all of the quota, until another one wants its equal part of it.
    """

    def __init__(self, cache: KVCache, share: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.quota_pages = int(share * cache.pools[0].num_pages)
        self._cache = cache
        self._clock = clock
        self._pins: dict[bytes, _Pin] = {}
        self._next_expiry = math.inf

    @property
    def num_pages(self) -> int:
        return self._count_pages(self._cache.pinned)

    def pin(self, salt: int, keys: Sequence[int], seconds: float, tenant: str = "") -> int:
        """Keep as much of a prefix as is cached, and return its length, or 0 if it exceeds the quota."""
        self.expire()
        (name,) = hash_blocks(salt, keys, len(keys))
        self._pins = {key: pin for key, pin in self._pins.items() if pin.entry in self._cache.pinned}
        previous = self._pins.get(name)
        entry = self._cache.match_prefix(salt, keys)
        if not entry.length or not self._make_room(name, entry, tenant):
            self._cache.discard(entry)
            return 0
        expiry = self._clock() + seconds
        if previous:
            self._cache.discard(previous.entry)
            expiry = max(expiry, previous.expiry)
        self._cache.free(entry, pin=True)
        self._pins[name] = _Pin(entry, expiry, tenant)
        self._next_expiry = min(self._next_expiry, expiry)
        return entry.length

    def expire(self) -> None:
        """Turn the pins whose time is up into ordinary cached sequences."""
        if (now := self._clock()) < self._next_expiry:
            return
        for name in [name for name, pin in self._pins.items() if pin.expiry <= now]:
            self._cache.unpin(self._pins.pop(name).entry)
        self._next_expiry = min((pin.expiry for pin in self._pins.values()), default=math.inf)

    def _make_room(self, name: bytes, entry: CacheEntry, tenant: str) -> bool:
        """End the newest pins of tenants over an equal part, if that is enough. An operator's never end."""
        held: dict[str, dict[bytes, CacheEntry]] = {tenant: {name: entry}}
        for key, pin in self._pins.items():
            held.setdefault(pin.tenant, {}).setdefault(key, pin.entry)
        pages = {each: self._count_pages(entries.values()) for each, entries in held.items()}
        equal_part, ended = self.quota_pages / len(held), []
        endable = [key for key, pin in self._pins.items() if pin.expiry < math.inf]
        while sum(pages.values()) > self.quota_pages:
            if not endable or pages[tenant] > equal_part:
                return False
            if pages[owner := self._pins[key := endable.pop()].tenant] > equal_part:
                del held[owner][key]
                pages[owner] = self._count_pages(held[owner].values())
                ended.append(key)
        for key in ended:
            self._cache.unpin(self._pins.pop(key).entry)
        return True

    @staticmethod
    def _count_pages(entries: Iterable[CacheEntry]) -> int:
        return len({page for entry in entries for page in entry.tables[0].pages} - {None})
