import pytest

from radixserve.handler.api.responses.store import ResponseStore, StoredResponse
from tests.handler.api.host import Host
from tests.handler.api.keyed_server import KEYS, TENANTS

SHORT = {"input": "hello", "max_output_tokens": 2, "ignore_eos": True, "seed": 1}


def follow(host, response, key=""):
    status, body = host.call("v1/responses", {**SHORT, "previous_response_id": response["id"]}, key=key)
    return body if status == 200 else body["error"]


def test_a_response_can_be_read_and_followed_until_it_is_deleted(host):
    first = host.post("responses", **SHORT)
    second = follow(host, first)
    path = f"v1/responses/{first['id']}"
    assert host.call(path, b"") == (200, first)
    assert host.read(host.open(path, b"", method="DELETE"))[1]["deleted"]
    assert host.call(path, b"")[0] == 404
    assert follow(host, first)["code"] == "previous_response_not_found"
    assert f"an earlier response of its conversation, {first['id']!r}" in follow(host, second)["message"]
    assert follow(host, host.post("responses", store=False, **SHORT))["code"] == "previous_response_not_found"


def test_instructions_are_not_inherited(host, prompts):
    follow(host, host.post("responses", instructions="Be brief.", **SHORT))
    assert ["Be brief." in prompt for prompt in prompts] == [True, False]


def test_another_tenant_finds_nothing(engine):
    host = Host(engine, TENANTS)
    _, response = host.call("v1/responses", SHORT, key=KEYS["alice"])
    path, reference = (
        f"v1/responses/{response['id']}",
        {**SHORT, "input": [{"id": response["output"][0]["id"]}]},
    )
    assert host.read(host.open(path, b"", key=KEYS["bob"], method="DELETE"))[0] == 404
    for tenant, statuses in ("bob", (404, 400)), ("alice", (200, 200)):
        key = KEYS[tenant]
        assert (
            host.call(path, b"", key=key)[0],
            host.call("v1/responses", reference, key=key)[0],
        ) == statuses
        assert ("output" in follow(host, response, key)) == (tenant == "alice")


@pytest.mark.parametrize(("limit", "value"), [("MAX_RECALLED_BYTES", 400), ("MAX_MESSAGES", 3)])
def test_what_one_request_recalls_is_bounded(host, monkeypatch, limit, value):
    monkeypatch.setattr(f"radixserve.handler.api.responses.history.{limit}", value)
    error = follow(host, follow(host, host.post("responses", **SHORT)))
    assert (error["param"], f"more than {value}" in error["message"]) == ("previous_response_id", True)


def test_the_tenant_that_holds_most_loses_what_it_used_least_recently():
    entry = StoredResponse(None, b"[]", [], b"{}")
    store = ResponseStore(4 * entry.num_bytes)
    store.put("quiet", "q", entry)
    for name in "abc":
        store.put("busy", name, entry)
    store.get("busy", "a")
    store.put("busy", "d", entry)
    assert [name for name in "abcd" if store.get("busy", name)] == ["a", "c", "d"]
    assert store.pop("quiet", "q")
    store.put("busy", "e", entry)
    assert all(store.get("busy", name) for name in "acde")
