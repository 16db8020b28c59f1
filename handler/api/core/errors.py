"""Failures, before a protocol gives them its shape."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from radixserve.engine.types.errors import ContextLengthError, RequestError
from radixserve.engine.types.faults import log_fault

# Some messages quote what the client sent, and an error's status can't go with a reply in several pieces.
_MAX_MESSAGE_CHARACTERS = 2000
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"X-Should-Retry": "false"},  # OpenAI's clients would otherwise spend the deadline again
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message[:_MAX_MESSAGE_CHARACTERS].encode(errors="replace").decode()
        self.field = field
        self.code = code

    @property
    def headers(self) -> Mapping[str, str]:
        return _HEADERS.get(self.status, {})

    @property
    def kind(self) -> str:
        if self.status >= 500:
            return "server_error"
        return "rate_limit_error" if self.status == 429 else "invalid_request_error"


def to_api_error(error: BaseException) -> ApiError:
    """What to tell the client. A fault of ours is logged, less its message, which may quote a prompt."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        return ApiError(400, str(error), error.field, code)
    if isinstance(error, RecursionError):
        return ApiError(400, "the request is nested too deeply")
    log_fault("A request", error)
    return ApiError(500, "the server failed on this request; its log has the cause")


@contextmanager
def renamed_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Blame the field that the client sent, where the engine knows it by another name."""
    try:
        yield
    except RequestError as error:
        name, bracket, rest = error.field.partition("[")
        field = names.get(error.field) or names.get(name, name) + bracket + rest
        raise type(error)(field, error.message) from None
