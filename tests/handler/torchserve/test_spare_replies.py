"""Real TorchServe, put out of step with its worker by every new request."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from radixserve.handler.torchserve.model_config import build_model_config
from tests.handler.servers import plain_archive, plain_torchserve

REQUEST = {"prompt": "the fox", "max_tokens": 200, "temperature": 0, "ignore_eos": True}


def streamed_text(server):
    with server.open("completions", {**REQUEST, "stream": True}) as response:
        *events, done, _ = response.read().split(b"\n\n")
    assert done == b"data: [DONE]"
    return "".join(json.loads(event.removeprefix(b"data: "))["choices"][0]["text"] for event in events)


def test_the_worker_gets_back_in_step_and_every_reply_is_whole(tiny_model, tmp_path):
    store, config = tmp_path / "model_store", tmp_path / "model-config.yaml"
    store.mkdir()
    config.write_text(yaml.safe_dump(build_model_config({"model": tiny_model, "kv_cache_tokens": 4096})))
    plain_archive("tiny", Path(__file__).with_name("lagging_handler.py"), config, store)
    with plain_torchserve(tmp_path, "tiny.mar") as reach, ThreadPoolExecutor(4) as pool:
        server = reach("tiny")
        assert server.is_idle()
        text = server.call("completions", REQUEST)[1]["choices"][0]["text"]
        assert list(pool.map(streamed_text, [server] * 12)) == [text] * 12
        assert server.is_idle()
    log = (tmp_path / "log").read_text()
    assert "Unexpected job" not in log
    assert log.count("Loaded ") == 1
