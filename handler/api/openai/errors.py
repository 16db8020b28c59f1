"""Failures in the shape that OpenAI's clients read."""

import msgspec

from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.transport import HttpReply


def error_json(error: ApiError) -> JsonObject:
    return {"error": {"message": error.message, "type": error.kind, "param": error.field, "code": error.code}}


def write_error(error: ApiError, reply: HttpReply) -> bytes:
    late_status = {"status": error.status} if reply.has_started else {}
    encoded = msgspec.json.encode(error_json(error) | late_status)
    return b"data: %b\n\ndata: [DONE]\n\n" % encoded if reply.is_event_stream else encoded + b"\n"
