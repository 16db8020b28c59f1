"""How much memory the KV pools may take."""

import math
from pathlib import Path
from typing import NamedTuple

import torch

from radixserve.engine.runner.claims import read_claims
from radixserve.engine.types.settings import Settings

# The host is shared with the JVM, the page cache and perhaps other servers.
_HOST_SHARE = 0.4
# What a GPU keeps for activations, logits and CUDA graphs: this share of its memory, or at least this much.
_GPU_RESERVED_SHARE = 0.1
_GPU_RESERVED_BYTES = 3 * 2**30
_STEP_MARGIN = 1.5  # for the graphs' own pool, and for what the allocator can't use
# The limit, the usage and the reclaimable part of the usage, in cgroup v2 and v1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class HostMemory(NamedTuple):
    unclaimed_bytes: int  # available, less what the KV pools of running engines have yet to fill
    claimed_bytes: int = 0  # the whole size of those pools

    @classmethod
    def read(cls) -> "HostMemory":
        import psutil

        claims = read_claims()
        unfilled = sum(claim.unfilled_bytes for claim in claims)
        unfilled_here = sum(claim.unfilled_bytes for claim in claims if claim.shares_our_limits)
        unclaimed = min(psutil.virtual_memory().available - unfilled, available_host_bytes() - unfilled_here)
        return cls(max(0, unclaimed), sum(claim.num_bytes for claim in claims))

    def kv_budget_bytes(self, settings: Settings, memory_share: float) -> int:
        """An equal part of the memory that there would be without any pool, whoever starts first.

        One model gets 40%, two 27% each and three 20% each. But engines can start unannounced, so none takes
        more than 40% of what is still unclaimed; the ranks of a group, which size together, divide that.
        """
        part = _HOST_SHARE * 2 / (settings.colocated_models + 1) * memory_share
        most = self.unclaimed_bytes * _HOST_SHARE / settings.tensor_parallel
        return int(min(part * (self.unclaimed_bytes + self.claimed_bytes), most))

    def after_claiming(self, num_bytes: int) -> "HostMemory":
        return HostMemory(max(0, self.unclaimed_bytes - num_bytes), self.claimed_bytes + num_bytes)


def kv_budget_bytes(
    device: torch.device, settings: Settings, memory_share: float, step_bytes: int = 0
) -> int:
    """`memory_share` is this process's part of what its model may take of the device.

    `step_bytes` is the most that a step was seen to take on a GPU.
    """
    if device.type != "cuda":
        return HostMemory.read().kv_budget_bytes(settings, memory_share)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    own = torch.cuda.memory_reserved(device)
    return int(gpu_budget_bytes(free, total, own, models_per_gpu(settings), step_bytes) * memory_share)


def models_per_gpu(settings: Settings) -> int:
    """TorchServe deals its workers out to the GPUs in turn."""
    return math.ceil(settings.colocated_models / torch.cuda.device_count())


def gpu_budget_bytes(free: int, total: int, own: int, num_models: int, step_bytes: int = 0) -> int:
    """Each model has an equal slice for its weights and its KV, of which it holds `own` bytes already."""
    reserved = max(int(total * _GPU_RESERVED_SHARE / num_models), _GPU_RESERVED_BYTES)
    room = min(free, total // num_models - own)
    budget = max(room - reserved, free // 4 // num_models)
    return min(budget, room - int(step_bytes * _STEP_MARGIN)) if step_bytes else budget


def available_host_bytes() -> int:
    import psutil

    return min([psutil.virtual_memory().available, *container_headrooms()])


def container_headrooms(root: Path = Path("/")) -> list[int]:
    """What each memory limit on this process's control group, or on one above it, leaves free."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return []
    headrooms = []
    for controller, *files in _CGROUP_FILES:
        for _, controllers, path in memberships:
            if controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                for ancestor in (group, *group.parents):
                    headrooms.append(_headroom(root / "sys/fs/cgroup" / controller / ancestor, *files))
    return [headroom for headroom in headrooms if headroom is not None]


def _headroom(folder: Path, limit_file: str, usage_file: str, reclaimable_key: str) -> int | None:
    try:
        limit, usage = int((folder / limit_file).read_text()), int((folder / usage_file).read_text())
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no such group here, or its limit is "max"
        return None
    return max(0, limit - usage + int(statistics.get(reclaimable_key, 0)))
