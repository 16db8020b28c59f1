import asyncio
import socket
from pathlib import Path

import pytest
from aiohttp import web
from yarl import URL

from tests.handler.gateway.mock_torchserve import (
    INFERENCE_KEY,
    MockTorchServe,
    call,
    gateway_before,
    in_event_loop,
    refusal,
    silence,
)

NO_KEY = {"headers": {"Authorization": ""}}


async def reached(client, model):
    status, body = await call(client, "/v1/completions", {"model": model})
    return body["reached"].removesuffix("/v1/completions") if status == 200 else status


def answering(body, status=200):
    async def worker(_):
        return web.json_response(body, status=status)

    return worker


@in_event_loop
async def test_the_body_names_the_model_and_perhaps_its_version():
    torchserve = MockTorchServe({"a": ["1.0", "2.0"], "b": ["3"], "c": ["1.0"]}, ordinary=("resnet",))
    expected = {"a": "a:1.0", "a:2.0": "a:2.0", "c": "c:1.0", None: 400, 7: 400}
    expected |= dict.fromkeys(
        ["a:9", "a:", "a:..", "a:1.0/stats", "a/2.0", "gpt-4", "resnet", "é" * 9999], 404
    )
    async with gateway_before(torchserve) as client:
        assert {model: await reached(client, model) for model in expected} == expected
        assert (await call(client, "/v1/stats?model=a:2.0"))[1]["reached"] == "a:2.0/v1/stats"
        assert (await call(client, "/v1/models/b:3"))[1]["id"] == "b"
        torchserve.versions["a"].reverse()
        assert await reached(client, "a") == "a:2.0"


@in_event_loop
async def test_a_model_that_once_could_not_be_described_is_asked_about_again():
    class Stumbling(MockTorchServe):
        failures = iter([True])

        async def describe(self, request):
            if request.match_info["name"] == "resnet" and next(self.failures, False):
                return refusal(500, "InternalServerException")
            return await super().describe(request)

    async with gateway_before(Stumbling({"a": ["1.0"]}, ordinary=("resnet",))) as client:
        await call(client, "/health")
        assert (await call(client, "/health"))[0] == 200


@in_event_loop
async def test_any_name_reaches_a_lone_model_for_just_as_long_as_it_is_alone():
    torchserve = MockTorchServe({"a": ["1.0"]})
    async with gateway_before(torchserve) as client:
        for model in (None, "", "gpt-4", "llama3:8b", "org/name", "b"):
            assert await reached(client, model) == "a:1.0"
        assert await reached(client, "a:2.0") == 404
        torchserve.versions["b"] = ["1.0"]
        assert [await reached(client, model) for model in ("b", "gpt-4")] == ["b:1.0", 404]
        torchserve.versions.clear()
        assert [await reached(client, "gpt-4"), (await call(client, "/ready"))[0]] == [503, 503]


@in_event_loop
async def test_a_hub_model_is_listed_under_its_id_and_answers_to_both_names():
    async with gateway_before(MockTorchServe({"a": ["1.0"], "b": ["1.0"]}), hub_ids={"b": "org/b"}) as client:
        assert [card["id"] for card in (await call(client, "/v1/models"))[1]["data"]] == ["a", "org/b"]
        assert (await call(client, "/v1/models/org/b"))[1]["id"] == "org/b"
        assert {await reached(client, model) for model in ("b", "org/b", "org/b:1.0")} == {"b:1.0"}


@in_event_loop
async def test_a_body_is_json_whatever_its_type_is_said_to_be():
    torchserve = MockTorchServe({"a": ["1.0"]})
    good = [b'{"model": "a"}', b'\xef\xbb\xbf{"model": "a"}\r\n']
    bad = [b"{", b"[]", b'{"model": "\xff"}', '{"model": "a"}'.encode("utf-16"), b'{"x":' + b"[" * 10**5]
    async with gateway_before(torchserve) as client:
        for body in good + bad:
            headers = {"Content-Type": "application/x-www-form-urlencoded"}
            async with client.post("/v1/completions", data=body, headers=headers) as response:
                assert response.status == (200 if body in good else 400)
        async with client.post(
            "/v1/completions", data=good[0], headers={"Content-Encoding": "gzip"}
        ) as response:
            assert response.status == 400
    assert [request.content_type for request in torchserve.seen] == ["application/json"] * 2


@in_event_loop
async def test_nothing_else_of_torchserve_is_passed_on():
    torchserve = MockTorchServe({"a": ["1.0"]})
    paths = ["/", "/ping", "/models", "/metrics", "/predictions/a", "/v1", "/v1/", "/v1/../models", "/v1//x"]
    paths += ["/v1/%2e%2e/models", "/v1/..%2f..%2fping", "/v1/x%0d%0adescribe:%20True", "/v1/x%0a"]
    async with gateway_before(torchserve) as client:
        for path in paths:
            status, body = await call(client, URL(path, encoded=True))
            assert (path, status, "/v1/" in body["error"]["message"]) == (path, 404, True)
        for method in ("PUT", "DELETE", "OPTIONS"):
            async with client.request(method, "/v1/models/a") as response:
                assert response.status == 405
        assert torchserve.seen == []
        steering = {"describe": "True", "url_path": "stats", "x-radixserve-path": "stats", "Cookie": "a=b"}
        _, body = await call(client, "/v1/completions?customized=true", {}, headers=steering)
    (request,) = torchserve.seen
    assert (body["reached"], request.query_string) == ("a:1.0/v1/completions", "")
    assert not {"describe", "url_path", "cookie"} & set(map(str.lower, request.headers))


