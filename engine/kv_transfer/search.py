"""How far the tiers can take a sequence: to the last of a run of blocks, or to a checkpoint."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.cache.blocks import hash_blocks, hash_partial_block
from radixserve.engine.scheduler.sequence import Sequence

_MAX_PROBES_IN_A_STEP = 128


class IsStored(Protocol):
    def __call__(self, block: bytes, is_state: bool = False) -> bool: ...


class Prefix(NamedTuple):
    """What a sequence could use."""

    name: bytes  # sequences that come up with the same one wait for the same read
    salt: int
    keys: list[int]
    hashes: list[bytes]  # of the full blocks
    num_cached: int
    start: int  # the first block whose KV the pools lack


class End(NamedTuple):
    """Where a read ends."""

    length: int
    hashes: list[bytes]  # of every block up to there, full or not
    has_state: bool = False


class BlockSearch:
    """Without recurrent layers, a sequence can go on from any full block."""

    def __init__(self, page_size: int, lookback: int = 0) -> None:
        self.page_size = page_size
        self._lookback = lookback

    def describe(self, sequence: Sequence, entry: CacheEntry, max_blocks: int) -> Prefix | None:
        """None if the sequence could use no more than its entry has."""
        useful = (entry.length + self._lookback) // self.page_size
        stop = min((sequence.num_reusable_tokens + 1) // self.page_size, useful + max_blocks)
        if entry.length >= sequence.num_reusable_tokens or stop <= useful:
            return None
        keys = sequence.cache_keys(0, stop * self.page_size)
        hashes = hash_blocks(sequence.salt, keys, self.page_size)
        start = entry.length // self.page_size
        return Prefix(hashes[useful], sequence.salt, keys, hashes, entry.length, start)

    def may_find(self, prefix: Prefix, is_stored: IsStored) -> bool:
        """A quick look, which spares most sequences the wait for `find_end`."""
        return is_stored(prefix.name)

    def find_end(self, prefix: Prefix, limit: int, max_blocks: int, is_stored: IsStored) -> End | None:
        """The furthest place to read to, given that the tiers have KV for at most `limit` tokens."""
        stop = limit // self.page_size
        return End(stop * self.page_size, prefix.hashes[:stop]) if stop > prefix.start else None


class CheckpointSearch(BlockSearch):
    """A checkpoint may be at any token, and only its hash tells, so each length is tried in turn."""

    def describe(self, sequence: Sequence, entry: CacheEntry, max_blocks: int) -> Prefix | None:
        if entry.length >= sequence.num_reusable_tokens:
            return None
        keys = sequence.cache_keys(0, sequence.num_reusable_tokens)
        hashes = hash_blocks(sequence.salt, keys, self.page_size)
        prefix = Prefix(b"", sequence.salt, keys, hashes, entry.length, entry.num_matched // self.page_size)
        return prefix._replace(name=self._hash_at(prefix, len(keys)))

    def may_find(self, prefix: Prefix, is_stored: IsStored) -> bool:
        limit = min(len(prefix.keys), (prefix.start + 1) * self.page_size - 1)
        return (
            limit - prefix.num_cached > max(_MAX_PROBES_IN_A_STEP, 2 * self.page_size)
            or any(map(is_stored, prefix.hashes[prefix.start : prefix.start + 1]))
            or any(self._find_checkpoints(prefix, limit, is_stored))
        )

    def find_end(self, prefix: Prefix, limit: int, max_blocks: int, is_stored: IsStored) -> End | None:
        """On the way to a distant checkpoint, a read brings only KV."""
        if not (length := next(self._find_checkpoints(prefix, limit, is_stored), 0)):
            return None
        if length > (stop := prefix.start + max_blocks) * self.page_size:
            return End(stop * self.page_size, prefix.hashes[:stop])
        earlier = prefix.hashes[: (length - 1) // self.page_size]
        return End(length, [*earlier, self._hash_at(prefix, length)], has_state=True)

    def _find_checkpoints(self, prefix: Prefix, limit: int, is_stored: IsStored) -> Iterator[int]:
        lengths = range(limit, prefix.num_cached, -1)
        return (length for length in lengths if is_stored(self._hash_at(prefix, length), is_state=True))

    def _hash_at(self, prefix: Prefix, length: int) -> bytes:
        """Of the block that ends there."""
        index = (length - 1) // self.page_size
        parents, keys = prefix.hashes[max(0, index - 1) : index], prefix.keys[index * self.page_size : length]
        return hash_partial_block(prefix.salt, parents, keys)[0]
