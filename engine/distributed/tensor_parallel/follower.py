"""A rank other than 0: it holds a shard of the layers and of the KV, and does as rank 0 says."""

import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from radixserve.engine.cache.kv_cache import PageCopy
from radixserve.engine.distributed.tensor_parallel.commands import STOP
from radixserve.engine.distributed.tensor_parallel.rank import joining
from radixserve.engine.models.checkpoint import locate
from radixserve.engine.models.layers import Layers
from radixserve.engine.models.loading import adapter_room, quantization_of, read_config, weights_to_load
from radixserve.engine.runner.graphs import GraphCache
from radixserve.engine.runner.inputs import unpack_inputs
from radixserve.engine.runner.kv_store import KVStore, TableEntry, TokenMove
from radixserve.engine.runner.memory import kv_budget_bytes
from radixserve.engine.runner.page_mover import PageMover
from radixserve.engine.runner.platform import Platform
from radixserve.engine.runner.self_check import check_mixers
from radixserve.engine.scheduler.batch import BatchState
from radixserve.engine.types.settings import Settings


def follow(settings: Settings, memory_share: float = 1.0) -> None:
    """Load this rank's shard and serve rank 0 until the group ends, or breaks with an EngineFailure."""
    Follower(settings, memory_share=memory_share).run()


class Follower:
    """Loads on construction. The arguments are those of `Engine`."""

    def __init__(
        self, settings: Settings, platform: Platform | None = None, memory_share: float = 1.0
    ) -> None:
        folder = locate(settings.model, settings.revision)
        config = read_config(folder, settings)
        context_length = config.context_length(settings.max_model_len)
        self._input_width = config.input_width
        with joining(settings, config, platform, leads=False) as rank:
            self._group = group = rank.group
            self._backend = backend = rank.platform.backend
            quantization = quantization_of(settings)
            weights, room = weights_to_load(folder, config, settings), adapter_room(settings, config)
            layers = Layers(config, weights, backend, context_length, quantization, rank.shard, room)
            specs, kv_dtype = layers.mixer_specs, rank.platform.kv_dtype
            if rank.platform.self_check:
                check_mixers(backend, specs, kv_dtype, config.family, settings)
            budget_bytes = kv_budget_bytes(backend.device, settings, memory_share * rank.memory_share)
            with group.collective():
                group.report({"layout": rank.layout, "budget_bytes": budget_bytes})
                num_slots, page_counts = group.hear_leader()
            settings = replace(settings, max_running=num_slots)
            self._store = KVStore(backend, specs, kv_dtype, settings, context_length, page_counts=page_counts)
            self._unbound = layers
            self._bind()
            self._graphs = rank.capture and GraphCache[BatchState, object](self._run_layers, rank.capture)
            with group.collective():
                group.report([pages.shape[1] for pages in self._mover.pools])

    def run(self) -> None:
        with self._group.collective():
            if self._backend.device.type == "cuda":
                torch.cuda.set_device(self._backend.device)  # this may be a new thread
            while True:
                for name, *arguments in self._group.hear_commands():
                    if name == STOP:
                        return self._group.disconnect()
                    getattr(self, f"_{name}")(*arguments)

    def _bind(self) -> None:
        self._mover = PageMover([pool.pages for pool in self._store.pools])
        self._layers = self._unbound.bind(self._store.layer_caches)

    def _allocate(self, page_counts: Sequence[int]) -> None:
        self._store.allocate(page_counts)
        self._bind()

    def _replay_drafts(self, pages: Sequence[int], rows: Sequence[Sequence[int]]) -> None:
        self._store.replay_drafts(pages, rows)

    def _copy_pages(self, copies: Sequence[Sequence[int]]) -> None:
        self._store.copy_pages([PageCopy(*copy) for copy in copies])

    def _write_block_tables(self, pool: int, entries: Sequence[TableEntry]) -> None:
        self._store.write_block_tables(pool, entries)

    def _move_tokens(self, moves: Sequence[Sequence[int]]) -> None:
        self._store.move_tokens([TokenMove(*move) for move in moves])

    def _forward(self, sizes: Sequence[Any], num_inputs: int, num_rows: int, width: int) -> None:
        indices = self._group.broadcast(self._empty(torch.int32, num_inputs + num_rows))
        self._run_layers(BatchState(*sizes), indices[:num_inputs], indices[num_inputs:], width)

    def _replay(self, sizes: Sequence[Any], num_inputs: int) -> None:
        assert self._graphs is not None
        self._graphs.run(BatchState(*sizes), self._group.broadcast(self._empty(torch.int32, num_inputs)))

    def _run_layers(
        self, shape: BatchState, inputs: torch.Tensor, rows: torch.Tensor | None = None, width: int = 0
    ) -> object:
        embeddings = self._empty(self._backend.dtype, shape.num_tokens, width or self._input_width)
        return self._layers(self._group.broadcast(embeddings), unpack_inputs(inputs, shape)[1], rows)

    def _send_pages(self, pool: int, ids: Sequence[int]) -> None:
        self._group.send(self._mover.read_pages(pool, ids), 0)

    def _receive_pages(self, pool: int, ids: Sequence[int]) -> None:
        pages = self._empty(torch.uint8, len(ids), self._mover.pools[pool].shape[1])
        self._mover.write_pages(pool, ids, self._group.receive(pages, 0))

    def _install_adapter(self, slot: int, size: int) -> None:
        adapted, data = self._unbound.adapted, self._group.broadcast(self._empty(torch.uint8, size))
        assert adapted is not None
        adapted.install(
            slot, adapted.pack(torch.load(io.BytesIO(data.cpu().numpy().data), weights_only=True))
        )

    def _empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._backend.device)
