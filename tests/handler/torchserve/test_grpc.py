"""TorchServe's own stubs against a server with API keys, while a REST stream looks on."""

import json
import re
from dataclasses import replace

import grpc
import pytest

from tests.handler.api.keyed_server import ENDLESS, KEYS, as_tenant, keyed  # noqa: F401
from tests.handler.servers import wait_for
from tests.handler.torchserve.grpc_client import Grpc, events, streamed_text

# ruff: noqa: F811

REQUEST = {"prompt": "the fox", "max_tokens": 300, "seed": 7, "ignore_eos": True, "logprobs": 1}


@pytest.fixture
def client(keyed):
    """The stream of another tenant must outlast whatever the test does."""
    with as_tenant(keyed, "bob").open("completions", ENDLESS) as bystander:
        yield Grpc(keyed)
        wait_for(lambda: keyed.stats()["open_requests"] == 1)
        assert b'"choices"' in bystander.readline()
    wait_for(keyed.is_idle)


def failure(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return raised.value.code().name, raised.value.details()


@pytest.mark.parametrize("max_tokens", [1, 300])
def test_both_calls_give_the_tokens_of_rest_streamed_or_not(client, keyed, max_tokens):
    request = {**REQUEST, "max_tokens": max_tokens}
    expected = keyed.call("completions", request)[1]["choices"]
    assert json.loads(client.call(request))["choices"] == expected
    assert json.loads(b"".join(client.stream(request)))["choices"] == expected
    messages = client.stream({**request, "stream": True})
    assert all(message.endswith(b"\n\n") for message in messages)
    assert streamed_text(b"".join(messages)) == expected[0]["text"]
    assert streamed_text(client.call({**request, "stream": True})) == expected[0]["text"]


def test_inputs_name_a_path_and_a_key(client, keyed):
    assert (
        json.loads(client.call({"prompt": "fox"}, path="v1/tokenize"))
        == keyed.call("tokenize", {"prompt": "fox"})[1]
    )
    keyless = Grpc(replace(keyed, key=""))
    assert b"choices" in keyless.call(b"plain text", authorization=f"Bearer {KEYS['carol']}")


@pytest.mark.parametrize("method", ["call", "stream"])
def test_an_error_has_its_status_and_its_message(client, keyed, method):
    status, details = failure(getattr(Grpc(replace(keyed, key="wrong")), method), REQUEST)
    assert (status, details) == (
        "UNAUTHENTICATED",
        "invalid_api_key: the API key is not one of this server's",
    )
    call = getattr(client, method)
    for body in ({**REQUEST, "n": 0}, {**REQUEST, "guided_regex": "(" + "\N{GRINNING FACE}" * 3000}):
        status, details = failure(call, body)
        assert status == "INVALID_ARGUMENT"
        assert keyed.call("completions", body)[1]["error"]["message"].startswith(details.partition(": ")[2])
    assert failure(call, {**ENDLESS, "stream": False, "deadline_seconds": 0.2})[0] == "DEADLINE_EXCEEDED"


def test_a_stream_that_fails_late_ends_with_an_error_event_and_a_status(client):
    messages = []
    status, _ = failure(messages.extend, client.start({**ENDLESS, "deadline_seconds": 2}))
    assert status == "DEADLINE_EXCEEDED"
    assert events(b"".join(each.prediction for each in messages))[-1]["error"]["code"] == "deadline_exceeded"


def test_a_stream_arrives_as_it_is_made_and_cancelling_either_call_stops_the_work(client, keyed):
    stream = client.start(ENDLESS)
    assert all(b'"choices"' in next(stream).prediction for _ in range(3))
    whole = client.inference.Predictions.future(
        client.request({**ENDLESS, "stream": False}), **client.options
    )
    wait_for(lambda: keyed.stats()["running"] == 3)
    assert (stream.cancel(), whole.cancel()) == (True, True)
    wait_for(lambda: keyed.stats()["running"] == 1)


def test_the_last_client_to_leave_is_noticed_without_another_request(keyed):
    def count():
        return len(re.findall("tenant=carol .* end=disconnect", keyed.log.read_text()))

    before, stream = count(), Grpc(as_tenant(keyed, "carol")).start(ENDLESS)
    next(stream)
    stream.cancel()
    wait_for(lambda: count() == before + 1)


def test_the_call_for_stateful_models_is_refused(client):
    request = client.request(REQUEST)
    request.sequence_id = "one"
    replies = client.inference.StreamPredictions2(iter([request]), **client.options)
    assert failure(list, replies)[0] == "UNIMPLEMENTED"


def test_describing_needs_no_tenants_key_and_waits_for_no_stream(client, keyed):
    request = client.stubs["management_pb2"].DescribeModelRequest(model_name="tiny", customized=True)
    over_grpc = json.loads(client.management.DescribeModel(request, timeout=60).msg)
    over_rest = replace(keyed.neighbour(1), key="").call("/models/tiny?customized=true")[1]
    assert over_grpc[0]["customizedMetadata"] == over_rest[0]["customizedMetadata"] == {"draining": False}
