import copy
import json
import sys
from importlib import import_module
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


@pytest.fixture(scope="module")
def soak():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        return import_module("soak")


@pytest.fixture(scope="module")
def short_run(soak, tiny_model, tmp_path_factory):
    """Gives the options, what was seen, and the processes that it left."""
    arguments = [
        "--minutes=0.15",
        "--clients=48",
        "--kills=1",
        "--scalings=0",
        "--prompts=39",
        "--set=kv_cache_tokens=512",
    ]
    options = soak.parse_options(
        [*arguments, f"--model={tiny_model}", f"--output={tmp_path_factory.mktemp('soak')}"]
    )
    seen = soak.observe(options)
    children = psutil.Process().children(recursive=True)
    return options, seen, [child for child in children if "--name=soak" in child.cmdline()]


def test_a_short_soak_passes(soak, short_run, capsys):
    options, seen, left = short_run
    assert soak.report(options, seen) == 0, capsys.readouterr().out
    result = json.loads((options.output / "soak.json").read_text())
    assert {"complete", "disconnected", "rejected", "stuck", "managed", "error"} <= result["endings"].keys()
    assert (len(result["recovery_seconds"]), len(result["tenants"]), left) == (1, 4, [])


def first(seen, ending):
    return next(record for record in seen.records if record.ending == ending and record.texts)


def add_to_a_reply(seen):
    first(seen, "complete").texts[0] += "!"


def lose_a_choice(seen):
    record = first(seen, "complete")
    del record.texts[0], record.finish_reasons[0]


def garble_a_partial_stream(seen):
    record = first(seen, "disconnected")
    record.texts[0], record.finish_reasons = "\0 not the start", {}


def leave_a_request_open(seen):
    first(seen, "complete").ending = "hang"


def forget_the_kill(seen):
    seen.kills.clear()


def lose_a_page(seen):
    seen.final_stats["kv"]["free_pages"] -= 1


def grow_steadily(seen):
    seen.calm_seconds, seen.resident_bytes = 1000, {"worker": [(800 + 2 * i) * 10**6 for i in range(120)]}


def preempt_nobody(seen):
    seen.final_stats["preemptions"] = 0


@pytest.mark.parametrize(
    ("spoil", "failure"),
    [
        (add_to_a_reply, "wrong answer"),
        (lose_a_choice, "wrong answer"),
        (garble_a_partial_stream, "wrong answer"),
        (leave_a_request_open, "hang"),
        (forget_the_kill, "unexplained error"),
        (lose_a_page, "leak"),
        (grow_steadily, "memory growth"),
        (preempt_nobody, "too gentle"),
    ],
)
def test_each_check_can_fail(soak, short_run, capsys, spoil, failure):
    options, seen, _ = short_run
    spoil(seen := copy.deepcopy(seen))
    assert soak.report(options, seen) == 1
    assert f"FAILED, {failure}" in capsys.readouterr().out
