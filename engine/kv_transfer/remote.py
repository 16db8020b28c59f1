"""Disaggregated prefill: moves a prompt's KV from the engine that computed it to the one that will decode."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.cache.blocks import BlockRange, hash_blocks, hash_partial_block
from radixserve.engine.cache.kv_cache import KVCache
from radixserve.engine.kv_transfer import disk_format
from radixserve.engine.kv_transfer.connector import TieredConnector
from radixserve.engine.kv_transfer.tier import BlockKey
from radixserve.engine.requests.request import Request
from radixserve.engine.runner.page_mover import Page

# Pages travel as the disk cache stores them: each with its model, layout, hash and checksum.
KVPayload = dict[BlockKey, bytes]


class KVTransfer:
    """Either end of a transfer. Only `unpack`, and what `pack` returns, may run off the engine's thread."""

    def __init__(self, cache: KVCache, connector: TieredConnector) -> None:
        self.inbox = connector.inbox
        self._cache = cache
        self._mover = connector.mover
        self._round_blocks = connector.restorer.round_blocks
        self._own_tiers = connector.tiers
        self._layout = connector.fingerprint

    def find_missing(self, request: Request) -> list[bytes]:
        """The hashes of the prompt's blocks that this engine has nowhere. A state goes with the last."""
        hashes = self._hashes(request)
        with self._cached_prefix(request) as entry:
            uncached = hashes[max(entry.length, entry.num_matched) // self._cache.page_size :]
        missing = [each for each in uncached if not any(BlockKey(each, 0) in t for t in self._own_tiers)]
        if self._cache.keeps_states and missing and missing[-1] != hashes[-1]:
            missing.append(hashes[-1])
        return missing

    def pack(self, request: Request, wanted: Sequence[bytes]) -> Callable[[], KVPayload]:
        """Copy out the wanted blocks of a prompt that has just been computed. The result finishes the job."""
        with self._cached_prefix(request) as entry:
            is_whole = entry.length == len(request.prompt_ids)
            blocks = BlockRange.of(entry, self._mover.pools, 0, self._hashes(request) if is_whole else None)
            copies: list[tuple[BlockRange, Callable[[], Page]]] = []
            for start in range(0, len(wanted), self._round_blocks):
                for _, read in copies[-len(self._mover.pools) :]:
                    read()  # until it is on the host, a round takes room on the device
                selected = blocks.select(set(wanted[start : start + self._round_blocks]))
                ranges = [selected.in_pool(pool) for pool in range(len(self._mover.pools))]
                copies += [(each, self._mover.gather([each])) for each in ranges if len(each)]

        def finish() -> KVPayload:
            payload = {}
            for each, read in copies:
                for block, page in zip(each.hashes, read(), strict=True):
                    key = BlockKey(block, each.pool)
                    payload[key] = disk_format.header(self._layout, key, page) + page.data
            return payload

        return finish

    def unpack(self, request: Request, payload: KVPayload) -> dict[BlockKey, Page]:
        """Raises a ValueError unless every page is intact, of this prompt, and laid out as ours are."""
        own = {
            BlockKey(each, pool) for each in self._hashes(request) for pool in range(len(self._mover.pools))
        }
        if not payload.keys() <= own:
            raise ValueError("it holds a block that is no part of the prompt")
        return {
            key: disk_format.decode(content, self._layout, key, self._mover.pools[key.pool].shape[1])
            for key, content in payload.items()
        }

    def _hashes(self, request: Request) -> list[bytes]:
        keys, page_size = request.cache_keys(), self._cache.page_size
        hashes = hash_blocks(request.salt, keys, page_size)
        tail = keys[len(hashes) * page_size :] if self._cache.keeps_states else []
        return hashes + hash_partial_block(request.salt, hashes, tail)

    @contextmanager
    def _cached_prefix(self, request: Request) -> Iterator[CacheEntry]:
        entry = self._cache.match_prefix(request.salt, request.cache_keys())
        try:
            yield entry
        finally:
            self._cache.discard(entry)
