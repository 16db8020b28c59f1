"""Overload and the management API, on one plain TorchServe. The last test unregisters its model.

OVERLOAD_FACTOR=10 in the environment makes the overloads ten times as large.
"""

import json
import os
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import grpc
import pytest
import yaml

from radixserve.handler.launch.archive import PACKAGE_FILES
from radixserve.handler.torchserve.model_config import build_model_config
from tests.handler.servers import plain_archive, plain_torchserve, wait_for
from tests.handler.torchserve.grpc_client import Grpc, events, streamed_text
from tests.tiny_models import byte_level_tokenizer, save_tiny_model

FACTOR = int(os.environ.get("OVERLOAD_FACTOR", "1"))
LONG_TOKEN = "x" * 50_000  # makes a large reply cheap
SHORT = {
    "prompt": "the fox",
    "max_tokens": 30,
    "temperature": 0,
    "ignore_eos": True,
    "logit_bias": {"500": -100},
}
ENDLESS = {**SHORT, "max_tokens": 60_000, "stream": True}
HUNDRED_MEGABYTES = {**ENDLESS, "max_tokens": 2000, "logit_bias": {"500": 100}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("plain")


@pytest.fixture(scope="module")
def server(folder):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([*(f"<spare {n}>" for n in range(500 - len(tokenizer))), LONG_TOKEN])
    model = save_tiny_model(folder / "tiny", tokenizer=tokenizer, max_position_embeddings=65536)
    settings = {"model": str(model), "kv_cache_tokens": 400_000}
    (store := folder / "model_store").mkdir()
    (config := folder / "model-config.yaml").write_text(yaml.safe_dump(build_model_config(settings)))
    for version in ("2.0", "1.0"):
        plain_archive("m", PACKAGE_FILES / "radixserve_handler.py", config, store, version)
        (store / "m.mar").rename(store / f"{version}.mar")
    with plain_torchserve(folder, "m=1.0.mar", options=["--enable-model-api"]) as reach:
        server = replace(reach("m"), log=folder / "log")
        assert server.is_idle()
        yield server


@pytest.fixture
def manage(server, folder):
    key = json.loads((folder / "key_file.json").read_text())["management"]["key"]

    def manage(method, path):
        with replace(server.neighbour(1), key=key).open(f"/models{path}", method=method) as response:
            assert response.status == 200, response.read()
            return json.load(response)

    return manage


@contextmanager
def bystander(server):
    """One short stream after another, each of which must be right."""
    expected, stopping = server.call("completions", SHORT)[1]["choices"][0]["text"], threading.Event()

    def look_on():
        while not stopping.wait(0.05):
            with server.open("completions", {**SHORT, "stream": True}) as response:
                assert streamed_text(response.read()) == expected

    with ThreadPoolExecutor(1) as pool, server.open("completions", ENDLESS) as stream:
        looking = pool.submit(look_on)
        try:
            yield
        finally:
            stopping.set()
        looking.result()
        wait_for(lambda: server.stats()["open_requests"] == 1)
        assert b'"choices"' in stream.readline()
    wait_for(server.is_idle)
    assert not re.search("OutOf|worker_stopped", server.log.read_text())


def send_over_rest(server, body):
    status, reply = server.call("completions", body)
    return status if status == 200 else str(reply)


def send_over_grpc(server, body):
    try:
        return b"max_model_len" in Grpc(server).call(body, path="v1/models") and 200  # which parses no body
    except grpc.RpcError as error:
        return error.details()


@pytest.mark.parametrize("send", [send_over_rest, send_over_grpc])
def test_many_large_bodies_are_answered_or_refused_and_harm_no_stream(server, send):
    body = json.dumps({**SHORT, "unknown field": "x" * 30_000_000}).encode()
    with bystander(server), ThreadPoolExecutor(20 * FACTOR) as pool:
        answers = list(pool.map(send, [server] * 20 * FACTOR, [body] * 20 * FACTOR))
    assert 200 in answers
    assert all(answer == 200 or "try again shortly" in answer for answer in answers)
    assert send(server, body) == 200


def test_stuck_readers_are_dropped_and_harm_no_stream(server):
    count = 12 * FACTOR
    with bystander(server), ExitStack() as stuck:
        for _ in range(count - 2):
            stuck.enter_context(server.open("completions", HUNDRED_MEGABYTES))
        for _ in range(2):
            stuck.callback(Grpc(server).start(HUNDRED_MEGABYTES).cancel)
        # Two such replies fit in what the worker keeps, until their time is up.
        wait_for(lambda: server.log.read_text().count("has stopped reading") >= count - 2, 600)


def test_a_reader_that_pauses_gets_all_of_a_large_reply(server):
    request = {**HUNDRED_MEGABYTES, "max_tokens": 600}
    over_grpc = Grpc(server).start(request)
    with server.open("completions", request) as over_rest:
        wait_for(lambda: (stats := server.stats())["open_requests"] == 2 and stats["running"] == 0)
        assert streamed_text(over_rest.read()) == LONG_TOKEN * 600
    messages = [message.prediction for message in over_grpc]
    assert all(message.endswith(b"\n\n") for message in messages)
    assert streamed_text(b"".join(messages)) == LONG_TOKEN * 600


def test_grpc_takes_torchserves_key_and_names_the_call_for_a_reply_too_large(server):
    with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
        Grpc(replace(server, key="wrong")).call(SHORT)
    with pytest.raises(grpc.RpcError, match=r"(?s)RESOURCE_EXHAUSTED.*use StreamPredictions"):
        Grpc(server).call({**HUNDRED_MEGABYTES, "max_tokens": 100, "stream": False})


@contextmanager
def load(server):
    """Clients of the default version. Counts how their requests end, and fails if one never does."""
    expected = server.call("completions", SHORT)[1]["choices"][0]["text"]
    endings, stopping = Counter(), threading.Event()

    def keep_asking():
        while not stopping.wait(0.2):
            with server.open("/predictions/m", {**SHORT, "stream": True}) as response:
                body = response.read()
            if response.status != 200:
                endings[response.status] += 1
            elif error := events(body)[-1].get("error"):
                endings[error["code"]] += 1
            else:
                endings[streamed_text(body) == expected] += 1

    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(keep_asking) for _ in range(6)]
        try:
            yield endings
        finally:
            stopping.set()
        for client in clients:
            client.result(60)


