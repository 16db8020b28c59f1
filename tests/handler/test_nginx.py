"""The shipped reverse-proxy configuration, in a real nginx."""

import http.client
import json
import os
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

import openai
import pytest

from radixserve.handler.launch.archive import PACKAGE_FILES
from tests.handler.servers import Server, free_ports, wait_for

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
ENDLESS = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True}

pytestmark = pytest.mark.skipif(not (NGINX or os.environ.get("REQUIRE_NGINX")), reason="needs nginx")


@contextmanager
def proxying(server, folder, **replacements):
    assert NGINX, "REQUIRE_NGINX is set, but there is no nginx"
    port = free_ports()
    site = (PACKAGE_FILES / "nginx.conf").read_text()
    replacements |= {
        "127.0.0.1:8000": f"127.0.0.1:{port} sndbuf=4k",  # so that a stalled reader shows soon
        "http://127.0.0.1:8080/predictions/NAME/1.0/v1": server.base_url,
    }
    for old, new in replacements.items():
        assert site.count(old) == 1
        site = site.replace(old, new)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    main = "daemon off; master_process off; pid pid; error_log log; events {}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log log; {paths}\n{site}}}")

    def is_listening():
        assert process.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_for(is_listening)
            yield Server(f"http://127.0.0.1:{port}/v1", server.key, log=folder / "log")
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def proxy(server, tmp_path_factory):
    with proxying(server, tmp_path_factory.mktemp("nginx")) as running:
        yield running


@contextmanager
def sending(proxy, method, path, body=None, **headers):
    with closing(http.client.HTTPConnection(urlsplit(proxy.base_url).netloc, timeout=60)) as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.sock.connect((connection.host, connection.port))
        headers |= {"Authorization": f"Bearer {proxy.key}", "Content-Type": "application/json"}
        connection.request(method, path, body and json.dumps(body), headers)
        yield connection


def test_the_openai_client_works_at_plain_v1(server, proxy):
    request = {"model": server.name, "messages": [{"role": "user", "content": "The capital of France?"}]}
    with proxy.client() as client:
        assert [model.id for model in client.models.list()] == [server.name]
        whole = client.chat.completions.create(**request, temperature=0, max_tokens=12)
        stream = client.chat.completions.create(**request, temperature=0, max_tokens=12, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert "Paris" in streamed == whole.choices[0].message.content
    assert Server(proxy.base_url, "wrong").call("models")[0] == 400
    assert server.key not in proxy.log.read_text()


def test_anthropics_key_and_the_deletion_of_a_response_are_passed_on(proxy):
    headers = {"Authorization": openai.omit, "x-api-key": proxy.key}
    with proxy.client() as client:
        response = client.responses.create(
            model="any", input="Hi", max_output_tokens=1, extra_headers=headers
        )
        client.responses.delete(response.id)
    assert proxy.call(f"responses/{response.id}")[0] == 404


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_reaches_the_engine(server, proxy, stream):
    wait_for(server.is_idle)
    finished = server.stats()["totals"]["requests"]
    with sending(proxy, "POST", "/v1/completions", {**ENDLESS, "stream": stream}):
        wait_for(lambda: server.stats()["running"] == 1)
    wait_for(server.is_idle)
    assert server.stats()["totals"]["requests"] == finished


def test_a_small_event_is_passed_on_at_once(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        upstream = Server(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", "key")
        with (
            proxying(upstream, tmp_path) as proxy,
            sending(proxy, "GET", "/v1/events", describe="True") as connection,
            listener.accept()[0] as accepted,
        ):
            assert b"describe" not in accepted.recv(4096)
            accepted.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n8\r\ndata: 1\n\r\n")
            connection.sock.settimeout(30)
            assert connection.getresponse().readline() == b"data: 1\n"


def test_a_client_that_stops_reading_loses_its_request(server, tmp_path):
    finished = server.stats()["totals"]["requests"]
    body = {**ENDLESS, "stream": True, "logprobs": 5, "n": 4}
    with (
        proxying(server, tmp_path, **{"send_timeout 30s": "send_timeout 500ms"}) as proxy,
        sending(proxy, "POST", "/v1/completions", body) as connection,
        connection.getresponse(),
    ):
        wait_for(server.is_idle)
    assert server.stats()["totals"]["requests"] == finished


def test_a_body_may_be_as_large_as_torchserve_takes_and_no_larger(proxy):
    assert proxy.call("tokenize", b'{"prompt": "a"' + b" " * 2**21 + b"}")[0] == 200
    with sending(proxy, "POST", "/v1/completions", **{"Content-Length": str(2**25 + 1)}) as connection:
        response = connection.getresponse()
        assert (response.status, json.load(response)["error"]["message"]) == (413, "the request is too large")


@pytest.mark.parametrize(
    "path",
    [
        "/ping",
        "/models",
        "/workflows",
        "/wfpredict/x",
        "/api-description",
        "/metrics",
        "/predictions/{name}/1.0/v1/models",
        "/v1/models/{name}:predict",
        "/v1/../ping",
        "/v1/%2e%2e/ping",
        "/v1/..%2fping",
        "/v1/%252e%252e/%252e%252e/%252e%252e/%252e%252e/ping",
        "/v1/..;/..;/..;/..;/ping",
        "/v1/..%5c..%5c..%5c..%5cping",
        "/v1//ping",
        "/v1../ping",
        "/v1/x%20HTTP/1.1%0d%0a%0d%0aGET%20/ping",
    ],
)
def test_no_other_path_of_torchserve_is_reached(server, proxy, path):
    status, body = proxy.call(path.format(name=server.name))
    assert (status, list(body)) == (404, ["error"])  # TorchServe's own replies have no such wrapper


@pytest.mark.parametrize("method", ["OPTIONS", "DELETE"])
def test_other_methods_are_refused(proxy, method):
    with sending(proxy, method, "/v1/models") as connection:
        assert connection.getresponse().status == 405
