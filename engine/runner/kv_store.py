"""The device's side of the KV cache: one pool of pages per attention window."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from radixserve.engine.cache.block_table import DROPPED
from radixserve.engine.cache.kv_cache import KVCache, PageCopy
from radixserve.engine.cache.page_pool import PagePool
from radixserve.engine.runner.memory import kv_budget_bytes
from radixserve.engine.runner.transfer import upload_indices
from radixserve.engine.scheduler.batch import ScheduledRequests
from radixserve.engine.scheduler.sequence import S
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import AttentionSpec, Backend, KVDtype, KVPool, LayerCache, PoolSpec

# A sequence may roll back this far (after a jump, or a rejected draft), and must find its window intact.
_ROLLBACK_MARGIN = 64

TableEntry = tuple[int, int, int]  # a slot, an index into its block table, and the page to put there


class TokenMove(NamedTuple):
    slot: int
    source: int
    target: int


class _PoolKind(NamedTuple):
    window: int | None
    num_kv_heads: int
    head_dim: int


class KVStore:
    def __init__(
        self,
        backend: Backend[Any, Any],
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
        layer_kinds = [_PoolKind(layer.window, layer.num_kv_heads, layer.head_dim) for layer in layers]
        layer_counts = Counter(layer_kinds)
        kinds = sorted(layer_counts, key=lambda kind: kind.window or 0)  # full attention first
        self.windows = [kind.window for kind in kinds]
        specs = [
            PoolSpec(layer_counts[k], k.num_kv_heads, k.head_dim, settings.page_size, kv_dtype) for k in kinds
        ]
        page_bytes = [backend.page_bytes(spec) for spec in specs]
        page_counts = page_counts or self._count_pages(page_bytes, context_length, memory_share)
        self.capacity_tokens = min(page_counts) * settings.page_size  # of the longest sequence that fits
        table_shape = (self.num_slots, -(-context_length // settings.page_size))
        try:
            self.pools = [
                KVPool(
                    spec,
                    pages=torch.empty((count, size), dtype=torch.uint8, device=backend.device),
                    block_tables=torch.zeros(table_shape, dtype=torch.int32, device=backend.device),
                )
                for spec, count, size in zip(specs, page_counts, page_bytes, strict=True)
            ]
        except RuntimeError as error:
            needed = sum(count * size for count, size in zip(page_counts, page_bytes, strict=True)) / 2**30
            raise StartupError(f"setting kv_cache_tokens: no room for {needed:.1f} GiB of KV") from error
        self.layer_caches = [
            LayerCache(self.pools[kinds.index(kind)], layer_kinds[:index].count(kind))
            for index, kind in enumerate(layer_kinds)
        ]
        self._uploaded: list[dict[int, list[int]]] = [{} for _ in self.pools]
        self.before_writing: Callable[[], None] = lambda: None  # the last chance to read evicted pages

    def new_cache(self, lookback: int = 0) -> KVCache:
        """Empty books for these pools."""
        pools = [
            PagePool(len(pool.pages), window and window + _ROLLBACK_MARGIN)
            for pool, window in zip(self.pools, self.windows, strict=True)
        ]
        return KVCache(pools, self._settings.page_size, self._settings.prefix_cache, lookback)

    def prepare(self, step: ScheduledRequests[S]) -> None:
        """Bring the device up to date with the books. Calling it again for a step does only what is new."""
        self.before_writing()
        self.copy_pages(step.page_copies)
        step.page_copies = []
        running = [(c.sequence.slot, c.sequence.cache_entry) for c in step.chunks if c.sequence.cache_entry]
        for index in range(len(self.pools)):
            self._update_block_tables(index, [(slot, entry.tables[index].pages) for slot, entry in running])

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

    def _update_block_tables(self, index: int, rows: Sequence[tuple[int, list[int]]]) -> None:
        """Upload the entries that differ from what the device has."""
        changes, changed_rows = [], {}
        for slot, pages in rows:
            if pages != (old := self._uploaded[index].get(slot, [])):
                first = len(old) if pages[: len(old)] == old else 0
                changes += [(slot, i, pages[i]) for i in range(first, len(pages)) if pages[i] != DROPPED]
                changed_rows[slot] = pages.copy()
        if changes:
            self.write_block_tables(index, changes)
        self._uploaded[index].update(changed_rows)

    def _count_pages(self, page_bytes: list[int], context_length: int, memory_share: float) -> list[int]:
        """Beside a full pool, a windowed one needs only each slot's window, or one whole context."""

        def counts(num_tokens: int) -> list[int]:
            caps = [max(context_length, self.num_slots * w) if w else num_tokens for w in self.windows[1:]]
            return [-(-min(num_tokens, cap) // self._settings.page_size) for cap in (num_tokens, *caps)]

        if self._settings.kv_cache_tokens:
            return counts(self._settings.kv_cache_tokens)
        budget_bytes = self._budget_bytes(memory_share)
        num_tokens = self.num_slots * context_length
        while sum(n * size for n, size in zip(counts(num_tokens), page_bytes, strict=True)) > budget_bytes:
            num_tokens = num_tokens * 63 // 64
        if not num_tokens:
            raise StartupError("the weights leave no memory for the KV cache: try quantization=int8")
        return counts(num_tokens)

    def _budget_bytes(self, memory_share: float) -> float:
        return kv_budget_bytes(self._backend.device) * memory_share
