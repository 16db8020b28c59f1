"""Count the cores that this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import numba


def usable_cores() -> int:
    """The least of NUMBA_NUM_THREADS, the affinity mask and the container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return max(1, min(int(numba.config.NUMBA_NUM_THREADS), allowed, *map(math.ceil, quotas)))


def cgroup_quotas(membership: Path, mount: Path) -> Iterator[float]:
    """The CPU quota, in cores, of each control group (v1 or v2) that holds this process."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            folder = mount / controllers / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(folder / name) for name in files).split():
                case [quota, period] if quota.isdigit():
                    yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
