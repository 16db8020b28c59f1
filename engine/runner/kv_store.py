"""The device's side of the KV cache: a pool of pages for each kind of cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from radixserve.engine.cache.block_table import BlockTable
from radixserve.engine.cache.kinds import CacheManager
from radixserve.engine.cache.kv_cache import KVCache, PageCopy
from radixserve.engine.runner import claims
from radixserve.engine.runner.kv_layout import KVLayout
from radixserve.engine.runner.memory import kv_budget_bytes
from radixserve.engine.scheduler.batch import ScheduledRequests
from radixserve.engine.scheduler.sequence import S
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import AttentionSpec, Backend, KVDtype, KVPool, LayerCache
from radixserve.kernels.transfer import upload_indices

TableEntry = tuple[int, int, int]  # a slot, an index into its block table, and the page to put there


class TokenMove(NamedTuple):
    slot: int
    source: int
    target: int


class KVStore:
    def __init__(
        self,
        backend: Backend,
        layers: Sequence[AttentionSpec],
        kv_dtype: KVDtype,
        settings: Settings,
        context_length: int,
        memory_share: float = 1.0,
        page_counts: Sequence[int] | None = None,
    ) -> None:
        self._backend = backend
        self._settings = settings
        self.num_slots = settings.max_running
        self.layout = layout = KVLayout(backend, layers, kv_dtype, settings, context_length)
        with claims.taking_turns():
            page_counts = page_counts or layout.page_counts(self._count_tokens(memory_share))
            num_bytes = layout.num_bytes(page_counts[0] * settings.page_size)
            if backend.device.type == "cpu":
                claims.claim(self, num_bytes)
        self.capacity_tokens = min(page_counts) * settings.page_size  # of the longest sequence that fits
        table_shape = (self.num_slots, -(-context_length // settings.page_size))
        try:
            self.pools = [
                KVPool(
                    spec,
                    pages=torch.empty((count, size), dtype=torch.uint8, device=backend.device),
                    block_tables=torch.zeros(table_shape, dtype=torch.int32, device=backend.device),
                )
                for spec, count, size in zip(layout.pool_specs, page_counts, layout.page_bytes, strict=True)
            ]
        except RuntimeError as error:
            needed = num_bytes / 2**30
            raise StartupError(f"setting kv_cache_tokens: no room for {needed:.1f} GiB of KV") from error
        self.layer_caches = [LayerCache(self.pools[pool], place) for pool, place in layout.places]
        # For each pool and slot, as the device has them: the index of the first locked page, and those pages.
        self._uploaded: list[dict[int, tuple[int, list[int]]]] = [{} for _ in self.pools]

    def new_managers(self) -> list[CacheManager]:
        """They take every page to be free."""
        pairs = zip(self.layout.kinds, self.pools, strict=True)
        return [kind.new_manager(len(pool.pages), self._settings.page_size) for kind, pool in pairs]

    def new_cache(self) -> KVCache:
        return KVCache(self.new_managers(), self._settings.prefix_cache)

    def prepare(self, step: ScheduledRequests[S]) -> None:
        """Run a step's page copies and upload its block tables. A second call does only what is new."""
        self.copy_pages(step.page_copies)
        step.page_copies = []
        running = [(c.sequence.slot, c.sequence.cache_entry) for c in step.chunks if c.sequence.cache_entry]
        for index in range(len(self.pools)):
            self._update_block_tables(index, [(slot, entry.tables[index]) for slot, entry in running])

    def move_tokens(self, moves: Sequence[TokenMove]) -> None:
        """Close the gaps that rejected draft nodes left."""
        if moves:
            columns = [upload_indices(column, self._backend.device) for column in zip(*moves, strict=True)]
            for pool in self.pools:
                self._backend.move_tokens(pool, *columns)

    def copy_pages(self, copies: Sequence[PageCopy]) -> None:
        for index in {copy.pool for copy in copies}:
            sources = upload_indices([c.source for c in copies if c.pool == index], self._backend.device)
            targets = upload_indices([c.target for c in copies if c.pool == index], self._backend.device)
            self._backend.copy_pages(self.pools[index], sources, targets)

    def write_block_tables(self, pool: int, entries: Sequence[TableEntry]) -> None:
        slots, columns, values = upload_indices(entries, self._backend.device).unbind(1)
        self.pools[pool].block_tables[slots, columns] = values

    def _update_block_tables(self, index: int, rows: Sequence[tuple[int, BlockTable]]) -> None:
        """Upload the entries that differ from what the device has."""
        changes, changed_rows = [], {}
        for slot, table in rows:
            first, pages = len(table.unlocked), table.locked
            old_first, old = self._uploaded[index].get(slot, (0, []))
            if first != old_first or pages != old:
                kept = old[first - old_first :] if first >= old_first else []
                num_same = len(kept) if pages[: len(kept)] == kept else 0
                changes += [(slot, first + i, pages[i]) for i in range(num_same, len(pages))]
                changed_rows[slot] = first, pages.copy()
        if changes:
            self.write_block_tables(index, changes)
        self._uploaded[index].update(changed_rows)

    def _count_tokens(self, memory_share: float) -> int:
        num_tokens = self._settings.kv_cache_tokens or self.layout.tokens_within(
            self._budget_bytes(memory_share)
        )
        if not num_tokens:
            raise StartupError(
                "the weights, and any other models, leave no memory for the KV cache: "
                "try quantization=int8, or lower the others' kv_cache_tokens"
            )
        return num_tokens

    def _budget_bytes(self, memory_share: float) -> float:
        return kv_budget_bytes(self._backend.device, self._settings, memory_share)
