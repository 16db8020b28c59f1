"""What a transport hands to the API, and what it takes back."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from radixserve.handler.api.core.errors import ApiError

# TorchServe drops the worker's connection if one reply hands it more than max_response_size at once.
MAX_PIECE_BYTES = 1 << 20
# Past this, preparing a request takes long enough for running streams to notice.
_SHORT_BODY_BYTES = 32 * 1024

# A protocol's last bytes for a reply that has failed, which may have started, and may be a stream.
ErrorWriter = Callable[[ApiError, "HttpReply"], bytes]


@dataclass(frozen=True)
class HttpRequest:
    path: str  # what follows the model's version in the URL
    content_type: str
    body: bytes | None = field(repr=False)  # None if it came as a form, which the host has taken apart
    authorization: str = field(default="", repr=False)
    method: str = ""  # where the transport tells
    form: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    @property
    def num_bytes(self) -> int:
        return len(self.body or b"") + sum(map(len, self.form.values()))

    @property
    def is_short(self) -> bool:
        return self.num_bytes <= _SHORT_BODY_BYTES


class HttpReply:
    """The bytes that are yet to be sent. The status and headers count until the first piece goes."""

    def __init__(self, *, is_event_stream: bool = False) -> None:
        self.status = 200
        self.is_event_stream = is_event_stream
        self.content_type = "application/json"  # unless it is a stream
        self.has_started = False
        self.is_complete = False
        self.num_unsent_bytes = 0
        self._error_headers: Mapping[str, str] = {}
        self._unsent: deque[bytes | memoryview] = deque()  # joining a large reply would stall the streams

    @classmethod
    def whole(cls, value: Any) -> Self:
        reply = cls()
        reply.write([msgspec.json.encode(value), b"\n"], is_last=True)
        return reply

    @property
    def headers(self) -> dict[str, str]:
        content_type = "text/event-stream; charset=utf-8" if self.is_event_stream else self.content_type
        return {"content-type": content_type, **self._error_headers}

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def is_delivered(self) -> bool:
        return self.is_complete and not self._unsent

    def write(self, parts: Iterable[bytes], *, is_last: bool) -> None:
        for part in parts:
            self._unsent.append(part)
            self.num_unsent_bytes += len(part)
        self.is_complete = is_last

    def fail(self, error: ApiError, write_error: ErrorWriter) -> None:
        """End with an error: under its own status if none has been sent, or else in the body alone."""
        if not self.has_started:
            self.status, self._error_headers, self.is_event_stream = error.status, error.headers, False
            self.content_type = "application/json"
            self._unsent.clear()
            self.num_unsent_bytes = 0
        self.write([write_error(error, self)], is_last=True)

    def take_piece(self) -> bytes:
        self.has_started = True
        if self.num_unsent_bytes <= MAX_PIECE_BYTES:
            whole, self.num_unsent_bytes = b"".join(self._unsent), 0
            self._unsent.clear()
            return whole
        piece = bytearray()
        while self._unsent and (room := MAX_PIECE_BYTES - len(piece)):
            if len(part := self._unsent.popleft()) > room:
                self._unsent.appendleft(memoryview(part)[room:])
            piece += part[:room]
        self.num_unsent_bytes -= len(piece)
        return bytes(piece)
