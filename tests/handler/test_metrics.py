import json
import re
from collections import Counter
from types import SimpleNamespace

import pytest

from radixserve.engine.types.outputs import ChoiceDelta, RequestStreamOutput, Usage
from radixserve.handler.launch.archive import PACKAGE_FILES
from radixserve.handler.torchserve import metrics
from tests.handler.servers import wait_for

PROMQL_WORDS = {"sum", "rate", "increase", "round", "histogram_quantile"}
ENDLESS = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True}


class Rig:
    """Metrics with a clock and a timer that move only when told, and a front end that adds up its lines."""

    def __init__(self, monkeypatch):
        self.now, self.timers, self.writes = 0.0, [], []
        self.has_work, self.preemptions = True, 0
        monkeypatch.setattr(metrics, "time", SimpleNamespace(monotonic=lambda: self.now, time=lambda: 0))
        monkeypatch.setattr(metrics.threading, "Timer", self._timer)
        monkeypatch.setattr(metrics.logger, "info", self.writes.append)
        self.context = SimpleNamespace(
            model_name="m", manifest={"model": {"modelVersion": "2,b"}}, request_ids={}
        )
        self.metrics = metrics.Metrics(self.context, self)

    def _timer(self, _seconds, action):
        return SimpleNamespace(start=lambda: self.timers.append(action))

    def stats(self):
        kv = {"total_pages": 10, "free_pages": 10 - 4 * self.has_work, "cached_pages": 0}
        return {"running": int(self.has_work), "waiting": 0, "preemptions": self.preemptions, "kv": kv}

    def call(self, seconds, *outputs):
        self.context.request_ids = {}
        self.now += seconds
        self.metrics.observe(outputs)
        self.metrics.publish(self.context)

    def send(self):
        self.timers.pop()()
        values = Counter()
        pattern = (
            r"radixserve_(\w+)\.[\w ]+:([\d.]+)\|#ModelName:m,ModelVersion:2_b(?:,le(\S+?))?\|#type:(\w+)"
        )
        for name, amount, bound, kind in re.findall(pattern, "\n".join(self.writes)):
            values[name + bound] = float(amount) + values[name + bound] * (kind == "COUNTER")
        return values


@pytest.fixture
def rig(monkeypatch):
    return Rig(monkeypatch)


def tokens(request_id, count, num_choices=1):
    return RequestStreamOutput(request_id, [ChoiceDelta(i, [7] * count) for i in range(num_choices)])


def test_a_step_of_several_tokens_counts_as_that_many_short_gaps(rig):
    rig.call(5, tokens("a", 1), tokens("b", 1, num_choices=2))
    rig.call(0.12, tokens("a", 3), tokens("a", 1), tokens("b", 1, num_choices=2))
    usage = Usage(20, 16, 5, 0.3, 0.3, 0.1, accepted_draft_tokens=3, rejected_draft_tokens=1)
    rig.call(0, RequestStreamOutput("a", usage=usage), RequestStreamOutput("b", error="broken"))
    values = rig.send()
    expected = {
        "inter_token_seconds_bucket:0.02": 0,
        "inter_token_seconds_bucket:0.1": 4,
        "inter_token_seconds_bucket:0.2": 6,
        "inter_token_seconds_bucket:+Inf": 6,
        "inter_token_seconds_sum": 0.36,
        "queue_seconds_bucket:0.35": 1,
        "time_to_first_token_seconds_bucket:0.5": 0,
        "time_to_first_token_seconds_bucket:0.75": 1,
        "generated_tokens_total": 9,
        "cached_tokens_total": 16,
        "accepted_draft_tokens_total": 3,
        "rejected_draft_tokens_total": 1,
        "finished_requests_total": 1,
        "failed_requests_total": 1,
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected)


