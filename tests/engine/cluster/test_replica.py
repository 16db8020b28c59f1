"""The actor's class, in this process, with Ray's object store stood in for."""

import pytest
import ray

from radixserve.engine import SamplingParams
from radixserve.engine.cluster.messages import Generate
from radixserve.engine.cluster.replica import Replica
from radixserve.engine.data import TokenData
from radixserve.engine.offload.tier import BlockKey
from radixserve.engine.settings import parse_settings
from tests.engine.helpers import generate, make_engine, random_prompt


def lost(_reference, timeout):
    raise ray.exceptions.GetTimeoutError


def foreign(_reference, timeout):
    return {BlockKey(bytes(16), 0): b""}


@pytest.fixture
def replica(tiny_model, monkeypatch):
    context = type("Context", (), {"get_node_id": lambda self: "here"})
    monkeypatch.setattr(ray, "get_runtime_context", context)
    replica = Replica()
    settings = {"model": tiny_model, "device": "cpu", "prefill_replicas": 1, "kv_cache_tokens": 256}
    replica.start(parse_settings(settings), 1.0)
    return replica


def answers_to(replica, order):
    reports = [replica.exchange([order])]
    while reports[-1].has_work:
        reports.append(replica.exchange([]))
    return [answer for report in reports for answer in report.answers], reports[-1].stats


@pytest.mark.parametrize("get", [lost, foreign])
def test_a_failed_transfer_falls_back_to_local_prefill(tiny_model, replica, monkeypatch, get):
    monkeypatch.setattr(ray, "get", get)
    alone, prompt = make_engine(tiny_model), random_prompt(100)
    request = alone.prepare("r", [TokenData(prompt)], SamplingParams(temperature=0, max_tokens=12))
    answers, stats = answers_to(replica, Generate(request, "a reference"))
    assert [i for each in answers for delta in each.choices for i in delta.token_ids] == (
        generate(alone, prompt).token_ids
    )
    assert stats["transfers"]["failed"] == 1


def test_a_replica_that_came_back_with_less_memory_refuses_what_no_longer_fits(tiny_model, replica):
    request = make_engine(tiny_model).prepare("r", [TokenData(random_prompt(300))], SamplingParams())
    (answer,), _ = answers_to(replica, Generate(request))
    assert "context is only 256 tokens" in answer.error
