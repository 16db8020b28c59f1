from types import SimpleNamespace

import pytest

from radixserve.engine.runner import memory
from radixserve.engine.runner.claims import Claim
from radixserve.engine.runner.memory import HostMemory, container_headrooms, gpu_budget_bytes
from radixserve.engine.types.settings import Settings

GIB = 2**30


def lay_out(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


def test_a_limit_on_a_parent_group_counts_and_the_page_cache_does_not(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/worker\n",
        "sys/fs/cgroup/pod/worker/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "1000\n",
        "sys/fs/cgroup/pod/memory.current": "700\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 200\n",
    }
    assert container_headrooms(lay_out(tmp_path, files)) == [500]


def test_a_version_1_group_mounted_at_the_root_counts(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 100\n",
    }
    assert container_headrooms(lay_out(tmp_path, files)) == [400]


def test_no_control_groups_means_no_limit(tmp_path):
    assert container_headrooms(tmp_path) == []


@pytest.mark.parametrize(
    ("settings", "memory_share", "budgets"),
    [
        ({}, 1, [400, 240, 144]),
        ({"colocated_models": 3}, 1, [200, 200, 200, 160]),
        ({"replicas": 4}, 1 / 4, [100] * 4),
        ({"tensor_parallel": 2}, 1 / 2, [200, 120, 72]),
    ],
)
def test_engines_in_turn_never_promise_more_than_there_is(settings, memory_share, budgets):
    host, settings = HostMemory(1000), Settings("model", **settings)
    for expected in budgets:
        assert host.kv_budget_bytes(settings, memory_share) == pytest.approx(expected, abs=1)
        host = host.after_claiming(expected * settings.tensor_parallel)


@pytest.mark.parametrize(("headroom", "unclaimed"), [(10_000, 500), (300, 200), (50, 0)])
def test_a_claim_counts_against_a_containers_limit_only_from_inside(monkeypatch, headroom, unclaimed):
    monkeypatch.setattr(memory, "read_claims", lambda: [Claim(150, 100, True), Claim(400, 400, False)])
    monkeypatch.setattr(memory, "container_headrooms", lambda: [headroom])
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    assert HostMemory.read().unclaimed_bytes == unclaimed


def test_models_on_one_gpu_get_equal_slices_whoever_is_first():
    assert gpu_budget_bytes(64 * GIB, 80 * GIB, 16 * GIB, 1) == 56 * GIB
    assert gpu_budget_bytes(64 * GIB, 80 * GIB, 16 * GIB, 2) == 20 * GIB
    assert gpu_budget_bytes((80 - 16 - 20 - 16) * GIB, 80 * GIB, 16 * GIB, 2) == 20 * GIB
