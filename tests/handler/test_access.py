"""API keys, what tenants can learn of each other, and what reaches the log."""

import re
from dataclasses import replace

import openai
import pytest

from tests.handler.api.keyed_server import ENDLESS, KEYS, as_tenant, keyed  # noqa: F401
from tests.handler.servers import wait_for

# ruff: noqa: F811

ROUTES = ["completions", "chat/completions", "tokenize", "detokenize", "cache/events", "stats", "models"]
SECRET = "confidential"


@pytest.mark.parametrize("key", ["", "wrong", KEYS["alice"][:-1], KEYS["alice"] + "0", "alice", "é"])
def test_every_route_refuses_a_wrong_key(keyed, key):
    for path in [*ROUTES, "models/tiny", "unknown", "/predictions/tiny", "/explanations/tiny"]:
        with replace(keyed, key=key).open(path, {"prompt": "a"}) as response:
            assert (response.status, response.getheader("WWW-Authenticate")) == (401, "Bearer")
            assert b'"code":"invalid_api_key"' in response.read()


def test_the_openai_client_gets_in_with_any_tenants_key_and_no_other(keyed):
    for tenant in KEYS:
        with as_tenant(keyed, tenant).client() as client:
            assert client.models.list().data[0].id == "tiny"
    with replace(keyed, key="wrong").client() as client, pytest.raises(openai.AuthenticationError):
        client.models.list()


def test_a_tenant_learns_nothing_of_anothers_prompt(keyed):
    def cached_tokens(tenant, **fields):
        body = {"prompt": list(range(300, 400)), "max_tokens": 1, **fields}
        _, reply = as_tenant(keyed, tenant).call("completions", body)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens("alice", pin_seconds=0.1), cached_tokens("alice")] == [0, 99]
    assert [cached_tokens("bob"), cached_tokens("bob", cache_salt="alice")] == [0, 0]
    assert keyed.call("cache/events", {})[0] == 403
    assert not {"totals", "tiers"} & keyed.stats().keys()


def logged(server, response):
    line = wait_for(
        lambda: re.findall(f"request .*id={response.getheader('x-request-id')}.*", server.log.read_text())
    )
    assert len(line) == 1
    return dict(field.split("=") for field in line[0].split()[1:])


def test_each_request_leaves_one_line_with_no_key_and_none_of_its_text(keyed):
    line_break = "%e2%80%a8"  # to TorchServe's log reader. It refuses a path with %0a itself
    forged = line_break.join(["", f"[METRICS]{SECRET}", "[PID]1", KEYS["bob"]])
    requests = [
        (keyed, "completions", {"prompt": SECRET, "max_tokens": 7, "ignore_eos": True, "model": SECRET}),
        (keyed, "completions", {"prompt": SECRET, "guided_regex": f"({SECRET}"}),
        (keyed, "chat/completions", {"messages": [{"role": SECRET}]}),
        (keyed, "completions", SECRET.encode()),
        (keyed, forged, {}),
        (replace(keyed, key=SECRET), "stats", None),
    ]
    lines = []
    for server, path, body in requests:
        with server.open(path, body) as response:
            response.read()
        lines.append(logged(keyed, response))
    with keyed.open("completions", {**ENDLESS, "prompt": SECRET}) as response:
        response.readline()
    wait_for(keyed.is_idle)
    lines.append(logged(keyed, response))

    assert [(line["status"], line["route"], line["tenant"], line["end"]) for line in lines] == [
        ("200", "/completions", "alice", "length"),
        ("400", "/completions", "alice", "invalid_request_error"),
        ("400", "/chat/completions", "alice", "invalid_request_error"),
        ("400", "/completions", "alice", "invalid_request_error"),
        ("404", "unknown", "alice", "invalid_request_error"),
        ("401", "/stats", "-", "invalid_api_key"),
        ("200", "/completions", "alice", "disconnect"),
    ]
    assert lines[0]["completion_tokens"] == "7"
    assert int(lines[0]["first_token_ms"]) <= int(lines[0]["total_ms"])
    assert int(lines[-1]["completion_tokens"]) > 0
    log = keyed.log.read_text()
    assert [secret for secret in (SECRET, *KEYS.values()) if secret in log] == []
