"""Rank 0: an engine whose KV store, forward pass and page mover have the followers do as they do.

Each command here is a method of `Follower`.
"""

import io
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from radixserve.engine.cache.kv_cache import PageCopy
from radixserve.engine.core.engine import Engine
from radixserve.engine.core.loading import Executor
from radixserve.engine.distributed.tensor_parallel.rank import Rank, joining
from radixserve.engine.lora.pool import Device
from radixserve.engine.models.adapted import AdaptedMatrices, Updates
from radixserve.engine.models.checkpoint import locate
from radixserve.engine.models.interface import LanguageModel
from radixserve.engine.models.loading import read_config
from radixserve.engine.multimodal.source import ModelSource
from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.runner.graphs import Capture
from radixserve.engine.runner.kv_store import KVStore, TableEntry, TokenMove
from radixserve.engine.runner.page_mover import PageMover
from radixserve.engine.runner.platform import Platform
from radixserve.engine.runner.sampler import Sampler
from radixserve.engine.scheduler.batch import BatchState
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import AttentionSpec, Batch, MixerSpec


def start_engine(settings: Settings, platform: Platform | None = None, memory_share: float = 1.0) -> Engine:
    """An engine in this process, which leads the other ranks if there are any."""
    if settings.tensor_parallel == 1:
        return Engine(settings, platform, memory_share=memory_share)
    with joining(
        settings, read_config(locate(settings.model, settings.revision), settings), platform, leads=True
    ) as rank:
        return Engine(settings, executor=LeadingExecutor(rank, memory_share))


class LeadingExecutor(Executor):
    def __init__(self, rank: Rank, memory_share: float) -> None:
        super().__init__(rank.platform, memory_share * rank.memory_share)
        self._rank = rank

    def load_model(self, source: ModelSource) -> LanguageModel:
        return source.load(self.platform.backend, self._rank.shard)

    def start(
        self,
        model: LanguageModel,
        drafter_layers: Sequence[AttentionSpec],
        settings: Settings,
        context_length: int,
        sampler: Sampler,
        provisional_tokens: int,
    ) -> ForwardPass:
        layers, rank = model.mixer_specs, self._rank
        store = LeadingStore(
            rank, layers, drafter_layers, settings, context_length, self.memory_share, provisional_tokens
        )
        return LeadingForwardPass(model, store, rank.capture, sampler.last_tokens)

    def adapter_device(self, adapted: AdaptedMatrices) -> Device:
        return LeadingAdapters(adapted, self._rank)

    def new_mover(self, store: KVStore) -> PageMover:
        assert isinstance(store, LeadingStore)
        return LeadingMover(store)


class LeadingStore(KVStore):
    """A drafter's layers are on this rank alone, so it may have larger pages, or a pool more."""

    def __init__(
        self,
        rank: Rank,
        layers: Sequence[MixerSpec],
        drafter_layers: Sequence[AttentionSpec],
        settings: Settings,
        context_length: int,
        memory_share: float,
        provisional_tokens: int,
    ) -> None:
        self.group = rank.group
        with self.group.collective():
            self._reports = self.group.collect_reports()
        _check_layouts(rank.layout, [report["layout"] for report in self._reports])
        backend, kv_dtype = rank.platform.backend, rank.platform.kv_dtype
        super().__init__(
            *(backend, [*layers, *drafter_layers], kv_dtype, settings, context_length, memory_share),
            num_shared_layers=len(layers),
            provisional_tokens=provisional_tokens,
        )
        shared = {id(cache.pool) for cache in self.layer_caches[: len(layers)]}
        indices = [index for index, pool in enumerate(self.pools) if id(pool) in shared]
        self.follower_pools = {index: theirs for theirs, index in enumerate(indices)}
        with self.group.collective():
            self.group.tell_followers([self.num_slots, self._follower_page_counts()])
            self.follower_page_bytes: list[int] = self.group.collect_reports()[0]

    def grow(self, step_bytes: int) -> None:
        super().grow(step_bytes)
        self.group.post("allocate", self._follower_page_counts())

    def replay_drafts(self, pages: Sequence[int], rows: Sequence[Sequence[int]]) -> None:
        super().replay_drafts(pages, rows)
        self.group.post("replay_drafts", pages, rows)

    def copy_pages(self, copies: Sequence[PageCopy]) -> None:
        super().copy_pages(copies)
        pools = self.follower_pools
        if theirs := [(pools[each.pool], each.source, each.target) for each in copies if each.pool in pools]:
            self.group.post("copy_pages", theirs)

    def write_block_tables(self, pool: int, entries: Sequence[TableEntry]) -> None:
        super().write_block_tables(pool, entries)
        if pool in self.follower_pools:
            self.group.post("write_block_tables", self.follower_pools[pool], entries)

    def move_tokens(self, moves: Sequence[TokenMove]) -> None:
        super().move_tokens(moves)
        if moves:
            self.group.post("move_tokens", list(moves))

    def _follower_page_counts(self) -> list[int]:
        return [len(pool.pages) for index, pool in enumerate(self.kv_pools) if index in self.follower_pools]

    def _budget_bytes(self, step_bytes: int) -> float:
        """A follower's step takes less than this rank's, which has the logits."""
        budgets: list[float] = [report["budget_bytes"] - step_bytes for report in self._reports]
        return min(super()._budget_bytes(step_bytes), *budgets)


