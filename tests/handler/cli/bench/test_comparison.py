"""The parts of benchmarks/compare.py that need no model."""

import sys
import time

import psutil
import pytest

from benchmarks.comparison.chart import write_chart
from benchmarks.comparison.processes import ProcessTree
from benchmarks.comparison.results import Pairing, Results, describe_environment, load_results, save_results
from benchmarks.comparison.tables import to_markdown
from radixserve.handler.cli.bench.errors import BenchError
from radixserve.handler.cli.bench.metrics import measure
from radixserve.handler.cli.bench.replies import TimedReply

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="compare.py reads /proc")


def pairing(our_seconds, error=None):
    ours = measure("single", "radixserve", 1, [TimedReply(0, our_seconds, output_tokens=60, error=error)])
    peer = measure("single", "llama.cpp", 1, [TimedReply(0, 3, output_tokens=60)])
    return Pairing.of(describe_environment([], {}), [ours, peer], limits=[1.05])


def test_rows_merge_and_are_judged_against_their_own_targets(tmp_path):
    path = tmp_path / "results.json"
    save_results(path, Results("model", peer={"8bit-single": pairing(2.1)}))
    results = load_results(path, "model")
    results.peer["16bit-single"] = pairing(1.8)
    results.engine["16bit-single"] = pairing(0.1, error="HTTP 500")
    markdown = to_markdown(results)
    assert (
        "| 16-bit | `single` | 33.3 (1.80 s) | 20.0 (3.00 s) | - | **1.67x** | 58% | 1.55x | yes |\n"
        "| 8-bit | `single` | 28.6 (2.10 s) | 20.0 (3.00 s) | - | **1.43x** | 50% | 2.0x | no |\n"
    ) in markdown
    assert "| failed | 20.0 (3.00 s) | - | 0.9x | failed |" in markdown
    write_chart(tmp_path / "chart.png", results)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(BenchError, match="holds results for model, not other"):
        load_results(path, "other")


def test_a_frozen_tree_is_stopped_with_its_children(tmp_path):
    tree = ProcessTree(["sh", "-c", "sleep 60 >/dev/null & echo; wait"], tmp_path / "log", piped=True)
    try:
        tree.root.stdout.readline()
        tree.freeze()
        members = tree.members()
        assert len(members) == 2
    finally:
        tree.stop()
    deadline = time.monotonic() + 20
    while not all(map(has_ended, members)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
