import socket
import struct

import pytest
import ts
from ts.protocol import otf_message_handler

from radixserve.handler.torchserve import fast_reader

END = struct.pack("!i", -1)
HEADERS = [(b"url_path", b""), (b"Name", "é".encode())]
BODY = [(b"body", b"application/json", b'{"a": 1}'), (b"data", b"", b"")]


def encode(*requests):
    def fields(*values):
        return b"".join(struct.pack("!i", len(value)) + value for value in values)

    def rows(items):
        return b"".join(fields(*item) for item in items) + END

    return (
        b"I" + b"".join(fields(name) + rows(headers) + rows(body) for name, headers, body in requests) + END
    )


def read_all(messages, num_dropped=0):
    front_end, worker = socket.socketpair()
    with front_end, worker:
        front_end.sendall(b"".join(messages))
        front_end.shutdown(socket.SHUT_WR)
        batches = [otf_message_handler.retrieve_msg(worker)[1] for _ in messages[num_dropped:]]
        with pytest.raises(SystemExit):
            otf_message_handler.retrieve_msg(worker)
    return batches


@pytest.fixture(autouse=True)
def _restore_stock_reader(monkeypatch):
    monkeypatch.setenv("TS_DECODE_INPUT_REQUEST", "false")
    for name in ("_retrieve_buffer", "_retrieve_inference_msg"):
        monkeypatch.setattr(otf_message_handler, name, getattr(otf_message_handler, name))


def test_it_reads_what_the_stock_reader_does_but_for_unchanged_headers():
    messages = [
        encode((b"a", HEADERS, BODY), (b"b", [], BODY)),
        encode((b"a", HEADERS, []), (b"c", HEADERS[:1], BODY), (b"b", [], BODY)),
        encode((b"c", [(b"url_path", b"")], []), (b"b", [], []), (b"d", [(b"flag", b"0")], [])),
        encode((b"d", [(b"flag", b"1")], [])),
        encode(),
        encode((b"a", HEADERS[1:], BODY)),
    ]
    expected = read_all(messages)
    expected[1][0]["headers"] = expected[2][0]["headers"] = []
    fast_reader.install(lambda *_: False)
    assert read_all(messages) == expected


def test_outdated_calls_are_dropped_and_their_newcomers_keep_their_headers():
    current = encode((b"a", HEADERS, []), (b"new", HEADERS, BODY))
    outdated = encode((b"a", HEADERS, BODY), (b"new", HEADERS, BODY))
    expected = read_all([current])
    fast_reader.install(lambda request_id, has_body: request_id == "a" and has_body)
    assert read_all([outdated, outdated, current], num_dropped=2) == expected


def test_another_version_keeps_its_own_reader(monkeypatch):
    stock = otf_message_handler._retrieve_inference_msg
    monkeypatch.setattr(ts, "__version__", "0.13.0")
    fast_reader.install(lambda *_: False)
    assert otf_message_handler._retrieve_inference_msg is stock
