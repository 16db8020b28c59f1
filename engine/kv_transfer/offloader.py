"""Sets up the tiers that the settings ask for, and connects them to the cache."""

from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from radixserve.engine.core.choice import Choice
from radixserve.engine.kv_transfer import disk_format
from radixserve.engine.kv_transfer.disk import DiskTier
from radixserve.engine.kv_transfer.host import HostTier
from radixserve.engine.kv_transfer.mover import PageMover
from radixserve.engine.kv_transfer.restorer import Restorer
from radixserve.engine.kv_transfer.saver import Saver
from radixserve.engine.kv_transfer.tier import PageSource
from radixserve.engine.models.checkpoint import model_files
from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.types.settings import Settings


class Offloader:
    def __init__(
        self,
        settings: Settings,
        model_folder: Path,
        forward: ForwardPass,
        scheduler: Scheduler[Choice],
        mover: PageMover,
    ) -> None:
        options, cache, store = settings.offload, scheduler.cache, forward.kv_store
        self.mover = mover
        self._settings, self._model_folder = settings, model_folder
        self._forward, self._scheduler = forward, scheduler
        host = HostTier(options.host_bytes, cache.ledger.feed) if options.host_bytes else None
        disk = None
        if options.disk_path:
            page_bytes = [pool.shape[1] for pool in mover.pools]
            disk = DiskTier(
                Path(options.disk_path), options.disk_bytes, self.fingerprint, page_bytes, cache.ledger.feed
            )
        self.tiers = [tier for tier in (host, disk) if tier]
        self.saver = Saver(cache.ledger, mover, host, disk)
        self.restorer = Restorer(cache, mover, self.saver.save)
        if self.tiers:
            store.before_writing = self.saver.save
        for tier in self.tiers:
            self.restore_from(tier)

    @cached_property
    def fingerprint(self) -> bytes:
        """Engines that have the same one can use each other's pages. It takes a read of all the weights."""
        files = model_files(self._model_folder, self._settings.trust_remote_code)
        return disk_format.fingerprint(files, describe_layout(self._settings, self._forward))

    def restore_from(self, source: PageSource) -> None:
        self.restorer.sources.append(source)
        self._scheduler.is_restoring = self.restorer.is_restoring

    def flush(self) -> None:
        """Wait until every block that is due in a tier is there."""
        self.saver.save()
        for tier in self.tiers:
            tier.flush()


def describe_layout(settings: Settings, forward: ForwardPass) -> dict[str, Any]:
    """All besides the model's files that decides a page's bytes. Its keys are part of the disk format."""
    backend = forward.model.backend
    # Some RoPE scalings depend on the context length. A few digits tell them apart on any host.
    turns = [spec.rope[1].tolist() for spec in forward.model.attention_specs if spec.rope is not None]
    return {
        "backend": type(backend).__module__.split(".")[-2],
        "dtype": str(backend.dtype),
        "deterministic": settings.deterministic or backend.device.type == "cpu",
        "quantization": settings.quantization,
        "pools": [asdict(pool.spec) for pool in forward.kv_store.pools],
        "windows": forward.kv_store.windows,
        "rope": sorted({" ".join(f"{value:.3g}" for value in row) for row in turns}),
        **({"tensor_parallel": settings.tensor_parallel} if settings.tensor_parallel > 1 else {}),
    }
