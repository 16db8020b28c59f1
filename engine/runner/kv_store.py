"""The device's side of the KV cache: a pool of pages for each kind of cache."""

from collections.abc import Sequence
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

import torch

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.cache.checkpoints import MAX_CHECKPOINTS_PER_STEP, CheckpointCache
from radixserve.engine.cache.hash_index import BlockListener
from radixserve.engine.cache.kinds import CacheManager
from radixserve.engine.cache.kv_cache import KVCache, PageCopy
from radixserve.engine.runner import claims
from radixserve.engine.runner.kv_layout import KVLayout
from radixserve.engine.runner.memory import kv_budget_bytes
from radixserve.engine.scheduler.batch import ScheduledRequests
from radixserve.engine.scheduler.sequence import S
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import (
    CHECKPOINTS,
    FIRST_DRAFT,
    STATE_PAGE,
    Backend,
    KVDtype,
    KVPool,
    LayerCache,
    MixerSpec,
    StatePool,
)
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
        layers: Sequence[MixerSpec],
        kv_dtype: KVDtype,
        settings: Settings,
        context_length: int,
        memory_share: float = 1.0,
        page_counts: Sequence[int] | None = None,
        num_shared_layers: int | None = None,
        provisional_tokens: int = 0,
    ) -> None:
        """With `provisional_tokens`, the pools hold only so many until `grow` is called."""
        self._backend, self._settings, self._memory_share = backend, settings, memory_share
        self.num_slots = settings.max_running
        self.layout = KVLayout(backend, layers, kv_dtype, settings, context_length, num_shared_layers)
        self._table_width = -(-context_length // settings.page_size)
        if provisional_tokens:
            page_counts = self.layout.page_counts(provisional_tokens)
        with claims.taking_turns():
            self.allocate(page_counts or self._count_pages(0))

    def allocate(self, page_counts: Sequence[int]) -> None:
        """Replace the pools with empty ones. Layers must then be bound to the new `layer_caches`."""
        layout, device = self.layout, self._backend.device
        num_bytes = layout.count_bytes(page_counts)
        if device.type == "cpu":
            claims.claim(self, num_bytes)

        def empty(*shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=torch.uint8, device=device)

        def tables(width: int) -> torch.Tensor:
            return torch.zeros(self.num_slots, width, dtype=torch.int32, device=device)

        try:
            self.kv_pools = [
                KVPool(spec, empty(count, size), tables(self._table_width))
                for spec, count, size in zip(layout.pool_specs, page_counts, layout.page_bytes, strict=True)
            ]
            self.states = None
            if layout.state_spec:
                slabs = self.kv_pools[0].pages.view(page_counts[0] // layout.slab_pages, -1)
                drafts = empty(layout.num_draft_rows, layout.draft_bytes)
                state_tables = tables(CHECKPOINTS + 2 * MAX_CHECKPOINTS_PER_STEP)
                self.states = StatePool(
                    layout.state_spec, slabs[:, : layout.state_bytes], state_tables, drafts
                )
        except RuntimeError as error:
            needed = num_bytes / 2**30
            raise StartupError(f"setting kv_cache_tokens: no room for {needed:.1f} GiB of KV") from error
        self.pools: list[KVPool | StatePool] = [*self.kv_pools, *([self.states] if self.states else [])]
        self.capacity_tokens = layout.capacity_tokens(page_counts)
        self.layer_caches = [LayerCache(self.pools[pool], place) for pool, place in layout.places]
        # For each pool and slot, as the device has them: the index of the first locked page, and those pages.
        self._uploaded: list[dict[int, tuple[int, list[int]]]] = [{} for _ in self.kv_pools]
        self._state_rows: dict[int, list[int]] = {}

    def grow(self, step_bytes: int) -> None:
        """Take the memory that is left beside a step that needs so much."""
        self.allocate(self._count_pages(step_bytes))

    def new_managers(self) -> list[CacheManager]:
        """They take every page to be free."""
        return [
            kind.new_manager(
                len(pool.pages), self._settings.page_size, 0 if index else self.layout.slab_pages
            )
            for index, (kind, pool) in enumerate(zip(self.layout.kinds, self.kv_pools, strict=True))
        ]

    def new_cache(
        self, managers: Sequence[CacheManager] = (), lookback: int = 0, listener: BlockListener | None = None
    ) -> KVCache:
        arguments = managers or self.new_managers(), self._settings.prefix_cache, lookback, listener
        return CheckpointCache(*arguments, self.layout.num_draft_rows) if self.states else KVCache(*arguments)

    def prepare(self, step: ScheduledRequests[S]) -> None:
        """Run a step's page copies and upload its block tables. A second call does only what is new."""
        if step.page_copies:
            self.copy_pages(step.page_copies)
            step.page_copies = []
        running = [(c.sequence.slot, c.sequence.cache_entry) for c in step.chunks if c.sequence.cache_entry]
        for index in range(len(self.kv_pools)):
            self._update_block_tables(index, running)
        if self.states:
            self._update_state_tables(step)

    def accept_drafts(self, paths: Sequence[tuple[int, Sequence[int]]]) -> None:
        """Advance the recurrent states of these slots by these nodes of their last drafts."""
        if self.states and paths:
            depth, rows = max(len(path) for _, path in paths), self._state_rows
            nodes = [[rows[slot][FIRST_DRAFT] + node for node in path] for slot, path in paths]
            pages = [rows[slot][STATE_PAGE] for slot, _ in paths]
            self.replay_drafts(pages, [[*each, *[-1] * depth][:depth] for each in nodes])

    def replay_drafts(self, pages: Sequence[int], rows: Sequence[Sequence[int]]) -> None:
        assert self.states is not None
        device = self._backend.device
        self._backend.accept_drafts(self.states, upload_indices(pages, device), upload_indices(rows, device))

    def move_tokens(self, moves: Sequence[TokenMove]) -> None:
        """Close the gaps that rejected draft nodes left."""
        if moves:
            columns = [upload_indices(column, self._backend.device) for column in zip(*moves, strict=True)]
            for pool in self.kv_pools:
                self._backend.move_tokens(pool, *columns)

    def copy_pages(self, copies: Sequence[PageCopy]) -> None:
        """A pool's copies go in one call, unless states and KV share memory: then their order matters."""
        by_pool = attrgetter("pool")
        for index, run in groupby(copies if self.states else sorted(copies, key=by_pool), by_pool):
            _, *columns = zip(*run, strict=True)
            self._backend.copy_pages(
                self.pools[index], *(upload_indices(each, self._backend.device) for each in columns)
            )

    def write_block_tables(self, pool: int, entries: Sequence[TableEntry]) -> None:
        slots, columns, values = upload_indices(entries, self._backend.device).unbind(1)
        self.pools[pool].block_tables[slots, columns] = values

    def _update_block_tables(self, index: int, running: Sequence[tuple[int, CacheEntry]]) -> None:
        """Upload the entries that differ from what the device has."""
        changes, changed_rows = [], {}
        uploaded = self._uploaded[index]
        for slot, entry in running:
            table = entry.tables[index]
            first, pages = len(table.unlocked), table.locked
            old_first, known = uploaded.get(slot) or (0, [])
            if first != old_first or pages != known:
                uploaded.pop(slot, None)  # until the upload has succeeded
                del known[: first - old_first if first >= old_first else None]
                num_same = len(known)
                known += pages[num_same:]
                if known != pages:
                    num_same, known = 0, pages.copy()
                changes += [(slot, first + i, pages[i]) for i in range(num_same, len(pages))]
                changed_rows[slot] = first, known
        if changes:
            self.write_block_tables(index, changes)
        uploaded.update(changed_rows)

    def _update_state_tables(self, step: ScheduledRequests[S]) -> None:
        changes, changed_rows, first_draft = [], {}, 0
        for chunk in step.chunks:
            entry, slot = chunk.sequence.cache_entry, chunk.sequence.slot
            assert entry is not None
            assert entry.state is not None
            row = [entry.state, len(chunk.draft), first_draft if chunk.draft else 0, *chain(*entry.pending)]
            first_draft += len(chunk.draft)
            if row != (old := self._state_rows.get(slot, [])):
                changes += [
                    (slot, column, value) for column, value in enumerate(row + [0] * (len(old) - len(row)))
                ]
                changed_rows[slot] = row
        if changes:
            self.write_block_tables(len(self.kv_pools), changes)
        self._state_rows.update(changed_rows)

    def _count_pages(self, step_bytes: int) -> list[int]:
        num_tokens = self._settings.kv_cache_tokens or self.layout.tokens_within(
            self._budget_bytes(step_bytes)
        )
        if not num_tokens:
            raise StartupError(
                "the weights, and any other models, leave no memory for the KV cache: "
                "try quantization=int8, or lower the others' kv_cache_tokens"
            )
        return self.layout.page_counts(num_tokens)

    def _budget_bytes(self, step_bytes: int) -> float:
        return kv_budget_bytes(self._backend.device, self._settings, self._memory_share, step_bytes)
