"""How much memory the KV pools may take."""

from pathlib import Path

import torch

# The host is shared with the JVM, the page cache and perhaps other servers.
_HOST_SHARE = 0.4
# What a GPU keeps for activations, logits and CUDA graphs: this share of its memory, or at least this much.
_GPU_RESERVED_SHARE = 0.1
_GPU_RESERVED_BYTES = 3 * 2**30
# The limit, the usage and the reclaimable part of the usage, in cgroup v2 and v1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def kv_budget_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        reserved = max(int(total * _GPU_RESERVED_SHARE), _GPU_RESERVED_BYTES)
        return max(free - reserved, free // 4)
    return int(available_host_bytes() * _HOST_SHARE)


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
