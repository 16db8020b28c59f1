import numba
import pytest

from radixserve.kernels.cpu import cores


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "150000 100000"}, [1.5]),
        ("0::/not/mounted", {"cpu.max": "400000 100000\n"}, [4]),
        ("1:cpu:/\n2:memory:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        (
            "1:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            [0.5],
        ),
        ("", {}, []),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, quotas):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cores.cgroup_quotas(tmp_path / "cgroup", tmp_path)) == quotas


@pytest.mark.parametrize(
    ("setting", "affinity", "quotas", "usable"),
    [(3, 8, [], 3), (16, 8, [], 8), (16, 8, [6.0, 2.5], 3), (16, 8, [0.1], 1)],
)
def test_the_tightest_limit_wins(monkeypatch, setting, affinity, quotas, usable):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", setting)
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: set(range(affinity)), raising=False)
    monkeypatch.setattr(cores, "cgroup_quotas", lambda *_: quotas)
    assert cores.usable_cores() == usable
