"""Moves a prompt's KV from the engine that computed it to the one that will decode."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.cache.blocks import BlockRange, hash_blocks
from radixserve.engine.core.engine import Engine
from radixserve.engine.core.request import Request
from radixserve.engine.kv_transfer import disk_format
from radixserve.engine.kv_transfer.tier import BlockKey, Page

# Pages travel as the disk cache stores them: each with its model, layout, hash and checksum.
Shipment = dict[BlockKey, bytes]


class Inbox:
    """Received pages, until their requests have started. The engine restores from it as from a tier."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._shipments: dict[str, dict[BlockKey, Page]] = {}

    def __contains__(self, key: BlockKey) -> bool:
        return self.get(key) is not None

    def get(self, key: BlockKey) -> Page | None:
        return next((pages[key] for pages in self._shipments.values() if key in pages), None)

    def hold(self, request_id: str, pages: dict[BlockKey, Page]) -> None:
        self._shipments = {**self._shipments, request_id: pages}  # a copy, as the restorer's thread reads it
        self.counts.update(received=1, received_pages=len(pages))

    def release(self, request_id: str) -> None:
        if request_id in self._shipments:
            self._shipments = {key: pages for key, pages in self._shipments.items() if key != request_id}

    def stats(self) -> dict[str, int]:
        return {
            **{name: self.counts[name] for name in ("received", "failed", "received_pages")},
            "restored_pages": self.counts["hits"],
            "held_pages": sum(map(len, self._shipments.values())),
        }


class Handover:
    """Either end of a transfer. Only `unpack`, and what `pack` returns, may run off the engine's thread."""

    def __init__(self, engine: Engine) -> None:
        self._cache = engine.scheduler.cache
        self._mover = engine.offloader.mover
        self._round_blocks = engine.offloader.restorer.round_blocks
        self._own_tiers = engine.offloader.tiers
        self._layout = engine.offloader.fingerprint
        self.inbox = Inbox()
        engine.offloader.restore_from(self.inbox)

    def name_lacking(self, request: Request) -> list[bytes]:
        """The hashes of the prompt's full blocks that this engine has nowhere."""
        with self._cached_prefix(request) as entry:
            uncached = self._hashes(request)[entry.length // self._cache.page_size :]
        return [each for each in uncached if not any(BlockKey(each, 0) in tier for tier in self._own_tiers)]

    def pack(self, request: Request, wanted: Sequence[bytes]) -> Callable[[], Shipment]:
        """Copy out the wanted blocks of a prompt that has just been computed. The result finishes the job."""
        with self._cached_prefix(request) as entry:
            blocks = BlockRange.of(entry, self._mover.pools)
            copies: list[tuple[BlockRange, Callable[[], Page]]] = []
            for start in range(0, len(wanted), self._round_blocks):
                for _, read in copies[-len(self._mover.pools) :]:
                    read()  # until it is on the host, a round takes room on the device
                selected = blocks.select(set(wanted[start : start + self._round_blocks]))
                ranges = [selected.in_pool(pool) for pool in range(len(self._mover.pools))]
                copies += [(each, self._mover.gather([each])) for each in ranges if len(each)]

        def finish() -> Shipment:
            shipment = {}
            for each, read in copies:
                for block, page in zip(each.hashes, read(), strict=True):
                    key = BlockKey(block, each.pool)
                    shipment[key] = disk_format.header(self._layout, key, page) + page.data
            return shipment

        return finish

    def unpack(self, request: Request, shipment: Shipment) -> dict[BlockKey, Page]:
        """Raises a ValueError unless every page is intact, of this prompt, and laid out as ours are."""
        own = {
            BlockKey(each, pool) for each in self._hashes(request) for pool in range(len(self._mover.pools))
        }
        if not shipment.keys() <= own:
            raise ValueError("it holds a block that is no part of the prompt")
        return {
            key: disk_format.decode(content, self._layout, key, self._mover.pools[key.pool].shape[1])
            for key, content in shipment.items()
        }

    def _hashes(self, request: Request) -> list[bytes]:
        return hash_blocks(request.salt, request.cache_keys(), self._cache.page_size)

    @contextmanager
    def _cached_prefix(self, request: Request) -> Iterator[CacheEntry]:
        entry = self._cache.open(request.salt, request.cache_keys())
        try:
            yield entry
        finally:
            self._cache.discard(entry)
