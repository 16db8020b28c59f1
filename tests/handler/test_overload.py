"""A full queue, a drain and a failed engine, through the real TorchServe."""

import json
import signal
from contextlib import ExitStack

import openai
import pytest

from tests.handler.api.keyed_server import ENDLESS, as_tenant, break_engine, keyed, worker_of  # noqa: F401
from tests.handler.servers import has_ended, wait_for

# ruff: noqa: F811

SHORT = {"prompt": "a", "max_tokens": 2}


def flood(server, streams):
    """Open streams until one is refused. Returns how many got in, and the refusal."""
    for count in range(100):
        if (response := streams.enter_context(server.open("completions", ENDLESS))).status != 200:
            return count, response
    raise AssertionError("the queue has no end")


def test_a_flood_gets_429_while_stats_and_other_tenants_get_through(keyed):
    refused = keyed.stats()["refused_requests"]
    with ExitStack() as streams:
        accepted = 0
        for tenant in ("alice", "bob"):
            count, response = flood(as_tenant(keyed, tenant), streams)
            assert (response.status, response.getheader("Retry-After")) == (429, "1")
            assert json.load(response)["error"]["code"] == "queue_full"
            assert count > 0
            accepted += count
        stats = keyed.stats()
        assert (stats["open_requests"], stats["refused_requests"]) == (accepted, refused + 2)
        assert streams.enter_context(as_tenant(keyed, "carol").open("completions", ENDLESS)).status == 200
    wait_for(keyed.is_idle)
    assert keyed.stats()["open_requests"] == 0
    assert len(keyed.call("completions", {**SHORT, "prompt": ["a"] * 4, "n": 16})[1]["choices"]) == 64


def test_a_missed_deadline_is_a_408_and_frees_its_pages(keyed):
    with keyed.open("completions", {**ENDLESS, "stream": False, "deadline_seconds": 0.2}) as response:
        assert (response.status, json.load(response)["error"]["code"]) == (408, "deadline_exceeded")
    assert keyed.is_idle()


def test_a_reply_that_fails_late_makes_the_openai_client_raise(keyed):
    """Its body is too large for the deadline alone to keep the status back."""
    fields = {"ignore_eos": True, "deadline_seconds": 0.5, "padding": "x" * 40_000}
    with keyed.client() as client, pytest.raises(openai.APIStatusError) as caught:
        client.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "a"}], extra_body=fields
        )
    assert (caught.value.status_code, caught.value.code) == (408, "deadline_exceeded")
    assert keyed.is_idle()


def test_a_drain_refuses_only_new_work_and_a_failed_engine_is_replaced(keyed):
    worker = worker_of(keyed)
    with keyed.open("completions", ENDLESS) as stream:
        worker.send_signal(signal.SIGUSR1)
        wait_for(lambda: keyed.stats()["draining"])
        with keyed.open("completions", SHORT) as response:
            assert (response.status, response.getheader("Retry-After")) == (503, "5")
        stats = keyed.stats()
        assert (stats["open_requests"], stats["running"]) == (1, 1)

        break_engine(keyed)
        *_, last, done = stream.read().strip().split(b"\n\n")
    assert json.loads(last.removeprefix(b"data: "))["error"]["code"] == "engine_failure"
    assert done == b"data: [DONE]"
    wait_for(lambda: has_ended(worker))
    keyed.wait_for_successor(worker)
    wait_for(lambda: keyed.call("completions", SHORT)[0] == 200)
    assert not keyed.stats()["draining"]