def test_calls_write_nothing_and_an_idle_engine_needs_no_timer(rig):
    for _ in range(1000):
        rig.call(0.001, tokens("a", 1))
    rig.has_work = False
    rig.call(0.001)
    assert (len(rig.writes), len(rig.timers)) == (1, 1)
    values = rig.send()
    assert (values["generated_tokens_total"], values["running_requests"], rig.timers) == (1000, 0, [])


def test_a_long_step_is_not_taken_for_a_client_that_has_gone(rig):
    rig.call(1, tokens("a", 1))
    rig.context.request_ids = {}
    assert [rig.send()["kv_used_pages"] for _ in range(3)] == [4, 4, 4]
    rig.call(1, tokens("a", 1))
    assert [rig.send()["kv_used_pages"] for _ in range(2)] == [4, 0]
    assert rig.timers == []


def test_cancelled_requests_are_forgotten_though_the_engine_never_rests(rig):
    for number in range(1000):
        rig.call(100, tokens(f"cancelled-{number}", 1))
    assert len(rig.metrics._last_token_times) < 10


def test_preemptions_follow_the_engines_count(rig):
    for rig.preemptions in (5, 5, 7):
        rig.call(1)
    assert rig.send()["preemptions_total"] == 7


def test_a_real_server_counts_requests_and_sees_the_last_client_leave(server):
    def value(name):
        return server.metrics()[f"radixserve_{name}"]

    wait_for(server.is_idle)
    wait_for(lambda: value("running_requests") == 0)  # the metrics lag behind an earlier test
    with server.open("completions", ENDLESS) as response:
        response.readline()
        wait_for(lambda: value("running_requests") == 1 and value("kv_used_pages") > 0)
    wait_for(lambda: value("running_requests") == value("kv_used_pages") == 0)

    before = server.metrics()
    request = {"prompt": "Count the metrics " * 9, "max_tokens": 5, "ignore_eos": True}
    usages = [server.call("completions", request)[1]["usage"] for _ in range(2)]
    expected = {
        "radixserve_finished_requests_total": 2,
        "radixserve_prompt_tokens_total": sum(usage["prompt_tokens"] for usage in usages),
        "radixserve_cached_tokens_total": sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages),
        "radixserve_time_to_first_token_seconds_count": 2,
        "radixserve_queue_seconds_count": 2,
        "radixserve_generated_tokens_total": 10,
        "radixserve_inter_token_seconds_count": 8,
    }
    wait_for(lambda: {name: server.metrics()[name] - before[name] for name in expected} == expected)
    assert value("kv_total_pages") == server.stats()["kv"]["total_pages"]
    assert "METRICS" not in server.log.read_text()


def test_the_dashboard_asks_for_what_a_real_server_has_and_shows_all_of_it(server):
    text = server.metrics_text()
    labels = {name: set() for name in re.findall(r"^# TYPE (\w+)", text, re.MULTILINE)}
    for name, pairs in re.findall(r"^(\w+)\{(.*)\}", text, re.MULTILINE):
        labels[name] |= set(re.findall(r'(\w+)="', pairs))

    assert "# HELP radixserve_generated_tokens_total Tokens generated\n" in text

    dashboard = json.loads((PACKAGE_FILES / "grafana-dashboard.json").read_text())
    used = set()
    for query in (target["expr"] for panel in dashboard["panels"] for target in panel["targets"]):
        wanted_labels = {
            *re.findall(r"(\w+)=~?\"", query),
            *re.findall(r"(?:by \(|, )(\w+)(?=\) \(|, )", query),
        }
        bare = re.sub(r"\{.*?\}|\[.*?\]|by \(.*?\)", "", query)
        for name in set(re.findall(r"[A-Za-z]\w+", bare)) - PROMQL_WORDS:
            assert wanted_labels <= labels[name], query
            used.add(name)
    ours = {name for name in labels if name.startswith("radixserve_")}
    assert {name for name in ours if not name.endswith(("_sum", "_count"))} <= used
    name, label = re.findall(r"\w+", dashboard["templating"]["list"][1]["query"])[1:]
    assert label in labels[name]
