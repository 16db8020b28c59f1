"""Failures in the shape that Anthropic's clients read."""

import msgspec

from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.transport import HttpReply

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_json(error: ApiError) -> JsonObject:
    kind = _KINDS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # Clients look for these words, to know that they should shorten a history.
    cause = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    fields: JsonObject = {"type": kind, "message": cause + error.message, "code": error.code}
    if error.code:
        fields["details"] = {"error_code": error.code}
    return {"type": "error", "error": fields}


def write_error(error: ApiError, reply: HttpReply) -> bytes:
    """A stream that has started is ended by its writer instead."""
    return (
        msgspec.json.encode(error_json(error) | ({"status": error.status} if reply.has_started else {}))
        + b"\n"
    )
