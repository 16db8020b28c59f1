"""One real server with two models, stable keys and a gateway. The last test stops it."""

import os
from dataclasses import replace

import anthropic
import openai
import pytest

from radixserve.engine.runner.claims import FOLDER_VARIABLE, read_claims
from tests.handler.servers import free_ports, serving, wait_for

SHARED_KEY, OWN_KEY = "key-for-both-models-0123", "key-for-the-long-one-0123"


@pytest.fixture(scope="module")
def claims_folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("claims"))


@pytest.fixture(scope="module")
def gateway(tiny_model, tmp_path_factory, claims_folder):
    folder = tmp_path_factory.mktemp("several")
    (folder / "keys.txt").write_text(f"red:{OWN_KEY}\n")
    env = {**os.environ, "RADIXSERVE_API_KEYS": f"blue:{SHARED_KEY}", FOLDER_VARIABLE: claims_folder}
    options = [f"long={tiny_model}", "--gateway", str(free_ports()), "--drain-seconds", "600"]
    options += ["--set", "short:max_model_len=99", "--set", "long:api_keys_file=keys.txt"]
    with serving(f"short={tiny_model}", folder, *options, env=env) as server:
        yield replace(server, key=SHARED_KEY)


def test_each_model_has_its_own_name_settings_and_keys(gateway):
    def listed(key):
        status, body = replace(gateway, key=key).call("models")
        return {card["id"]: card["max_model_len"] for card in body["data"]} if status == 200 else status

    assert list(map(listed, (SHARED_KEY, OWN_KEY, ""))) == [{"long": 2048, "short": 99}, {"long": 2048}, 401]
    request = {"model": "short", "prompt": "fox", "max_tokens": 2}
    assert gateway.call("completions", request)[1]["model"] == "short"
    assert replace(gateway, key=OWN_KEY).call("completions", request)[0] == 401
    assert [replace(gateway, key="").call(path)[0] for path in ("/health", "/ready")] == [200, 200]


def test_responses_and_messages_reach_the_model_that_they_name(gateway):
    with gateway.client() as client:
        *_, last = client.responses.create(model="short", input="fox", max_output_tokens=2, stream=True)
        where = {"response_id": last.response.id, "extra_query": {"model": "short"}}
        assert client.responses.retrieve(**where).model == "short"
        client.responses.delete(**where)
        with pytest.raises(openai.NotFoundError, match="was deleted"):
            client.responses.retrieve(**where)
    with gateway.anthropic_client() as client:
        request = {"messages": [{"role": "user", "content": "fox"}], "max_tokens": 2}
        with client.messages.stream(model="long", **request) as stream:
            assert stream.get_final_message().model == "long"
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            client.messages.create(model="other", **request)


def test_each_worker_has_claimed_its_pool(gateway, claims_folder, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, claims_folder)
    pools = [gateway.call(f"stats?model={name}")[1]["kv"] for name in ("short", "long")]
    claimed = sorted(claim.num_bytes for claim in read_claims())
    assert claimed == [pool["total_pages"] * pool["page_bytes"] for pool in pools]


def test_a_failure_after_torchserve_has_sent_200_has_its_real_status(gateway):
    request = {"model": "long", "prompt": "fox", "max_tokens": 2000, "n": 64, "ignore_eos": True}
    # The worker holds no status back for a body this large.
    status, body = gateway.call("completions", {**request, "deadline_seconds": 1, "user": "x" * 40_000})
    assert (status, body["error"]["code"]) == (408, "deadline_exceeded")


def test_a_disconnect_cancels_the_request(gateway):
    request = {"model": "long", "prompt": "fox", "max_tokens": 2000, "n": 64, "ignore_eos": True}
    with gateway.open("completions", {**request, "stream": True}) as response:
        assert response.readline().startswith(b"data:")
    wait_for(lambda: gateway.call("stats?model=long")[1]["open_requests"] == 0)
    wait_for(lambda: "end=disconnect" in gateway.log.read_text())


def test_sigterm_lets_a_slow_client_of_any_model_read_all_of_its_reply(gateway):
    request = {
        "model": "long",
        "prompt": "fox",
        "max_tokens": 300,
        "n": 16,
        "logprobs": 20,
        "ignore_eos": True,
    }
    with gateway.open("completions", {**request, "stream": True}) as response:
        gateway.process.terminate()
        wait_for(lambda: gateway.call("/ready")[0] == 503)
        assert gateway.call("/health")[0] == 200
        wait_for(lambda: gateway.call("stats?model=long")[1]["open_requests"] == 0)
        events = response.read()
    assert (events.count(b'"finish_reason":"length"'), events.endswith(b"data: [DONE]\n\n")) == (16, True)
    assert gateway.process.wait(60) == 0
