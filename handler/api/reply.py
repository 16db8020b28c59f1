"""A reply on its way to the client."""

from typing import Any, Self

import msgspec

from radixserve.handler.api.errors import ApiError

# TorchServe drops the worker's connection if one reply hands it more than max_response_size at once.
MAX_PIECE_BYTES = 1 << 20


class Reply:
    """The bytes that are yet to be sent. `status` and `content_type` count until the first piece goes."""

    def __init__(self, *, is_event_stream: bool = False) -> None:
        self.status = 200
        self.is_event_stream = is_event_stream
        self.has_started = False
        self.is_complete = False
        self._unsent = bytearray()

    @classmethod
    def whole(cls, value: Any) -> Self:
        reply = cls()
        reply.write(value)
        reply.end()
        return reply

    @classmethod
    def refusal(cls, error: ApiError) -> Self:
        reply = cls()
        reply.fail(error)
        return reply

    @property
    def content_type(self) -> str:
        return "text/event-stream; charset=utf-8" if self.is_event_stream else "application/json"

    @property
    def is_delivered(self) -> bool:
        return self.is_complete and not self._unsent

    def write(self, value: Any) -> None:
        encoded = msgspec.json.encode(value)
        self._unsent += b"data: %b\n\n" % encoded if self.is_event_stream else encoded

    def end(self) -> None:
        self._unsent += b"data: [DONE]\n\n" if self.is_event_stream else b"\n"
        self.is_complete = True

    def fail(self, error: ApiError) -> None:
        """End with an error: under its own status if none has been sent, or else in the body alone."""
        if not self.has_started:
            self.status, self.is_event_stream = error.status, False
            self._unsent.clear()
        self.write(error.to_json())
        self.end()

    def take_piece(self) -> bytes:
        self.has_started = True
        piece = bytes(self._unsent[:MAX_PIECE_BYTES])
        del self._unsent[:MAX_PIECE_BYTES]
        return piece
