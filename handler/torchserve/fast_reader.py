"""A quicker reader for the messages that TorchServe's front end sends to its worker.

The stock reader makes a system call per field, and parses the headers of every live request on every
call. This one reads through a buffer, and gives a request's headers again only if a value has changed,
which leaves its length the same. Bodies always stay bytes.

It also drops outdated calls. The front end's queue of replies outlives a worker, so one that dies just as
it replies leaves a spare there. The front end then runs a call ahead of the next worker, which it kills at
the first reply for a request that has ended. Leaving a call unanswered puts the two back in step.
"""

import io
import logging
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

import ts
from ts.protocol import otf_message_handler

from radixserve.handler.torchserve import SUPPORTED_VERSION

# Given a request's id, and whether its body came along: has the front end missed our last reply to it?
IsOutdated = Callable[[str, bool], bool]

_END_OF_LIST = -1
_INT = struct.Struct("!i")

logger = logging.getLogger(__name__)


class FastReader:
    def __init__(self, is_outdated: IsOutdated) -> None:
        self._is_outdated = is_outdated
        self._connection: socket.socket | None = None
        self._stream: BinaryIO
        self._header_blocks: dict[bytes, bytes] = {}  # of the requests in the last call that was passed on

    def read_bytes(self, connection: socket.socket, length: int) -> bytes:
        if connection is not self._connection:
            self._connection, self._stream = connection, connection.makefile("rb")
        data = self._stream.read(length)
        if len(data) < length:
            logger.info("Frontend disconnected.")
            sys.exit(0)
        return data

    def read_batch(self, connection: socket.socket) -> list[dict[str, Any]]:
        while True:
            batch, header_blocks = self._read_call(connection)
            if not any(
                self._is_outdated(each["requestId"].decode(), bool(each["parameters"])) for each in batch
            ):
                self._header_blocks = header_blocks
                return batch
            self.read_bytes(connection, len(otf_message_handler.PREDICT_MSG))  # all that a loaded worker gets

    def _read_call(self, connection: socket.socket) -> tuple[list[dict[str, Any]], dict[bytes, bytes]]:
        batch = []
        header_blocks = {}
        while (request_id := self._read_field(connection)) is not None:
            known = self._header_blocks.get(request_id)
            block = self.read_bytes(connection, len(known)) if known else self._read_header_block(connection)
            header_blocks[request_id] = block
            headers = [] if block == known else _parse_headers(block)
            parameters = self._read_parameters(connection)
            batch.append({"requestId": request_id, "headers": headers, "parameters": parameters})
        return batch, header_blocks

    def _read_header_block(self, connection: socket.socket) -> bytes:
        block = bytearray()
        while (field := self._read_field(connection)) is not None:
            block += _INT.pack(len(field)) + field
        return bytes(block + _INT.pack(_END_OF_LIST))

    def _read_parameters(self, connection: socket.socket) -> list[dict[str, Any]]:
        parameters = []
        while (name := self._read_field(connection)) is not None:
            content_type = self._read_field(connection) or b""
            value = self._read_field(connection)
            parameters.append({"name": name.decode(), "contentType": content_type.decode(), "value": value})
        return parameters

    def _read_field(self, connection: socket.socket) -> bytes | None:
        (length,) = _INT.unpack(self.read_bytes(connection, _INT.size))
        return None if length == _END_OF_LIST else self.read_bytes(connection, length)


def _parse_headers(block: bytes) -> list[dict[str, bytes]]:
    stream, fields = io.BytesIO(block), []
    while (length := _INT.unpack(stream.read(_INT.size))[0]) != _END_OF_LIST:
        fields.append(stream.read(length))
    return [{"name": name, "value": value} for name, value in zip(fields[::2], fields[1::2], strict=True)]


def install(is_outdated: IsOutdated) -> None:
    """Replace the stock reader, if this is the version whose private functions we know."""
    if ts.__version__ != SUPPORTED_VERSION:
        logger.warning(
            "TorchServe %s is not %s: keeping its slower reader", ts.__version__, SUPPORTED_VERSION
        )
        return
    reader = FastReader(is_outdated)
    otf_message_handler._retrieve_buffer = reader.read_bytes
    otf_message_handler._retrieve_inference_msg = reader.read_batch
