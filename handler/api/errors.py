"""Failures in the shape that OpenAI clients read."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from radixserve.engine.errors import RequestError

logger = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.field = field

    def to_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.field, "code": None}}


def to_api_error(error: Exception) -> ApiError:
    """What to tell the client. A fault of ours goes to the log, and its details stay there."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(400, str(error), error.field)
    if isinstance(error, RecursionError):
        return ApiError(400, "the request is nested too deeply")
    logger.error("A request failed", exc_info=error)
    return ApiError(500, "the server failed on this request; its log has the cause")


@contextmanager
def renamed_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Blame the field that the client sent, where the engine knows it by another name."""
    try:
        yield
    except RequestError as error:
        raise RequestError(names.get(error.field, error.field), error.message) from None
