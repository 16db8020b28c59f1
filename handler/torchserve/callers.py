"""How a request comes in and its reply goes out, for each kind of caller that TorchServe has.

The `radixserve-` headers and the status 102 are agreed with handler/launch/files/fixes/Caller.groovy.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.transport import HttpReply, HttpRequest
from radixserve.handler.torchserve import METHOD_HEADER, PATH_HEADER
from radixserve.handler.torchserve.front_end_fixes import has_fixes

if TYPE_CHECKING:
    from radixserve.handler.api.server.exchange import Exchange

# What a gRPC client takes by default, less the message's own framing. TorchServe takes 6.5 MB from a worker.
MAX_GRPC_MESSAGE_BYTES = 4 * 2**20 - 16
# An error travels escaped in gRPC's metadata, of which a client takes 8 KiB.
_MAX_GRPC_ERROR_CHARACTERS = 500
_WORKER_STOPPED = ApiError(
    503,
    "the worker has stopped: it failed, or its model was scaled down or unregistered",
    code="worker_stopped",
)


@dataclass(frozen=True)
class Piece:
    """One call's answer to one request. TorchServe hangs a REST client whose first piece is `last`."""

    body: bytes = b""
    kind: Literal["more", "last", "whole"] = "more"
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


NOTHING_YET = Piece(status=102)
DROP_CLIENT = Piece(kind="last", headers={"radixserve-drop": "1"})


class Caller:
    is_blocked = False  # the client has yet to read much of what it was sent

    def note_headers(self, headers: Mapping[str, Any]) -> None:
        if has_fixes():
            self.is_blocked = headers.get("radixserve-blocked") == "1"

    def read(self, headers: Mapping[str, Any], parameters: Mapping[str, Any]) -> HttpRequest:
        raise NotImplementedError

    def take_piece(self, exchange: "Exchange", reply: HttpReply) -> Piece | None:
        """None sends nothing, not even a status."""
        raise NotImplementedError


class RestCaller(Caller):
    def read(self, headers: Mapping[str, Any], parameters: Mapping[str, Any]) -> HttpRequest:
        given = _text_headers(headers)
        body = parameters.get("body", parameters.get("data"))  # `curl -F data=@file` is a TorchServe custom
        # In TorchServe's spelling only: another would be the client's.
        path = str(headers.get("url_path", "")) or given.get(PATH_HEADER, "")
        key = given.get("x-api-key")  # as Anthropic's clients send it
        authorization = given.get("authorization") or (f"Bearer {key}" if key else "")
        return HttpRequest(
            path,
            given.get("content-type", ""),
            body,
            authorization,
            given.get(METHOD_HEADER, ""),
            _form(parameters),
        )

    def take_piece(self, exchange: "Exchange", reply: HttpReply) -> Piece:
        is_first = not reply.has_started
        body = reply.take_piece()
        if not is_first:
            return Piece(body, "last" if reply.is_delivered else "more")
        if reply.is_delivered:
            return Piece(body, "whole", reply.status, reply.headers)
        headers = reply.headers
        if has_fixes():
            headers["radixserve-ending-if-cut"] = exchange.write_error(_WORKER_STOPPED, reply).decode()
        return Piece(body, "more", reply.status, headers)


class DescribingCaller(RestCaller):
    """`customized=true` on the management port, which has no tenant's key."""

    def read(self, headers: Mapping[str, Any], parameters: Mapping[str, Any]) -> HttpRequest:
        return HttpRequest("health", "", b"")


class GrpcCaller(Caller):
    """`Predictions`, whose one message is the body that REST would give."""

    def read(self, headers: Mapping[str, Any], parameters: Mapping[str, Any]) -> HttpRequest:
        def text(name: str) -> str:
            return bytes(parameters.get(name, b"")).decode(errors="replace")

        body = parameters.get("data", parameters.get("body", b""))
        authorization = text("authorization") or _text_headers(headers).get("authorization", "")
        return HttpRequest(text("path"), text("content-type"), body, authorization, form=_form(parameters))

    def take_piece(self, exchange: "Exchange", reply: HttpReply) -> Piece | None:
        if reply.num_unsent_bytes > MAX_GRPC_MESSAGE_BYTES:
            advice = "use StreamPredictions" if has_fixes() else "use REST"
            message = f"the reply is larger than one gRPC message, {MAX_GRPC_MESSAGE_BYTES:,} bytes: {advice}"
            exchange.error = ApiError(413, message, code="reply_too_large")
            reply.fail(exchange.error, exchange.write_error)
        if not reply.is_complete:
            return None
        body = b"".join(iter(reply.take_piece, b""))
        if exchange.error and has_fixes():  # otherwise TorchServe can only say OK, and the body has the error
            return _grpc_failure(exchange.error)
        return Piece(body, "last")


class GrpcStreamCaller(GrpcCaller):
    """`StreamPredictions`, whose messages add up to the body that REST would give."""

    _partial_event = b""

    def take_piece(self, exchange: "Exchange", reply: HttpReply) -> Piece | None:
        if not reply.has_unsent and not reply.is_complete:
            return None
        body, self._partial_event = self._partial_event + reply.take_piece(), b""
        if reply.is_delivered and exchange.error:
            return _grpc_failure(exchange.error, body if reply.is_event_stream else b"")
        if not reply.is_delivered and reply.is_event_stream and b"\n\n" in body:
            events, end, self._partial_event = body.rpartition(b"\n\n")
            body = events + end
        return Piece(body, "last" if reply.is_delivered else "more")


_CALLERS = {
    "rest": RestCaller,
    "describe": DescribingCaller,
    "grpc": GrpcCaller,
    "grpc-stream": GrpcStreamCaller,
}


def identify_caller(headers: Mapping[str, Any]) -> Caller:
    if has_fixes():
        return _CALLERS[headers["radixserve-caller"]]()
    # Netty gives every HTTP request a length. TorchServe ends any gRPC call at its first message.
    is_http = not _text_headers(headers).keys().isdisjoint(("content-length", "url_path", "describe"))
    return RestCaller() if is_http else GrpcCaller()


def _form(parameters: Mapping[str, Any]) -> dict[str, bytes]:
    return {name: value for name, value in parameters.items() if name not in ("body", "data")}


def _text_headers(headers: Mapping[str, Any]) -> dict[str, str]:
    """TorchServe puts the names of a form's fields among the headers, with values that aren't strings."""
    return {name.lower(): value for name, value in headers.items() if isinstance(value, str)}


def _grpc_failure(error: ApiError, last_events: bytes = b"") -> Piece:
    description = f"{error.code or error.kind}: {error.message}"[:_MAX_GRPC_ERROR_CHARACTERS]
    return Piece(last_events, "last", error.status, {"radixserve-error": description})