class LeadingForwardPass(ForwardPass):
    """The followers get embeddings, so they need neither the table, nor images, nor the sampled tokens."""

    def __init__(
        self,
        model: LanguageModel,
        kv_store: LeadingStore,
        capture: Capture | None,
        last_tokens: Tensor | None,
    ) -> None:
        super().__init__(model, kv_store, capture, last_tokens)
        self._group = kv_store.group

    def replay(self, shape: BatchState, inputs: Tensor) -> Tensor:
        """Every rank's graphs see the same shapes in the same order, and so record and evict alike."""
        with self._group.collective():
            self._group.command("replay", astuple(shape), len(inputs))
            return super().replay(shape, self._group.broadcast(inputs))

    def _run_model(
        self, embeddings: Tensor, batch: Batch, rows: Tensor | None, inputs: Tensor, shape: BatchState
    ) -> Tensor:
        if rows is None:  # within `replay`
            return self.model.forward(self._group.broadcast(embeddings), batch)
        indices = torch.cat([inputs, rows])
        with self._group.collective():
            self._group.command("forward", astuple(shape), len(inputs), len(rows), embeddings.shape[1])
            self._group.broadcast(indices)
            return self.model.forward(self._group.broadcast(embeddings), batch, rows)


class LeadingMover(PageMover):
    """A page is every rank's part of it, end to end. `pools` have only the shapes of such pages."""

    def __init__(self, store: LeadingStore) -> None:
        super().__init__([pool.pages for pool in store.pools])
        self._group, self._follower_pools = store.group, store.follower_pools
        self._part_bytes = [[pages.shape[1]] for pages in self.pools]
        for index, theirs in store.follower_pools.items():
            self._part_bytes[index] += [store.follower_page_bytes[theirs]] * (store.group.size - 1)
        self.pools = [
            torch.empty((len(pages), sum(sizes)), dtype=torch.uint8, device="meta")
            for pages, sizes in zip(self.pools, self._part_bytes, strict=True)
        ]

    def read_pages(self, pool: int, ids: Sequence[int]) -> Tensor:
        if not ids:
            return torch.empty_like(self.pools[pool][:0], device=self._device)
        own = super().read_pages(pool, ids)
        if pool not in self._follower_pools:
            return own
        parts = [own.new_empty(len(ids), size) for size in self._part_bytes[pool][1:]]
        with self._group.collective():
            self._group.command("send_pages", self._follower_pools[pool], ids)
            for rank, part in enumerate(parts, 1):
                self._group.receive(part, rank)
        return torch.cat([own, *parts], dim=1)

    def write_pages(self, pool: int, ids: Sequence[int], pages: Tensor) -> None:
        own, *parts = pages.split(self._part_bytes[pool], dim=1)
        super().write_pages(pool, ids, own.contiguous())
        if ids and parts:
            with self._group.collective():
                self._group.command("receive_pages", self._follower_pools[pool], ids)
                for rank, part in enumerate(parts, 1):
                    self._group.send(part, rank)


class LeadingAdapters:
    """The followers are sent an adapter, since its files may have changed by the time that they read them."""

    def __init__(self, own: AdaptedMatrices, rank: Rank) -> None:
        self.num_slots = own.num_slots
        self._own, self._group, self._device = own, rank.group, rank.platform.backend.device

    def pack(self, updates: Updates) -> Any:
        torch.save(updates, data := io.BytesIO())
        return self._own.pack(updates), torch.frombuffer(data.getbuffer(), dtype=torch.uint8)

    def install(self, slot: int, packed: Any) -> None:
        own, data = packed
        with self._group.collective():
            self._group.command("install_adapter", slot, len(data))
            self._group.broadcast(data.to(self._device))
        self._own.install(slot, own)


def _check_layouts(own: dict[str, Any], others: Sequence[dict[str, Any]]) -> None:
    for rank, other in enumerate(others, 1):
        for name, value in own.items():
            if other[name] != value:
                raise StartupError(f"setting {name}: is {value} on rank 0, but {other[name]} on rank {rank}")
