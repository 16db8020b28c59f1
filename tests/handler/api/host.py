"""Drives the service as TorchServe would, without a server."""

import json
import uuid

from radixserve.handler.api.core.transport import HttpRequest
from radixserve.handler.api.server.service import Service


def named_events(stream):
    """Of Responses and Messages, which give each event's type twice."""
    *events, rest = [event.split(b"\n") for event in stream.split(b"\n\n")]
    parsed = [json.loads(data.removeprefix(b"data: ")) for _, data in events]
    assert [name.decode() for name, _ in events] == [f"event: {event['type']}" for event in parsed]
    assert rest == [b""]
    return parsed


class Host:
    def __init__(self, engine, keys=None, batch_size=None, holds_status=False):
        self.service = Service(engine, "tiny", lambda outputs: None, keys, batch_size, holds_status)

    def open(self, path, body, content_type="application/json", key="", method=""):
        request_id = uuid.uuid4().hex
        encoded = json.dumps(body).encode() if isinstance(body, dict) else body
        self.service.open(request_id, HttpRequest(path, content_type, encoded, f"Bearer {key}", method))
        return request_id

    def read(self, request_id):
        """The status, and the reply's JSON or its list of events."""
        received = b""
        while True:
            self.service.advance()
            if reply := self.service.reply(request_id):
                received += reply.take_piece()
                if reply.is_delivered:
                    break
        self.service.close(request_id)
        if not reply.is_event_stream:
            return reply.status, json.loads(received)
        if received.startswith(b"event: "):
            return reply.status, named_events(received)
        *events, done, rest = received.split(b"\n\n")
        assert (done, rest) == (b"data: [DONE]", b"")
        return reply.status, [json.loads(event.removeprefix(b"data: ")) for event in events]

    def call(self, path, body, content_type="application/json", key=""):
        return self.read(self.open(path, body, content_type, key))

    def post(self, path, **fields):
        status, reply = self.call(f"v1/{path}", fields)
        assert status == 200, reply
        return reply
