"""Prefixes that are kept for a time, within a quota."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.cache.blocks import hash_blocks
from radixserve.engine.cache.kv_cache import KVCache


class _PageCount:
    """How many different pages some pins hold. Adding or removing one costs only its own length."""

    def __init__(self, pool_size: int) -> None:
        self.num_pages = self.num_pins = 0
        self._holders = np.zeros(pool_size, np.int32)

    def add(self, pages: NDArray[np.int32], sign: int) -> None:
        before = self._holders[pages]
        self._holders[pages] = before + sign
        self.num_pages += int(np.count_nonzero(before + sign) - np.count_nonzero(before))
        self.num_pins += sign


@dataclass(eq=False)
class _Pin:
    name: bytes
    entry: CacheEntry
    expiry: float
    tenant: str
    pages: NDArray[np.int32]  # as they are counted


class Pins:
    """A pinned prefix is evicted only when running sequences need its pages and all else is gone.

    A tenant may use all of the quota, until another one wants its equal part of it.
    """

    def __init__(self, cache: KVCache, share: float, clock: Callable[[], float] = time.monotonic) -> None:
        pool_size = cache.pools[0].num_pages
        self.quota_pages = int(share * pool_size)
        self._cache = cache
        self._clock = clock
        self._by_name: dict[bytes, _Pin] = {}
        self._by_entry: dict[CacheEntry, _Pin] = {}  # oldest first
        self._total = _PageCount(pool_size)
        self._by_tenant: dict[str, _PageCount] = defaultdict(lambda: _PageCount(pool_size))
        self._next_expiry = math.inf

    @property
    def num_pages(self) -> int:
        self.expire()
        return self._total.num_pages

    def pin(
        self, salt: int, keys: Sequence[int], seconds: float, tenant: str = "", boundaries: Sequence[int] = ()
    ) -> int:
        """Keep as much of a prefix as is cached, and return its length, or 0 if it exceeds the quota.

        A recurrent state serves only its own length, so the checkpoints at `boundaries` are kept too.
        """
        return max(self._pin(salt, keys[:length], seconds, tenant) for length in (*boundaries, len(keys)))

    def expire(self) -> None:
        """Turn the pins whose time is up into ordinary cached sequences, and recount those that shrank."""
        while self._cache.shrunk_pins:
            if pin := self._by_entry.get(self._cache.shrunk_pins.pop()):
                self._count(pin, -1)
                pin.pages = self._pages_of(pin.entry)
                self._count(pin, +1)
                if pin.entry not in self._cache.pinned:
                    self._forget(pin)
        if (now := self._clock()) >= self._next_expiry:
            self._unpin([pin for pin in self._by_entry.values() if pin.expiry <= now])
            self._next_expiry = min((pin.expiry for pin in self._by_entry.values()), default=math.inf)

    def _pin(self, salt: int, keys: Sequence[int], seconds: float, tenant: str) -> int:
        self.expire()
        (name,) = hash_blocks(salt, keys, len(keys))
        entry, previous = self._cache.match_prefix(salt, keys), self._by_name.get(name)
        expiry = max(self._clock() + seconds, previous.expiry if previous else 0)
        pin = _Pin(name, entry, expiry, tenant, self._pages_of(entry))
        if not entry.length or not self._make_room(pin, previous):
            self._cache.discard(entry)
            return 0
        if previous:
            self._forget(previous)
            self._cache.discard(previous.entry)
        self._cache.free(entry, pin=True)
        self._by_name[name] = self._by_entry[entry] = pin
        self._count(pin, +1)
        self._next_expiry = min(self._next_expiry, expiry)
        return entry.length

    def _make_room(self, new: _Pin, previous: _Pin | None) -> bool:
        """End the newest pins of tenants over an equal part, if that is enough. An operator's never end."""
        trial = [(new, +1), *([(previous, -1)] if previous else [])]
        for pin, sign in trial:
            self._count(pin, sign)
        counts = {tenant: count for tenant, count in self._by_tenant.items() if count.num_pins}
        equal_part, ended = self.quota_pages / len(counts), []

        def fits() -> bool:
            return sum(count.num_pages for count in counts.values()) <= self.quota_pages

        for pin in reversed(self._by_entry.values()) if counts[new.tenant].num_pages <= equal_part else ():
            if fits():
                break
            if pin.expiry < math.inf and self._by_tenant[pin.tenant].num_pages > equal_part:
                self._count(pin, -1)
                ended.append(pin)
        has_room = fits()
        for pin, sign in [*trial, *((each, -1) for each in ended)]:
            self._count(pin, -sign)
        self._unpin(ended if has_room else [])
        return has_room

    def _unpin(self, pins: list[_Pin]) -> None:
        for pin in pins:
            self._forget(pin)
            self._cache.unpin(pin.entry)

    def _forget(self, pin: _Pin) -> None:
        self._count(pin, -1)
        del self._by_name[pin.name], self._by_entry[pin.entry]

    def _count(self, pin: _Pin, sign: int) -> None:
        self._total.add(pin.pages, sign)
        self._by_tenant[pin.tenant].add(pin.pages, sign)

    def _pages_of(self, entry: CacheEntry) -> NDArray[np.int32]:
        return np.array(self._cache.pages_of(entry), np.int32)
