"""What a transport hands to the API, and what it takes back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from radixserve.handler.api.core.errors import ApiError

# TorchServe drops the worker's connection if one reply hands it more than max_response_size at once.
MAX_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class HttpRequest:
    path: str  # what follows the model's version in the URL
    content_type: str
    body: bytes | None = field(repr=False)  # None if it came as a form, which the host has taken apart
    authorization: str = field(default="", repr=False)


class HttpReply:
    """The bytes that are yet to be sent. The status and headers count until the first piece goes."""

    def __init__(self, *, is_event_stream: bool = False, max_bytes: int | None = None) -> None:
        self.status = 200
        self.is_event_stream = is_event_stream
        self.has_started = False
        self.is_complete = False
        self._max_bytes = max_bytes
        self._num_bytes = 0
        self._error_headers: Mapping[str, str] = {}
        self._unsent = bytearray()

    @classmethod
    def whole(cls, value: Any, max_bytes: int | None = None) -> Self:
        reply = cls(max_bytes=max_bytes)
        reply.write(value)
        reply.end()
        return reply

    @property
    def headers(self) -> dict[str, str]:
        content_type = "text/event-stream; charset=utf-8" if self.is_event_stream else "application/json"
        return {"content-type": content_type, **self._error_headers}

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def is_delivered(self) -> bool:
        return self.is_complete and not self._unsent

    def count(self, num_bytes: int) -> None:
        """Count bytes that are written or held for this reply, and raise if they are too many."""
        self._num_bytes += num_bytes
        if self._max_bytes is not None and self._num_bytes > self._max_bytes:
            advice = "ask for fewer tokens, choices or logprobs"
            message = f"the reply is larger than this server's limit of {self._max_bytes:,} bytes: {advice}"
            raise ApiError(400, message, code="reply_too_large")

    def write(self, value: Any) -> None:
        encoded = self._encode(value)
        self.count(len(encoded))
        self._unsent += encoded

    def end(self) -> None:
        self._unsent += b"data: [DONE]\n\n" if self.is_event_stream else b"\n"
        self.is_complete = True

    def fail(self, error: ApiError) -> None:
        """End with an error: under its own status if none has been sent, or else in the body alone."""
        if not self.has_started:
            self.status, self._error_headers, self.is_event_stream = error.status, error.headers, False
            self._unsent.clear()
        self._unsent += self._encode(error.to_json())
        self.end()

    def take_piece(self) -> bytes:
        self.has_started = True
        piece = bytes(self._unsent[:MAX_PIECE_BYTES])
        del self._unsent[:MAX_PIECE_BYTES]
        return piece

    def _encode(self, value: Any) -> bytes:
        encoded = msgspec.json.encode(value)
        return b"data: %b\n\n" % encoded if self.is_event_stream else encoded