@in_event_loop
async def test_a_caller_is_never_lent_a_key():
    torchserve = MockTorchServe({"a": ["1.0"], "b": ["1.0"]})
    async with gateway_before(torchserve) as client:
        for path, body in [("/v1/models", None), ("/v1/models/a", None), ("/v1/completions", {"model": "a"})]:
            for key in ("", "Bearer wrong", "Bearer é"):
                status, answer = await call(client, path, body, headers={"Authorization": key})
                assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
        assert (await call(client, "/v1/health?model=a", **NO_KEY))[0] == 401
        assert {request.headers.get("Authorization") for request in torchserve.seen} == {None, "Bearer wrong"}
        as_anthropic = {"Authorization": "", "x-api-key": INFERENCE_KEY}
        assert (await call(client, "/v1/messages", {"model": "a"}, headers=as_anthropic))[0] == 200


@in_event_loop
async def test_the_list_has_the_models_that_take_the_key_and_names_one_that_is_loading(monkeypatch):
    monkeypatch.setattr("radixserve.handler.gateway.routes._CARD_SECONDS", 1.0)
    versions = {name: ["1.0"] for name in ("loading", "mine", "theirs")}
    workers = {"v1/models/loading": silence, "v1/models/theirs": answering({"error": {}}, 401)}
    torchserve = MockTorchServe(versions, has_token_auth=False, ordinary=("resnet",), workers=workers)
    async with gateway_before(torchserve) as client:
        cards = (await call(client, "/v1/models"))[1]["data"]
        assert [(card["id"], card.get("max_model_len")) for card in cards] == [
            ("loading", None),
            ("mine", 99),
        ]
        workers["v1/models/mine"] = workers["v1/models/theirs"]
        assert (await call(client, "/v1/models"))[0] == 401


@pytest.mark.parametrize(
    ("worker", "statuses"),
    [
        (answering({"draining": False}), [200, 200, 200]),
        (answering({"draining": True}), [200, 503, 200]),
        (answering({"error": {}}, 503), [503, 503, 200]),
        (silence, [503, 503, 200]),
    ],
    ids=["stepping", "draining", "failed", "stuck"],
)
@in_event_loop
async def test_health_needs_no_key_and_follows_the_engines(worker, statuses):
    torchserve = MockTorchServe({"a": ["1.0"], "secret": ["1.0"]}, workers={("secret", "health"): worker})
    async with gateway_before(torchserve, stall_seconds=2 if worker is silence else 60) as client:
        paths = ["/health", "/ready", "/ready?model=a"] * 10
        answers = await asyncio.gather(*(call(client, path, **NO_KEY) for path in paths))
    assert [status for status, _ in answers] == statuses * 10
    assert "secret" not in str(answers)
    assert len(torchserve.seen) < 10  # of the 50 that were asked for


@pytest.mark.parametrize(
    ("response", "status"),
    [
        (lambda: refusal(503, "ServiceUnavailableException"), 503),
        (lambda: refusal(507, "InternalServerException"), 503),
        (lambda: web.Response(status=413), 413),
        (lambda: web.json_response({"error": {"message": "full"}}, status=429), 429),
    ],
)
@in_event_loop
async def test_every_refusal_has_the_shape_that_clients_read(response, status):
    async def worker(_):
        return response()

    async with (
        gateway_before(MockTorchServe({"a": ["1.0"]}, workers={"v1/completions": worker})) as client,
        client.post("/v1/completions", json={}) as answer,
    ):
        assert (answer.status, "Retry-After" in answer.headers) == (status, status != 413)
        assert (await answer.json())["error"]["message"]


@in_event_loop
async def test_a_stuck_management_port_costs_one_time_out_and_known_models_nothing():
    torchserve, readings = MockTorchServe({"a": ["1.0"]}), []
    list_models = torchserve.list_models

    async def sticking(request):
        readings.append(request)
        return await (list_models(request) if len(readings) == 1 else silence())

    torchserve.list_models = sticking
    async with gateway_before(torchserve, stall_seconds=3) as client:
        assert await reached(client, "a") == "a:1.0"
        assert await asyncio.gather(*(reached(client, model) for model in "bbbba")) == [503] * 4 + ["a:1.0"]
    assert len(readings) == 2


@in_event_loop
async def test_a_missing_torchserve_or_key_file_is_a_503_and_the_log_says_which(caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for settings, words in [
            ({"inference_url": nowhere}, "can't be reached"),
            ({"management_url": nowhere}, f"Can't read {nowhere}"),
            ({"key_file": Path("absent.json")}, "--key-file absent.json"),
        ]:
            async with gateway_before(MockTorchServe({"a": ["1.0"]}), **settings) as client:
                assert [await reached(client, "a"), (await call(client, "/health"))[0]] == [503, 503]
            assert caplog.text.count(words) == 1
