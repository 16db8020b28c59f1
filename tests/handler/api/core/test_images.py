import base64
import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from radixserve.engine import RequestError
from radixserve.handler.api.core import images
from radixserve.handler.api.core.images import load_image_url

CONTENT = bytes(range(256))


class MockHost(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        route, _, query = self.path.partition("?")
        with contextlib.suppress(OSError):  # the client hangs up on purpose
            if route in ("/redirect", "/loop"):
                self.wfile.write(f"HTTP/1.0 302\r\nLocation: {unquote(query) or route}\r\n\r\n".encode())
            elif route == "/missing":
                self.send_error(404)
            elif route == "/not-http":
                self.wfile.write(b"a private banner\r\n")
            elif route.startswith("/slow"):
                self.wfile.write(b"HTTP/1.0 200\r\n" + (b"\r\n" if route == "/slow-body" else b"Slow: "))
                for _ in range(200):
                    self.wfile.write(b"x")
                    time.sleep(0.02)
                self.server.paths.append("all sent")
            else:
                self.wfile.write(b"HTTP/1.0 200\r\n\r\n" + CONTENT)


@contextlib.contextmanager
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHost) as server:
        server.paths, server.address = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def host():
    with serve() as server:
        yield server


def refusal(url, allowed_hosts=()):
    with pytest.raises(RequestError) as caught:
        load_image_url(url, allowed_hosts)
    assert caught.value.field == "messages"
    return caught.value.message


def test_data_urls_need_no_host():
    encoded = base64.b64encode(CONTENT).decode()
    for spelling in (encoded, encoded.rstrip("="), base64.encodebytes(CONTENT).decode()):
        assert load_image_url(f"data:image/png;base64,{spelling}", ()) == CONTENT
    assert "not valid base64" in refusal("data:image/png;base64,é*")
    assert "must look like" in refusal("data:image/png,raw")


def test_only_listed_hosts_are_asked(host):
    url = f"http://{host.address}/a picture é?size=2"
    for allowed in ((), ["localhost"], ["127.0.0"], [f"{host.address}0"]):
        assert "image_hosts" in refusal(url, allowed)
    assert "no user name" in refusal(f"http://localhost@{host.address}/", ["localhost", host.address])
    assert host.paths == []
    assert load_image_url(url, ["127.0.0.1"]) == load_image_url(url, [host.address]) == CONTENT
    assert host.paths == ["/a%20picture%20%C3%A9?size=2"] * 2


def test_each_redirect_is_checked(host, tmp_path):
    redirect = f"http://{host.address}/redirect?"
    assert load_image_url(redirect + "/picture", [host.address]) == CONTENT
    with serve() as other:
        url = f"{redirect}http://{other.address}/picture"
        assert "image_hosts" in refusal(url, [host.address])
        assert other.paths == []
        assert load_image_url(url, [host.address, other.address]) == CONTENT
    assert "must be a data, http or https URL" in refusal(redirect + tmp_path.as_uri(), [host.address])
    assert "redirects more than" in refusal(f"http://{host.address}/loop", [host.address])


def test_files_and_malformed_urls_are_refused(tmp_path):
    for url in (tmp_path.as_uri(), str(tmp_path), ""):
        assert "must be a data, http or https URL" in refusal(url)
    for url in ("http://[", "http://localhost:port/"):
        assert "malformed" in refusal(url)


def test_a_failing_host_is_named_but_not_quoted(host):
    assert "status 404" in refusal(f"http://{host.address}/missing", [host.address])
    assert refusal(f"http://{host.address}/not-http", [host.address]).endswith("fetched: BadStatusLine")


def test_bytes_are_capped(host, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", len(CONTENT) - 1)
    assert "larger than 255 bytes" in refusal(f"http://{host.address}/picture", [host.address])
    assert "larger than 255 bytes" in refusal(f"data:;base64,{base64.b64encode(CONTENT).decode()}")


@pytest.mark.parametrize("path", ["/slow-headers", "/slow-body"])
def test_a_host_that_drips_bytes_is_cut_off(host, monkeypatch, path):
    monkeypatch.setattr(images, "MAX_FETCH_SECONDS", 0.2)
    assert "took more than 0.2 s" in refusal(f"http://{host.address}{path}", [host.address])
    assert "all sent" not in host.paths
