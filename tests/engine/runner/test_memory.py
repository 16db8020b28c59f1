from radixserve.engine.runner.memory import container_headrooms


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
