"""Failures as the gateway's clients see them: its own, TorchServe's, and those that a worker met late."""

import re
from typing import Annotated

import msgspec
from aiohttp import web

from radixserve.handler.api.anthropic import errors as anthropic
from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.openai.errors import error_json

UNREADABLE_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)

_EVENT_DATA = re.compile(rb"^data: (.*)", re.MULTILINE)


class _TorchServeError(msgspec.Struct):
    code: int
    type: str
    message: str = ""


class _LateFailure(msgspec.Struct):
    status: Annotated[int, msgspec.Meta(ge=400, le=599)]


def error_response(error: ApiError, path: str) -> web.Response:
    return json_response(_encode(error, path), error.status)


def json_response(body: bytes, status: int = 200) -> web.Response:
    headers = ApiError(status, "").headers
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def error_event(error: ApiError, path: str) -> bytes:
    return b"event: error\ndata: %b\n\n" % _encode(error, path)


def unknown_model(name: str) -> ApiError:
    message = f"there is no model {name[:100]!r}: GET /v1/models lists them"
    return ApiError(404, message, "model", "model_not_found")


def lost_worker() -> ApiError:
    return ApiError(503, "the model's worker was lost before the reply was complete", code="engine_failure")


def from_torchserve(status: int, body: bytes, model: str) -> ApiError | None:
    """What a refusal means, unless it is the worker's, which clients understand as it is."""
    if not body:
        return ApiError(
            status, "the body is over TorchServe's limit" if status == 413 else "TorchServe refused"
        )
    try:
        error = msgspec.json.decode(body, type=_TorchServeError)
    except UNREADABLE_JSON:
        return None
    if error.type == "InvalidKeyException":
        return ApiError(401, "the API key is missing, wrong or expired", code="invalid_api_key")
    if status == 404:
        return unknown_model(model)
    if status >= 500:  # a full queue, or a worker that is gone
        return ApiError(503, f"the model is unavailable: {error.message}", code="unavailable")
    return ApiError(status, error.message)


def late_failure(start: bytes, is_event_stream: bool) -> web.Response | None:
    """The error that a reply begins with, under its real status.

    TorchServe sends 200 as soon as a request is queued, so the worker puts a later status into the body.
    """
    if is_event_stream:
        start = found[1] if (found := _EVENT_DATA.search(start)) else b""
    try:
        return json_response(start, msgspec.json.decode(start, type=_LateFailure).status)
    except UNREADABLE_JSON:
        return None


def _encode(error: ApiError, path: str) -> bytes:
    """In the shape of the protocol that `path` belongs to. An event of Responses must have a type."""
    if path.startswith("/v1/messages"):
        return msgspec.json.encode(anthropic.error_json(error))
    return msgspec.json.encode({"type": "error", **error_json(error)})
