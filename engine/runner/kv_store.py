"""The device's side of the KV cache: one pool of pages per attention window."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from radixserve.engine.cache.block_table import DROPPED
from radixserve.engine.cache.kv_cache import PageCopy
from radixserve.engine.errors import StartupError
from radixserve.engine.runner.memory import kv_budget_bytes
from radixserve.engine.runner.transfer import upload_indices
from radixserve.engine.scheduler.sequence import Sequence as ScheduledSequence
from radixserve.engine.settings import Settings
from radixserve.kernels.interface import AttentionSpec, Backend, KVDtype, KVPool, LayerCache, PoolSpec


class KVStore:
    def __init__(
        self,
        backend: Backend[Any, Any],
        layers: Sequence[AttentionSpec],
        kv_dtype: KVDtype,
        settings: Settings,
        context_length: int,
    ) -> None:
        self._backend = backend
        layer_counts = Counter(layer.window for layer in layers)
        self.windows = sorted(layer_counts, key=lambda window: window or 0)  # full attention first
        specs = [
            PoolSpec(
                layer_counts[w], layers[0].num_kv_heads, layers[0].head_dim, settings.page_size, kv_dtype
            )
            for w in self.windows
        ]
        page_bytes = [backend.page_bytes(spec) for spec in specs]
        page_counts = self._count_pages(page_bytes, settings, context_length)
        self.capacity_tokens = min(page_counts) * settings.page_size  # of the longest sequence that fits
        table_shape = (settings.max_running, -(-context_length // settings.page_size))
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
        pools = dict(zip(self.windows, self.pools, strict=True))
        self.layer_caches = [
            LayerCache(pools[layer.window], sum(earlier.window == layer.window for earlier in layers[:index]))
            for index, layer in enumerate(layers)
        ]
        self._uploaded: list[dict[int, list[int]]] = [{} for _ in self.pools]

    def copy_pages(self, copies: Sequence[PageCopy]) -> None:
        for index in {copy.pool for copy in copies}:
            sources = upload_indices([c.source for c in copies if c.pool == index], self._backend.device)
            targets = upload_indices([c.target for c in copies if c.pool == index], self._backend.device)
            self._backend.copy_pages(self.pools[index], sources, targets)

    def update_block_tables(self, sequences: Iterable[ScheduledSequence]) -> None:
        """Upload the entries that differ from what the device has."""
        running = [(sequence.slot, sequence.cache_entry) for sequence in sequences if sequence.cache_entry]
        for index, (pool, uploaded) in enumerate(zip(self.pools, self._uploaded, strict=True)):
            changes, changed_rows = [], {}
            for slot, entry in running:
                pages, old = entry.tables[index].pages, uploaded.get(slot, [])
                if pages != old:
                    first = len(old) if pages[: len(old)] == old else 0
                    changes += [(slot, i, pages[i]) for i in range(first, len(pages)) if pages[i] != DROPPED]
                    changed_rows[slot] = pages.copy()
            if changes:
                slots, columns, values = upload_indices(changes, self._backend.device).unbind(1)
                pool.block_tables[slots, columns] = values
            uploaded.update(changed_rows)

    def _count_pages(self, page_bytes: list[int], settings: Settings, context_length: int) -> list[int]:
        """A windowed pool needs less than the first: each slot's window, or one whole context."""

        def counts(num_tokens: int) -> list[int]:
            caps = [max(context_length, settings.max_running * (window or 0)) for window in self.windows[1:]]
            return [-(-min(num_tokens, cap) // settings.page_size) for cap in (num_tokens, *caps)]

        if settings.kv_cache_tokens:
            return counts(settings.kv_cache_tokens)
        budget = kv_budget_bytes(self._backend.device)
        num_tokens = settings.max_running * context_length
        while sum(count * size for count, size in zip(counts(num_tokens), page_bytes, strict=True)) > budget:
            num_tokens = num_tokens * 63 // 64
        if not num_tokens:
            raise StartupError("the weights leave no memory for the KV cache: try quantization=int8")
        return counts(num_tokens)
