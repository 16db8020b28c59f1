"""Sending requests. The client may share cores with the server, so it only records bytes while timing."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from radixserve.handler.bench.errors import BenchError
from radixserve.handler.bench.replies import Read, Reply, excerpt, parse_reply
from radixserve.handler.bench.workloads import Request, Vocabulary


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


def open_session(server: Server) -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if server.api_key:
        headers["Authorization"] = f"Bearer {server.api_key}"
    return aiohttp.ClientSession(
        headers=headers,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=server.timeout_seconds, sock_read=server.timeout_seconds),
    )


async def find_model(server: Server) -> str:
    """The name of the server's only model."""
    url = f"{server.url}/models"
    try:
        async with open_session(server) as session, session.get(url, allow_redirects=False) as response:
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BenchError(f"{url}: {_describe(error, server)}") from None
    advice = "Check the URL and --api-key, or name the model with --model."
    if response.status != 200:
        raise BenchError(f"{url}: HTTP {response.status}: {excerpt(body)}\n{advice}")
    try:
        names = [model.id for model in msgspec.json.decode(body, type=_ModelList).data]
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise BenchError(f"{url} is not a list of models: {excerpt(body)}\n{advice}") from None
    if len(names) != 1:
        raise BenchError(f"{url} lists {len(names)} models {names[:10]}: choose one with --model")
    return names[0]


class Exchange:
    """One request: encoded before the clock starts, and parsed after it stops."""

    def __init__(self, server: Server, request: Request) -> None:
        self._server, self._request = server, request
        self._url = server.url + ("/completions" if request.messages is None else "/chat/completions")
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

    async def send(self, session: aiohttp.ClientSession, due_at: float | None = None) -> None:
        # A request is timed from when it was due, so a client that falls behind hides no waiting.
        self._sent_at = time.perf_counter() if due_at is None else due_at
        try:
            async with session.post(self._url, data=self._body, allow_redirects=False) as response:
                if response.status != 200:
                    self._error = f"HTTP {response.status}: {excerpt(await response.read())}"
                    return
                while data := await response.content.readany():
                    self._reads.append((time.perf_counter(), data))
        except (aiohttp.ClientError, TimeoutError) as error:
            self._error = _describe(error, self._server)

    def reply(self) -> Reply:
        if self._error:
            return Reply(self._sent_at, error=self._error)
        return parse_reply(self._request, self._sent_at, self._reads)


async def send_one(server: Server, request: Request) -> Reply:
    exchange = Exchange(server, request)
    async with open_session(server) as session:
        await exchange.send(session)
    return exchange.reply()


async def send_from_clients(
    session: aiohttp.ClientSession, exchanges: Sequence[Exchange], clients: int, on_reply: Callable[[], None]
) -> None:
    """Each client sends its next request when its last one ends."""
    unsent = iter(exchanges)

    async def client() -> None:
        for exchange in unsent:
            await exchange.send(session)
            on_reply()

    await asyncio.gather(*(client() for _ in range(min(clients, len(exchanges)))))


async def send_at_rate(
    session: aiohttp.ClientSession,
    exchanges: Sequence[Exchange],
    rate: float,
    seed: int,
    on_reply: Callable[[], None],
) -> None:
    """Requests arrive as a Poisson process, whether or not earlier ones have ended."""

    async def send(exchange: Exchange, due_at: float) -> None:
        await exchange.send(session, due_at)
        on_reply()

    gaps, due_at = random.Random(seed), time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for exchange in exchanges:
            await asyncio.sleep(due_at - time.perf_counter())
            tasks.create_task(send(exchange, min(due_at, time.perf_counter())))
            due_at += gaps.expovariate(rate)


def _describe(error: Exception, server: Server) -> str:
    if isinstance(error, TimeoutError):
        return f"the server was silent for {server.timeout_seconds:g} s"
    return excerpt(f"{type(error).__name__}: {error}".encode(errors="replace"))
