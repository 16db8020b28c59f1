"""The engine's KV connector, with the tiers that the settings ask for."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.cache.kinds import CacheManager
from radixserve.engine.cache.kv_cache import KVCache
from radixserve.engine.kv_transfer import disk_format
from radixserve.engine.kv_transfer.disk import DiskTier
from radixserve.engine.kv_transfer.host import HostTier
from radixserve.engine.kv_transfer.inbox import Inbox
from radixserve.engine.kv_transfer.restorer import Restorer
from radixserve.engine.kv_transfer.saver import Saver
from radixserve.engine.kv_transfer.search import BlockSearch, CheckpointSearch
from radixserve.engine.kv_transfer.tier import PageSource
from radixserve.engine.models.checkpoint import model_files
from radixserve.engine.runner.claims import claim
from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.runner.page_mover import PageMover
from radixserve.engine.scheduler.connector import KVConnector
from radixserve.engine.scheduler.sequence import Sequence as ScheduledSequence
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import AttentionSpec, PoolSpec, StatePoolSpec

# Release 0.1.0 ran these on transformers' code, and so its fingerprints for them describe no RoPE.
_FINGERPRINTED_WITHOUT_ROPE = ("granite", "granitemoe", "mixtral", "qwen3_moe", "glm4_moe")
_ROPE_TYPES_THAT_FOLLOW_THE_CONTEXT = ("dynamic", "longrope")


class TieredConnector(KVConnector):
    """Saves to host memory and disk, and restores from those and from what other replicas have sent."""

    def __init__(
        self,
        settings: Settings,
        model_folder: Path,
        forward: ForwardPass,
        mover: PageMover,
        managers: Sequence[CacheManager],
        lookback: int,
    ) -> None:
        super().__init__()
        self.mover = mover
        self._settings, self._model_folder, self._forward = settings, model_folder, forward
        options, disk = settings.offload, None
        host = HostTier(options.host_bytes, self.events) if options.host_bytes else None
        if host:
            claim(host, options.host_bytes)
        if options.disk_path:
            page_bytes = [pool.shape[1] for pool in mover.pools]
            disk = DiskTier(
                Path(options.disk_path), options.disk_bytes, self.fingerprint, page_bytes, self.events
            )
        self.tiers = [tier for tier in (host, disk) if tier]
        self.inbox = Inbox()
        sources: list[PageSource] = [*self.tiers, *([self.inbox] if settings.prefill_replicas else [])]
        self._saver = Saver(mover, host, disk)
        page_size = settings.page_size
        search = CheckpointSearch(page_size) if forward.kv_store.states else BlockSearch(page_size, lookback)
        self.restorer = Restorer(sources, self._saver, mover, managers, search)

    @cached_property
    def fingerprint(self) -> bytes:
        """Engines that have the same one can use each other's pages. It takes a read of all the weights."""
        files = model_files(self._model_folder, self._settings.trust_remote_code)
        layout = describe_layout(self._settings, self._forward)
        if files[-1].suffix == ".gguf" and self._forward.model.config.pretrained.model_type == "nemotron_h":
            layout["keys"] = "unpaired"  # pages without this hold a key's channels in the file's order
        return disk_format.fingerprint(files, layout)

    def record_completed(self, entry: CacheEntry, first: int) -> None:
        self._saver.record_completed(entry, first)

    def record_evicted(self, entry: CacheEntry, first: int) -> None:
        self._saver.record_evicted(entry, first)

    def record_checkpoint(self, entry: CacheEntry) -> None:
        self._saver.record_checkpoint(entry)

    def is_loading(self, sequence: ScheduledSequence, entry: CacheEntry) -> bool:
        return self.restorer.is_loading(sequence, entry)

    def finish_loads(self, cache: KVCache) -> bool:
        return self.restorer.finish_loads(cache)

    def record_used(self, entry: CacheEntry) -> None:
        self._saver.mark_used(entry)

    def abandon_step(self) -> None:
        self._saver.forget_completed()

    def stop_saving_completed(self) -> None:
        self._saver.stop_saving_completed()

    def save(self) -> None:
        self._saver.save()

    def flush(self) -> None:
        """Wait until every block that is due in a tier is there."""
        self.save()
        for tier in self.tiers:
            tier.flush()


def _describe_pool(spec: PoolSpec | StatePoolSpec) -> dict[str, Any]:
    """Without the options that are off, so that a new one leaves stored caches valid."""
    return {name: value for name, value in asdict(spec).items() if value is not False}


def describe_layout(settings: Settings, forward: ForwardPass) -> dict[str, Any]:
    """All besides the model's files that decides a page's bytes. Its keys are part of the disk format."""
    backend, config = forward.model.backend, forward.model.config.pretrained
    attention = [spec for spec in forward.model.mixer_specs if isinstance(spec, AttentionSpec)]
    # Some RoPE scalings depend on the context length. A few digits tell them apart on any host.
    turns = [spec.rope[1].tolist() for spec in attention if spec.rope is not None]
    if (
        config.model_type in _FINGERPRINTED_WITHOUT_ROPE
        and config.rope_parameters.get("rope_type") not in _ROPE_TYPES_THAT_FOLLOW_THE_CONTEXT
    ):
        turns = []
    return {
        "backend": type(backend).__module__.split(".")[-2],
        "dtype": f"torch.{backend.precision}",
        "deterministic": settings.deterministic or backend.device.type == "cpu",
        "quantization": settings.quantization,
        "pools": [_describe_pool(pool.spec) for pool in forward.kv_store.pools],
        "windows": [kind.window for kind in forward.kv_store.layout.kinds],
        "rope": sorted({" ".join(f"{value:.3g}" for value in row) for row in turns}),
        # The version of the CPU's 16-bit arithmetic. Raise it when that changes any bit of a result.
        **({"arithmetic": 4} if backend.device.type == "cpu" and backend.precision != "float32" else {}),
        # Its matrices run as they are stored, and not widened to the activations' type.
        **({"weights": "codes"} if forward.model.config.quantization_config else {}),
        **({"tensor_parallel": settings.tensor_parallel} if settings.tensor_parallel > 1 else {}),
    }
