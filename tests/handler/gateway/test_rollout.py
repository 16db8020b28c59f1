"""`radixserve gateway` before a real TorchServe, with token auth on."""

import json
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from urllib.parse import urlsplit

import pytest
import urllib3

from tests.handler.servers import BIN, Server, free_ports, plain_torchserve, wait_for

# Each version's context shows which of them has answered.
CONTEXTS = {"1.0": 40, "2.0": 50}
PROMPT = [5] * 10


@contextmanager
def gateway_before(inference, folder):
    port = urlsplit(inference.base_url).port
    command = [BIN / "radixserve", "gateway", "--port", str(free_ports())]
    command += [
        "--inference-url",
        f"http://127.0.0.1:{port}",
        "--management-url",
        f"http://127.0.0.1:{port + 1}",
    ]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            yield Server(process.stdout.readline().strip().partition("=")[2], inference.key, process)
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.fixture(scope="module")
def deployment(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rollout")
    for version, context in CONTEXTS.items():
        options = ["--name", "tiny", "--version", version, "--set", f"max_model_len={context}"]
        subprocess.run([BIN / "radixserve", "archive", tiny_model, *options], cwd=folder, check=True)
    with (
        plain_torchserve(folder, "tiny-1.0.mar", "--enable-model-api") as reach,
        gateway_before(reach("tiny"), folder) as gateway,
    ):
        key = json.loads((folder / "key_file.json").read_text())["management"]["key"]

        def manage(method, path):
            url = f"{reach('tiny').neighbour(1).base_url}/{path}"
            response = urllib3.request(method, url, headers={"Authorization": f"Bearer {key}"}, timeout=400)
            assert response.status == 200, response.data

        wait_for(lambda: replace(gateway, key="").call("/ready")[0] == 200, seconds=400)
        yield gateway, manage


def test_torchserves_key_is_the_clients_key(deployment):
    gateway, _ = deployment
    with gateway.client() as client:
        assert [model.id for model in client.models.list()] == ["tiny"]
    for path, body in [("models", None), ("stats", None), ("completions", {"prompt": "fox"})]:
        assert replace(gateway, key="").call(path, body)[0] == 401


def test_a_rollout_under_load_loses_no_request(deployment):
    gateway, manage = deployment
    contexts, is_over = Counter(), threading.Event()

    def load(is_streamed):
        request = {"model": "tiny", "prompt": PROMPT, "max_tokens": 100, "extra_body": {"ignore_eos": True}}
        with gateway.client() as client:
            while not is_over.wait(0.02):
                if is_streamed:
                    *_, reply = client.completions.create(
                        **request, stream=True, stream_options={"include_usage": True}
                    )
                else:
                    reply = client.completions.create(**request)
                contexts[reply.usage.total_tokens] += 1

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(load, is_streamed) for is_streamed in (True, False) * 2]
        try:
            manage("POST", "models?url=tiny-2.0.mar&initial_workers=1&synchronous=true")
            assert gateway.call("models/tiny:2.0")[1]["max_model_len"] == 50
            assert set(contexts) == {40}
            manage("PUT", "models/tiny/2.0/set-default")
            wait_for(lambda: gateway.call("stats?model=tiny:1.0")[1]["open_requests"] == 0)
            manage("DELETE", "models/tiny/1.0")
            enough = contexts[50] + 20
            wait_for(lambda: contexts[50] > enough)
        finally:
            is_over.set()
            for each in clients:
                each.result()
    assert set(contexts) == {40, 50}
    assert gateway.call("completions", {"model": "tiny:1.0", "prompt": "fox"})[0] == 404
