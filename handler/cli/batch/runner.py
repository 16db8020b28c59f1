"""Sends the requests that have no result yet, in an order that suits the prefix cache."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.pool import ThreadPool

import msgspec
import urllib3

from radixserve.handler.cli.batch.lines import Line
from radixserve.handler.cli.batch.results import Failure, Response
from radixserve.handler.client import Client, ClientError, Refusal

# A full queue or a restart of the worker is no fault of a line. This waits up to about five minutes.
RETRIES = urllib3.Retry(
    total=60,
    connect=2,
    read=2,
    other=0,
    allowed_methods=None,
    status_forcelist=(429, 503),
    backoff_factor=0.25,
    backoff_max=5,
    raise_on_status=False,
)

Outcome = tuple[Line, Response | None, Failure | None]


class _Error(msgspec.Struct):
    message: str
    code: str | int | None = None
    type: str | None = None


class _Reply(msgspec.Struct):
    error: _Error | None = None
    status: int | str | None = None  # of an error that came after a 200


def send_all(client: Client, lines: Sequence[Line], concurrency: int) -> Iterator[Outcome]:
    """In sorted order each shared prefix is needed for one stretch, so it is computed once."""
    yield from (_failed(line, None, "invalid_request", line.problem) for line in lines if line.problem)
    ordered = sorted((line for line in lines if not line.problem), key=lambda line: line.prompt)
    with ThreadPool(concurrency) as pool:  # its threads are daemons, so Ctrl-C waits for no reply
        yield from pool.imap_unordered(partial(_send, client), ordered)


def _send(client: Client, line: Line) -> Outcome:
    """Raises ClientError if the server is out of reach."""
    problem = None
    try:
        with client.open(line.path, line.body) as reply:
            status, request_id, body = reply.status, reply.headers.get("x-request-id"), reply.read()
    except Refusal as refusal:
        status, request_id, body, problem = refusal.status, refusal.request_id, refusal.body, str(refusal)
    except ClientError as loss:
        with suppress(Refusal):  # any answer shows that the server is there
            client.get("models")
        return _failed(line, None, "connection_lost", str(loss))
    try:
        parsed = msgspec.json.decode(body, type=_Reply)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return _failed(line, None, "invalid_response", problem or "the server's reply is not a JSON object")
    if parsed.error and isinstance(parsed.status, int):
        status = parsed.status
    response = Response(status, request_id, msgspec.Raw(msgspec.json.format(body, indent=-1)))
    if error := parsed.error:
        return _failed(line, response, str(error.code or error.type or status), error.message)
    return _failed(line, response, str(status), problem) if problem else (line, response, None)


def _failed(line: Line, response: Response | None, code: str, problem: str) -> Outcome:
    return line, response, Failure(code, f"line {line.number}: {problem}")
