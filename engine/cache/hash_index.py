"""Which blocks the pools hold, by hash."""

from collections import Counter
from collections.abc import Sequence

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.cache.blocks import hash_blocks
from radixserve.engine.cache.events import KVEventLog


class BlockListener:
    """Hears of an entry's full blocks from index `first` on. As it stands it does nothing."""

    def __init__(self) -> None:
        self.events = KVEventLog()  # of the pools and of every tier

    def record_completed(self, entry: CacheEntry, first: int) -> None:
        """They have been filled, or will be by the step under way."""

    def record_evicted(self, entry: CacheEntry, first: int) -> None:
        """The pools are about to lose them. Their bytes last until KV is next written."""

    def record_checkpoint(self, entry: CacheEntry) -> None:
        """The entry is a checkpoint that has just been taken, or used."""


class BlockHashIndex:
    def __init__(self, page_size: int, listener: BlockListener) -> None:
        self.holders: Counter[bytes] = Counter()
        self.num_evictions = 0
        self.listener = listener
        self._page_size = page_size

    def inherit(self, entry: CacheEntry, parent: CacheEntry) -> None:
        entry.hashes = parent.hashes[: entry.length // self._page_size]
        self.holders.update(entry.hashes)

    def extend(self, entry: CacheEntry, keys: Sequence[int]) -> None:
        """Hash the blocks that `keys`, which follow the entry's last full block, complete."""
        first = len(entry.hashes)
        new = hash_blocks(entry.salt, keys, self._page_size, entry.hashes[-1] if first else None)
        self.listener.events.record("device", "stored", [block for block in new if block not in self.holders])
        self.holders.update(new)
        entry.hashes += new
        self.listener.record_completed(entry, first)

    def truncate(self, entry: CacheEntry, num_blocks: int) -> None:
        while len(entry.hashes) > num_blocks:
            block = entry.hashes.pop()
            self.holders[block] -= 1
            if not self.holders[block]:
                del self.holders[block]
                self.listener.events.record("device", "removed", [block])

    def record_eviction(self, entry: CacheEntry) -> None:
        """The entry is about to lose its last block, which matters only if nobody else has it."""
        if self.holders[entry.hashes[-1]] == 1:
            self.num_evictions += 1
            self.listener.record_evicted(entry, len(entry.hashes) - 1)
