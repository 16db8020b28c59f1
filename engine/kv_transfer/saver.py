"""Sends blocks down: evicted ones to the host, and every completed one to disk."""

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.cache.blocks import BlockRange
from radixserve.engine.kv_transfer.disk import DiskTier
from radixserve.engine.kv_transfer.host import HostTier
from radixserve.engine.kv_transfer.tier import BaseTier, BlockKey
from radixserve.engine.runner.page_mover import PageMover
from radixserve.engine.types.faults import catch_fault


class Saver:
    def __init__(self, mover: PageMover, host: HostTier | None, disk: DiskTier | None) -> None:
        self._mover = mover
        self._host, self._disk = host, disk
        self._evicted: list[BlockRange] = []
        self._completed: list[BlockRange] = []
        self._used: list[list[BlockKey]] = []
        self._saves_completed = disk is not None

    def record_evicted(self, entry: CacheEntry, first: int) -> None:
        if self._host:
            self._evicted.append(BlockRange.of(entry, self._mover.pools, first))

    def record_completed(self, entry: CacheEntry, first: int) -> None:
        if self._saves_completed:
            self._completed.append(BlockRange.of(entry, self._mover.pools, first))

    def record_checkpoint(self, entry: CacheEntry) -> None:
        """Its state and its last block. The blocks before that went as they were completed."""
        if self._saves_completed and entry.checkpoint_hashes:
            *earlier, last = entry.checkpoint_hashes
            self.record_completed(entry, len(earlier))
            self._used.append([BlockKey(last, pool) for pool in range(len(self._mover.pools))])

    def save(self) -> None:
        if self._evicted or self._completed or self._used:
            catch_fault("Saving to a tier", self._save)  # a block that can't be saved is only a later miss

    def forget_completed(self) -> None:
        """A step has broken off, so the blocks that it completed may be half written."""
        self._completed.clear()

    def stop_saving_completed(self) -> None:
        self._saves_completed = False

    def mark_used(self, entry: CacheEntry) -> None:
        """A prefix that always hits on the device must not age out of the disk meanwhile."""
        if self._disk:
            pools = range(len(entry.tables))
            self._used.append([BlockKey(block, pool) for block in entry.hashes for pool in pools])

    def _save(self) -> None:
        evicted, completed, self._evicted, self._completed = self._evicted, self._completed, [], []
        for pool in range(len(self._mover.pools)):
            if self._host and evicted:
                self._send(self._host, [blocks.in_pool(pool) for blocks in evicted])
            if self._disk and completed:
                self._send(self._disk, [blocks.in_pool(pool) for blocks in completed])
        while self._disk and self._used:
            self._disk.refresh(self._used.pop(0))

    def _send(self, tier: BaseTier, ranges: list[BlockRange]) -> None:
        """The tier names the blocks that it lacks, and only those are copied."""
        pool = ranges[0].pool
        offered = [BlockKey(block, pool) for blocks in ranges for block in blocks.hashes]
        if isinstance(tier, HostTier):
            for key in offered:
                tier.refresh(key)
        missing = {key.hash for key in offered if key not in tier} if tier.enabled else set()
        for index, blocks in enumerate(ranges):  # checkpoints have blocks in common, which go once
            ranges[index] = blocks.select(missing)
            missing.difference_update(ranges[index].hashes)
        keys = [BlockKey(block, pool) for blocks in ranges for block in blocks.hashes]
        num_bytes = len(keys) * self._mover.pools[pool].shape[1]
        if keys and tier.has_room_for(len(keys), num_bytes):
            tier.put(keys, num_bytes, self._mover.gather(ranges))
