"""The archive that release 0.1.0 wrote is served, with that release's routes, fields and metrics."""

import copy
from functools import reduce
from operator import getitem

import pytest

from tests.compatibility import surface
from tests.compatibility.released import DRAFTED_PROMPTS, WARM_PROMPT, recorded, serving_archive
from tests.handler.servers import wait_for

RELEASED = recorded("surface")
REQUESTS = recorded("requests")
OF_NO_FIELDS_TYPE = [[[]]]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_archive(tmp_path_factory.mktemp("released-server")) as running:
        yield running


def complete(server, prompt, **fields):
    status, reply = server.call("completions", {"prompt": prompt, "temperature": 0, **fields})
    assert status == 200, reply
    return reply


def test_the_archives_model_and_drafter_reply_as_they_did(server):
    expected = recorded("drafters")["eagle"][0]
    reply = complete(server, DRAFTED_PROMPTS[0], max_tokens=len(expected["token_ids"]), ignore_eos=True)
    _, text = server.call("detokenize", {"tokens": expected["token_ids"], "skip_special_tokens": True})
    assert reply["choices"][0]["text"] == text["prompt"]
    drafts = reply["usage"]["completion_tokens_details"]
    assert drafts["accepted_prediction_tokens"] >= expected["accepted"]
    assert 0 < drafts["rejected_prediction_tokens"] <= expected["rejected"]


def test_the_archives_warm_prompt_is_cached(server):
    usage = complete(server, WARM_PROMPT, max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= usage["prompt_tokens"] - 2 > 0


@pytest.mark.parametrize("name", REQUESTS)
def test_a_reply_keeps_its_status_and_fields(server, name):
    assert set(RELEASED["replies"][name]) <= surface.reply_shape(server, REQUESTS[name])


@pytest.mark.parametrize("name", RELEASED["request_fields"])
def test_a_requests_fields_are_still_read(server, name):
    """An unknown field is ignored, so only the refusal of a bad value shows that a field is known."""
    for path in RELEASED["request_fields"][name]:
        *parents, field = [int(key) if key.isdigit() else key for key in path.split(".")]
        body = copy.deepcopy(REQUESTS[name]["body"])
        reduce(getitem, parents, body)[field] = OF_NO_FIELDS_TYPE
        status, reply = server.call(REQUESTS[name]["route"], body)
        assert status == 400, path
        assert field in reply["error"]["param"]


def test_metrics_keep_their_names_types_and_labels(server):
    complete(server, "Hi")
    wait_for(lambda: server.metrics()["radixserve_finished_requests_total"])
    assert set(RELEASED["metrics"]) <= surface.metrics(server)
