from types import SimpleNamespace

import pytest

from radixserve.handler.api.core.transport import MAX_PIECE_BYTES, HttpReply
from radixserve.handler.api.openai.errors import write_error
from radixserve.handler.torchserve import outbox
from radixserve.handler.torchserve.callers import DROP_CLIENT


class Service(dict):
    """Each request's body is its reply."""

    def open(self, request_id, request):
        reply = HttpReply()
        reply.write([request.body], is_last=True)
        self[request_id] = SimpleNamespace(reply=reply, write_error=write_error)

    def reply(self, request_id):
        return self[request_id].reply

    close = dict.pop


@pytest.fixture
def box(monkeypatch):
    monkeypatch.setenv("RADIXSERVE_FRONT_END_FIXES", "1")
    return outbox.Outbox(Service())


def add(box, request_id, size, blocked="0"):
    box.note(request_id, {"radixserve-caller": "rest", "radixserve-blocked": blocked}, {"body": bytes(size)})
    return request_id


def test_large_replies_fill_a_call_only_so_far_and_small_ones_still_go(box):
    ids = [*(add(box, f"large {number}", 2 * MAX_PIECE_BYTES) for number in range(20)), add(box, "small", 9)]
    *large, small = box.take_pieces(ids)
    assert sum(len(piece.body) for piece in large if piece) == outbox.CALL_BYTES
    assert (small.body, small.kind) == (bytes(9), "whole")


def test_blocked_clients_get_nothing_and_the_furthest_behind_is_dropped_past_the_limit(box, monkeypatch):
    monkeypatch.setattr(outbox, "BACKLOG_BYTES", 100)
    assert box.take_pieces([add(box, "far behind", 500, blocked="1")]) == [None]
    assert box.take_pieces(["far behind", add(box, "behind", 50, blocked="1")]) == [DROP_CLIENT, None]
    box.note("behind", {"radixserve-blocked": "0"}, {})
    assert box.take_pieces(["behind"])[0].body == bytes(50)
