"""One real server with stable keys, from its start to its drain. The last test stops it."""

import http.client
import json
import os
import socket
import zipfile
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from radixserve.handler.launch.compiled_fixes import prepare_fixes
from radixserve.handler.launch.java import choose_java
from tests.handler.servers import has_ended, serving, wait_for
from tests.handler.torchserve.grpc_client import events

FILE_KEY, VARIABLE_KEY = "key-from-the-file-0123", "key-from-the-variable-0123"


@pytest.fixture(scope="module")
def keyed(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    (folder / "keys.txt").write_text(f"red:{FILE_KEY}\n")
    env = {**os.environ, "RADIXSERVE_API_KEYS": f"blue:{VARIABLE_KEY}"}
    options = ["--set", "api_keys_file=keys.txt", "--drain-seconds", "600"]
    with serving(tiny_model, folder, *options, env=env) as server:
        yield replace(server, key=FILE_KEY)


def test_keys_from_both_places_work_and_are_written_nowhere(keyed):
    request = {"prompt": "fox", "max_tokens": 2}
    keys = (FILE_KEY, VARIABLE_KEY, "YOUR_KEY")
    assert [replace(keyed, key=key).call("completions", request)[0] for key in keys] == [200, 200, 401]
    assert "token auth is off" in keyed.log.read_text()
    files = [keyed.log, *filter(Path.is_file, Path(keyed.family()[1].cwd()).rglob("*"))]
    assert [path for path in files if b"key-from-the" in path.read_bytes()] == []
    assert [process for process in keyed.family() if "key-from-the" in str(process.cmdline())] == []


def test_the_next_start_needs_no_compiler(keyed, tmp_path):
    environment = dict(os.environ)
    choose_java(environment)
    assert "Script" not in prepare_fixes(tmp_path, environment).read_text()
    assert (tmp_path / "org/pytorch/serve/wlm/WorkLoadManager.class").is_file()


def test_every_port_is_on_loopback(keyed):
    connections = [each for process in keyed.family() for each in process.net_connections()]
    listening = {
        (each.laddr.ip.removeprefix("::ffff:"), each.laddr.port)
        for each in connections
        if each.status == psutil.CONN_LISTEN
    }
    assert listening == {("127.0.0.1", urlsplit(keyed.base_url).port + offset) for offset in range(5)}


def test_the_open_management_port_registers_nothing(keyed, tmp_path):
    store, management = Path(keyed.family()[1].cwd()), keyed.neighbour(1)
    for folder in (store, tmp_path):
        zipfile.ZipFile(folder / "flow.war", "w").close()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        served = f"http://127.0.0.1:{listener.getsockname()[1]}/flow.war"
        for url, words in [
            ("flow.war", "not found in workflow store"),
            (tmp_path / "flow.war", "not found in workflow store"),
            ((tmp_path / "flow.war").as_uri(), "allowed URL"),
            (served, "allowed URL"),
        ]:
            assert words in management.call(f"/workflows?url={url}", b"", "text/plain")[1]["message"]
    assert management.call(f"/models?url={keyed.name}.mar&model_name=twin", b"", "text/plain")[0] == 405
    assert management.call("/workflows") == (200, {"workflows": []})
    assert keyed.call("/wfpredict/flow", {})[0] == 404


def test_a_killed_worker_is_replaced_and_the_request_that_it_cut_is_told_logged_and_counted(keyed):
    request = {"prompt": "the fox", "max_tokens": 8, "temperature": 0}
    expected = keyed.call("completions", request)[1]["choices"]
    worker = keyed.family()[2]
    long = {**request, "max_tokens": 2000, "n": 16, "ignore_eos": True, "stream": True}
    with keyed.open("completions", long) as stream:
        worker.kill()
        assert events(stream.read())[-1]["error"]["code"] == "worker_stopped"
    keyed.wait_for_successor(worker)
    assert keyed.call("completions", request)[1]["choices"] == expected
    counts = ("worker_restarts", "cut_requests", "failed_requests")
    assert [keyed.metrics()[f"radixserve_{name}_total"] for name in counts] == [1, 1, 1]
    assert f"id={stream.getheader('x-request-id')} end=worker_stopped" in keyed.log.read_text()


def test_sigterm_lets_a_slow_client_read_all_of_its_reply(keyed):
    """The reply is more than the sockets can hold, so some is still unsent when the engine is done."""
    url, processes = urlsplit(keyed.base_url), keyed.family()
    body = {"prompt": "fox", "max_tokens": 600, "n": 16, "logprobs": 20, "ignore_eos": True, "stream": True}
    connection = http.client.HTTPConnection(url.netloc, timeout=60)
    headers = {"Authorization": f"Bearer {FILE_KEY}", "Content-Type": "application/json"}
    connection.request("POST", f"{url.path}/completions", json.dumps(body), headers)
    with connection.getresponse() as response:
        keyed.process.terminate()
        wait_for(lambda: keyed.stats()["draining"])
        assert keyed.call("completions", {"prompt": "late"})[0] == 503
        wait_for(lambda: keyed.stats()["running"] == 0)
        with pytest.raises(psutil.TimeoutExpired):
            processes[0].wait(1.5)
        events = response.read()
    connection.close()
    assert (events.count(b'"finish_reason":"length"'), events.endswith(b"data: [DONE]\n\n")) == (16, True)
    assert keyed.process.wait(60) == 0
    assert all(map(has_ended, processes))
    assert "Stopping now" not in keyed.log.read_text()
