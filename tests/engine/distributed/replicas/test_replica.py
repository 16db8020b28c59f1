"""The actor's class, in this process, with Ray's object store stood in for."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import ray

from radixserve.engine import Grammar, SamplingParams
from radixserve.engine.distributed.replicas import replica as replica_module
from radixserve.engine.distributed.replicas.messages import (
    Generate,
    MissingBlocks,
    Prefill,
    Prefilled,
    QueryMissingBlocks,
)
from radixserve.engine.distributed.replicas.replica import Replica
from radixserve.engine.kv_transfer.tier import BlockKey
from radixserve.engine.types.data import TokenData
from radixserve.engine.types.outputs import RequestStreamOutput
from radixserve.engine.types.settings import parse_settings
from tests.engine.helpers import generate, make_engine, random_prompt

FAILED = "the engine failed on this request (OSError)"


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


def test_a_step_gets_only_what_is_left_of_the_slice(replica, monkeypatch):
    engine, granted = replica._engine, []
    request = engine.prepare("r", [TokenData(random_prompt(5))], SamplingParams(ignore_eos=True))
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda seconds: granted.append(seconds) or step())
    monkeypatch.setattr(replica_module, "time", SimpleNamespace(perf_counter=lambda: 8 * len(granted)))
    monkeypatch.setattr(replica_module, "_SLICE_SECONDS", 20)
    replica.exchange([Generate(request, None)])
    assert granted == [20, 12, 4]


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


def test_only_the_prompts_of_one_call_share_a_compiled_grammar(tiny_model):
    front, params = make_engine(tiny_model), SamplingParams(grammar=Grammar("regex", "a+"))
    first, stranger = (front.prepare(name, [TokenData([1])], params) for name in "ac")
    sibling = front.prepare("b", [TokenData([2])], params, sibling=first)
    adopt = make_engine(tiny_model).builder.adopt
    matchers = [adopt(replace(each, matcher=None)).matcher for each in (first, sibling, stranger)]
    assert matchers[0] is matchers[1] is not matchers[2]


def refuse(*_arguments):
    raise OSError


@pytest.mark.parametrize(
    ("broken", "order", "answer"),
    [
        ("requests.builder.RequestBuilder.adopt", Generate, RequestStreamOutput("r", error=FAILED)),
        ("kv_transfer.remote.KVTransfer.find_missing", QueryMissingBlocks, MissingBlocks("r", [])),
        ("kv_transfer.remote.KVTransfer.pack", lambda request: Prefill(request, []), Prefilled("r")),
    ],
)
def test_one_requests_fault_is_not_the_replicas(
    tiny_model, replica, monkeypatch, caplog, broken, order, answer
):
    request = make_engine(tiny_model).prepare(
        "r", [TokenData(random_prompt(32))], SamplingParams(max_tokens=0)
    )
    monkeypatch.setattr(f"radixserve.engine.{broken}", refuse)
    assert answers_to(replica, order(request))[0] == [answer]
    assert "failed with OSError" in caplog.text