def series(server, name):
    found = re.findall(rf'^radixserve_{name}{{.*ModelVersion="(.*?)".*}} (\S+)', server.metrics_text(), re.M)
    return {version: float(value) for version, value in found}


def test_no_client_hangs_through_register_scale_set_default_describe_and_unregister(server, manage):
    pages = server.stats()["kv"]["total_pages"]

    def wait_for_replies():
        before = endings[True]
        wait_for(lambda: endings[True] > before + 20)

    with load(server) as endings:
        manage("POST", "?url=2.0.mar&initial_workers=1&synchronous=true")
        manage("PUT", "/m/2.0/set-default")
        manage("PUT", "/m/2.0?min_worker=2&synchronous=true")
        wait_for_replies()
        (described,) = manage("GET", "/m?customized=true")
        assert (described["modelVersion"], described["customizedMetadata"]) == ("2.0", {"draining": False})
        assert [worker["status"] for worker in described["workers"]] == ["READY"] * 2
        wait_for(lambda: series(server, "kv_total_pages") == {"1.0": pages, "2.0": 2 * pages})
        assert re.search(r"^\d{4}-\d\d-\d\dT\S+ INFO \[m_2.0\] request ", server.log.read_text(), re.M)
        assert endings.keys() == {True}

        with server.open("completions", ENDLESS) as stream, ThreadPoolExecutor(1) as pool:
            whole = pool.submit(server.call, "completions", {**ENDLESS, "stream": False})
            wait_for(lambda: server.stats()["running"] == 2)
            manage("DELETE", "/m/1.0")
            assert events(stream.read())[-1]["error"]["code"] == "worker_stopped"
            assert "the worker has stopped" in str(whole.result(60))
        manage("PUT", "/m/2.0?min_worker=1&synchronous=true")
        wait_for_replies()
        wait_for(lambda: series(server, "kv_total_pages") == {"2.0": pages})
        assert (
            series(server, "cut_requests_total")["1.0"] == series(server, "failed_requests_total")["1.0"] == 2
        )

        over_grpc = Grpc(server).start(ENDLESS)
        next(over_grpc)
        manage("DELETE", "/m/2.0")
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            list(over_grpc)
        wait_for(lambda: endings[404] and not series(server, "kv_total_pages"))
    assert endings.keys() <= {True, "worker_stopped", 503, 404}
    assert series(server, "worker_restarts_total") == {"1.0": 0, "2.0": 0}
