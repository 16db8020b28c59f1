"""What HTTP asks of a connection, which TorchServe by itself doesn't do."""

import http.client
import json
import socket
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.handler.api.keyed_server import keyed  # noqa: F401
from tests.handler.torchserve.grpc_client import streamed_text

# ruff: noqa: F811

REQUEST = {"prompt": "the fox", "max_tokens": 200, "temperature": 0, "ignore_eos": True}


def encode(server, body, version="1.1", header="Accept: */*"):
    head = f"POST {urlsplit(server.base_url).path}/completions HTTP/{version}\r\nHost: test\r\n{header}\r\n"
    head += f"Authorization: Bearer {server.key}\r\nContent-Length: {len(json.dumps(body))}\r\n\r\n"
    return (head + json.dumps(body)).encode()


def replies_until_closed(server, sent):
    with socket.create_connection(("127.0.0.1", urlsplit(server.base_url).port), timeout=60) as connection:
        connection.sendall(sent)
        with connection.makefile("rb") as stream:
            kept_open = SimpleNamespace(read=stream.read, readline=stream.readline, close=int, flush=int)
            while stream.peek(1):
                reply = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: kept_open))
                reply.begin()
                yield reply.getheader("Transfer-Encoding"), reply.read()


def test_pipelined_requests_are_answered_in_order(keyed):
    sent = encode(keyed, {**REQUEST, "stream": True}) + encode(keyed, {**REQUEST, "max_tokens": 1})
    sent += encode(keyed, REQUEST, header="Connection: close")
    streamed, short, whole = (body for _, body in replies_until_closed(keyed, sent))
    assert json.loads(short)["usage"]["completion_tokens"] == 1
    assert streamed_text(streamed) == json.loads(whole)["choices"][0]["text"]


def test_too_many_pipelined_requests_close_the_connection_after_a_whole_reply(keyed):
    sent = encode(keyed, {**REQUEST, "max_tokens": 2000}) + encode(keyed, REQUEST) * 70
    ((_, body),) = replies_until_closed(keyed, sent)
    assert json.loads(body)["usage"]["completion_tokens"] == 2000


@pytest.mark.parametrize(
    ("options", "encoding"), [({"version": "1.0"}, None), ({"header": "Connection: close"}, "chunked")]
)
def test_the_connection_closes_after_the_whole_reply(keyed, options, encoding):
    ((used, body),) = replies_until_closed(keyed, encode(keyed, {**REQUEST, "stream": True}, **options))
    assert (used, streamed_text(body)) == (
        encoding,
        keyed.call("completions", REQUEST)[1]["choices"][0]["text"],
    )
