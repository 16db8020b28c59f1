"""Keep memory near the cores that read it, on Linux machines with several NUMA nodes."""

import ctypes
import os
import platform
from pathlib import Path

from torch import Tensor

_NODES = Path("/sys/devices/system/node")
_MBIND = {"x86_64": 237, "aarch64": 235}  # the C library has no wrapper for this system call
_MPOL_INTERLEAVE = 3


def cores_by_node() -> dict[int, list[int]]:
    """The cores of the affinity mask. Empty where the system names no nodes."""
    nodes: dict[int, list[int]] = {}
    for link in _NODES.glob("node[0-9]*/cpu[0-9]*"):
        if (core := int(link.name.removeprefix("cpu"))) in os.sched_getaffinity(0):
            nodes.setdefault(int(link.parent.name.removeprefix("node")), []).append(core)
    return {node: sorted(nodes[node]) for node in sorted(nodes)}


def move_to_own_nodes(rank: int, num_ranks: int) -> None:
    """Give each of a machine's ranks whole nodes, or an equal part in one, if they divide that way.

    Threads started from now on inherit this, and memory is placed on the node that first writes to it.
    """
    nodes = list(cores_by_node().values())
    divide_evenly = len(nodes) > 1 and (len(nodes) % num_ranks == 0 or num_ranks % len(nodes) == 0)
    if divide_evenly and len(set(map(len, nodes))) == 1:
        first = rank * len(nodes) // num_ranks
        own = nodes[first : first + max(1, len(nodes) // num_ranks)]
        os.sched_setaffinity(0, [core for cores in own for core in cores])


def interleave(mapping: Tensor) -> None:
    """Spread untouched pages that all threads will read over their nodes, to use every node's bandwidth.

    It is a hint, which a container may refuse.
    """
    if len(nodes := cores_by_node()) > 1 and (call := _MBIND.get(platform.machine())):
        mask = sum(1 << node for node in nodes).to_bytes(max(nodes) // 64 * 8 + 8, "little")
        start, size, mode, bits, flags = map(
            ctypes.c_ulong, (mapping.data_ptr(), mapping.nbytes, _MPOL_INTERLEAVE, 8 * len(mask) + 1, 0)
        )
        ctypes.CDLL(None).syscall(ctypes.c_long(call), start, size, mode, mask, bits, flags)
