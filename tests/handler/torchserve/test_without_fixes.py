"""Real TorchServe with a log configuration of the operator's own, put out of step by every new request."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from radixserve.handler.launch.archive import PACKAGE_FILES
from radixserve.handler.torchserve.model_config import build_model_config
from tests.handler.servers import plain_archive, plain_torchserve, wait_for
from tests.handler.torchserve.grpc_client import Grpc, streamed_text

REQUEST = {"prompt": "the fox", "max_tokens": 200, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("without-fixes")
    store, config = folder / "model_store", folder / "model-config.yaml"
    store.mkdir()
    config.write_text(yaml.safe_dump(build_model_config({"model": tiny_model, "kv_cache_tokens": 4096})))
    plain_archive("tiny", Path(__file__).with_name("lagging_handler.py"), config, store)
    ours = (PACKAGE_FILES / "log4j2.xml").read_text()
    (folder / "own.xml").write_text(
        re.sub("(?s)<ScriptAppenderSelector.*</ScriptAppenderSelector>", "", ours)
    )
    with plain_torchserve(folder, "tiny.mar", options=["--log-config", "own.xml"]) as reach:
        server = replace(reach("tiny"), log=folder / "log")
        assert server.is_idle()
        yield server
        assert server.is_idle()
    assert "Unexpected job" not in server.log.read_text()
    assert server.log.read_text().count("Loaded ") == 1


def stream(server):
    with server.open("completions", {**REQUEST, "stream": True}) as response:
        return streamed_text(response.read())


def test_the_worker_gets_back_in_step_and_every_reply_is_whole(server):
    text = server.call("completions", REQUEST)[1]["choices"][0]["text"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(stream, [server] * 12)) == [text] * 12


def test_grpc_gives_one_message_with_all_of_the_reply_or_its_error(server):
    assert re.search(r"WARN \[tiny_1.0\] TorchServe runs without radixserve's fixes", server.log.read_text())
    client, text = Grpc(server), stream(server)
    assert json.loads(client.call(REQUEST))["choices"][0]["text"] == text
    assert list(map(streamed_text, client.stream({**REQUEST, "stream": True}))) == [text]
    (refusal,) = client.stream({**REQUEST, "n": 0})
    assert json.loads(refusal)["error"]["param"] == "n"


def test_a_second_worker_says_what_to_use_and_the_first_keeps_serving(server):
    text, key = (
        stream(server),
        json.loads(server.log.with_name("key_file.json").read_text())["management"]["key"],
    )
    management = replace(server.neighbour(1), key=key)
    with management.open("/models/tiny?min_worker=2&synchronous=true", method="PUT") as response:
        assert response.status == 500
    wait_for(lambda: "use the `replicas` setting" in server.log.read_text())
    assert stream(server) == text
    with management.open("/models/tiny?min_worker=1&synchronous=true", method="PUT") as response:
        assert response.status == 200
