"""Sending requests.

The client may share cores with the server, so while the clock runs it only records bytes. It uses a
blocking thread for each stream: waking an event loop for a token costs about three times as much.
"""

import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec

from radixserve.handler.cli.bench.errors import BenchError
from radixserve.handler.cli.bench.replies import Read, Reply, excerpt, parse_reply
from radixserve.handler.cli.bench.workloads import Request, Vocabulary

_NETWORK_ERRORS = (OSError, HTTPException, UnicodeError)  # the last, for a malformed host name


@dataclass(frozen=True)
class Server:
    label: str
    url: str  # the base URL, before /completions
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    extra_body: Mapping[str, Any] = field(default_factory=dict)  # a None takes that field out
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    timeout_seconds: float = 600  # of silence


class _Model(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Model]


def get(server: Server, path: str) -> bytes:
    """The body at `path`, which follows the server's base URL."""
    try:
        with closing(_connect(server)) as connection:
            response = _request(connection, server, path)
            body = response.read()
    except _NETWORK_ERRORS as error:
        raise BenchError(f"{server.url}{path}: {_describe(error, server)}") from None
    if response.status != 200:
        raise BenchError(f"{server.url}{path}: HTTP {response.status}: {excerpt(body)}")
    return body


def find_model(server: Server) -> str:
    """The name of the server's only model."""
    advice = "Check the URL and --api-key, or name the model with --model."
    try:
        body = get(server, "/models")
        names = [model.id for model in msgspec.json.decode(body, type=_ModelList).data]
    except BenchError as error:
        raise BenchError(f"{error}\n{advice}") from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise BenchError(f"{server.url}/models is not a list of models: {excerpt(body)}\n{advice}") from None
    if len(names) != 1:
        raise BenchError(
            f"{server.url}/models lists {len(names)} models {names[:10]}: choose one with --model"
        )
    return names[0]


class Exchange:
    """One request: encoded before the clock starts, and parsed after it stops."""

    def __init__(self, server: Server, request: Request) -> None:
        self._server, self._request = server, request
        self._path = "/completions" if request.messages is None else "/chat/completions"
        fields = {
            "model": server.model,
            "prompt": request.prompt,
            "messages": request.messages,
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "ignore_eos": request.ignore_eos or None,
            "stream": True,
            "stream_options": {"include_usage": True},
            **server.extra_body,
        }
        self._body = msgspec.json.encode({name: value for name, value in fields.items() if value is not None})
        self._sent_at = 0.0
        self._reads: list[Read] = []
        self._error: str | None = None

    def send(self, connection: HTTPConnection, due_at: float | None = None) -> None:
        # A request is timed from when it was due, so a client that falls behind hides no waiting.
        self._sent_at = time.perf_counter() if due_at is None else due_at
        try:
            with _request(connection, self._server, self._path, self._body) as response:
                if response.status != 200:
                    self._error = f"HTTP {response.status}: {excerpt(response.read())}"
                    return
                while data := response.read1(65536):
                    self._reads.append((time.perf_counter(), data))
        except _NETWORK_ERRORS as error:
            self._error = _describe(error, self._server)
            connection.close()  # the next request reopens it

    def reply(self) -> Reply:
        if self._error:
            return Reply(self._sent_at, error=self._error)
        return parse_reply(self._request, self._sent_at, self._reads)


def send_one(server: Server, request: Request) -> Reply:
    exchange = Exchange(server, request)
    with closing(_connect(server)) as connection:
        exchange.send(connection)
    return exchange.reply()


def send_from_clients(
    server: Server, exchanges: Sequence[Exchange], clients: int, on_reply: Callable[[], None]
) -> None:
    """Each client sends its next request when its last one ends."""
    unsent = iter(exchanges)
    for thread in [_start_client(server, unsent, on_reply) for _ in range(min(clients, len(exchanges)))]:
        thread.join()


def send_at_rate(
    server: Server, exchanges: Sequence[Exchange], rate: float, seed: int, on_reply: Callable[[], None]
) -> None:
    """Requests arrive as a Poisson process, whether or not earlier ones have ended."""
    threads = []
    gaps, due_at = random.Random(seed), time.perf_counter()
    for exchange in exchanges:
        time.sleep(max(0, due_at - time.perf_counter()))
        threads.append(_start_client(server, iter([exchange]), on_reply, due_at))
        due_at += gaps.expovariate(rate)
    for thread in threads:
        thread.join()


def _start_client(
    server: Server, unsent: Iterator[Exchange], on_reply: Callable[[], None], due_at: float | None = None
) -> threading.Thread:
    def client() -> None:
        with closing(_connect(server)) as connection:
            for exchange in unsent:
                exchange.send(connection, due_at)
                on_reply()

    thread = threading.Thread(target=client, daemon=True)  # Ctrl-C must not wait for a slow server
    thread.start()
    return thread


def _connect(server: Server) -> HTTPConnection:
    parts = urlsplit(server.url)
    kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    return kind(parts.netloc, timeout=server.timeout_seconds)


def _request(
    connection: HTTPConnection, server: Server, path: str, body: bytes | None = None
) -> HTTPResponse:
    headers = {"Content-Type": "application/json"} if body else {}
    if server.api_key:
        headers["Authorization"] = f"Bearer {server.api_key}"
    target = quote(urlsplit(server.url).path, safe="/%:@") + path
    connection.request("POST" if body else "GET", target, body, headers)
    return connection.getresponse()


def _describe(error: Exception, server: Server) -> str:
    if isinstance(error, TimeoutError):
        return f"the server was silent for {server.timeout_seconds:g} s"
    return excerpt(f"{type(error).__name__}: {error}".encode(errors="replace"))
