"""What every rank does at start."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from radixserve.engine.distributed.tensor_parallel.group import Group
from radixserve.engine.distributed.tensor_parallel.placement import read_placement
from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.shard import Shard
from radixserve.engine.runner.graphs import Capture
from radixserve.engine.runner.platform import Platform, choose_platform
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings


@dataclass(frozen=True)
class Rank:
    group: Group
    platform: Platform
    memory_share: float  # of its device, among the group's ranks
    layout: dict[str, Any]  # what all ranks must have in common

    @property
    def shard(self) -> Shard:
        return Shard(self.group.rank, self.group.size, self.group.sum)

    @property
    def capture(self) -> Capture | None:
        return self.platform.capture and self.group.capturing_together(self.platform.capture)


@contextmanager
def joining(
    settings: Settings, config: ModelConfig, platform: Platform | None, leads: bool
) -> Iterator[Rank]:
    """Load inside this block, so that a rank that fails to doesn't leave the others waiting."""
    config.check_settings(settings)
    placement = read_placement(settings)
    if leads != (placement.rank == 0):
        raise StartupError(f"this is rank {placement.rank}: rank 0 runs the engine, and the others `follow`")
    platform = platform or choose_platform(settings, config, placement.local_rank, placement.local_size)
    device = platform.backend.device
    layout = {
        "device": device.type,
        "dtype": platform.backend.precision,
        "kv_dtype": platform.kv_dtype,
        "page_size": settings.page_size,
        "quantization": settings.quantization,
        "deterministic": settings.deterministic,
        "cuda_graphs": platform.capture is not None,
        "max_model_len": config.context_length(settings.max_model_len),
    }
    group = Group(placement, device, settings.deterministic)
    try:
        yield Rank(group, platform, 1 / placement.local_size if device.type == "cpu" else 1.0, layout)
    except BaseException:
        group.disconnect()
        raise
