import mmap
import os
from pathlib import Path

import pytest
import torch

from radixserve.kernels.cpu import numa

TWO_SOCKETS = {0: [0, 1, 4, 5], 1: [2, 3, 6, 7]}
FOUR_NODES = {0: [0, 1], 1: [2, 3], 2: [4, 5], 3: [6, 7]}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lays out nodes as sysfs does, and gives the affinity mask, which the code under test may change."""

    def lay_out(nodes, allowed=range(8)):
        for node, cores in nodes.items():
            for name in ["cpulist", *(f"cpu{core}" for core in cores)]:
                (tmp_path / f"node{node}" / name).mkdir(parents=True)
        mask = list(allowed)

        def set_affinity(_, cores):
            mask[:] = cores

        monkeypatch.setattr(numa, "_NODES", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask), raising=False)
        monkeypatch.setattr(os, "sched_setaffinity", set_affinity, raising=False)
        return mask

    return lay_out


def test_only_nodes_of_the_affinity_mask_count(machine):
    machine(TWO_SOCKETS, allowed=[1, 5])
    assert numa.cores_by_node() == {0: [1, 5]}


@pytest.mark.parametrize(
    ("nodes", "rank", "num_ranks", "cores"),
    [
        (TWO_SOCKETS, 1, 2, [2, 3, 6, 7]),
        (TWO_SOCKETS, 1, 4, [0, 1, 4, 5]),
        (FOUR_NODES, 1, 2, [4, 5, 6, 7]),
        (TWO_SOCKETS, 1, 3, list(range(8))),
        ({0: range(6), 1: [6, 7]}, 1, 2, list(range(8))),
        ({0: range(8)}, 1, 2, list(range(8))),
        ({}, 1, 2, list(range(8))),
    ],
)
def test_ranks_take_nodes_of_their_own(machine, nodes, rank, num_ranks, cores):
    mask = machine(nodes)
    numa.move_to_own_nodes(rank, num_ranks)
    assert mask == cores


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="the kernel has no NUMA")
@pytest.mark.parametrize(("nodes", "policy"), [(TWO_SOCKETS, "interleave"), ({0: range(8)}, "default")])
def test_weights_are_interleaved_only_over_several_nodes(machine, nodes, policy):
    if "Seccomp:\t0" not in Path("/proc/self/status").read_text():
        pytest.skip("a container may refuse the call")
    machine(nodes)
    mapping = torch.frombuffer(mmap.mmap(-1, 2**20), dtype=torch.uint8)
    numa.interleave(mapping)
    assert f"{mapping.data_ptr():x} {policy}" in Path("/proc/self/numa_maps").read_text()
