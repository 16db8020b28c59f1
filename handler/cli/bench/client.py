"""Sending requests.

The client may share cores with the server, so while the clock runs it only records bytes. It uses a
blocking thread for each stream: waking an event loop for a token costs about three times as much.
"""

import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from radixserve.handler.cli.bench.errors import BenchError
from radixserve.handler.cli.bench.replies import Read, TimedReply, excerpt, parse_reply
from radixserve.handler.cli.bench.workloads import Request, Vocabulary
from radixserve.handler.client import Client, ClientError, Refusal


@dataclass(frozen=True)
class Server:
    label: str
    url: str  # the base URL, before /completions
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    extra_body: Mapping[str, Any] = field(default_factory=dict)  # a None takes that field out
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    timeout_seconds: float = 600  # of silence

    def connect(self) -> Client:
        return Client(self.url, self.api_key, self.timeout_seconds)


class _Model(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Model]


def get(server: Server, path: str) -> bytes:
    """The body at `path`, which follows the server's base URL."""
    try:
        with server.connect().open(path.removeprefix("/")) as response:
            return response.read()
    except ClientError as error:
        raise BenchError(f"{server.url}{path}: {_describe(error)}") from None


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
    """One request: encoded before the clock starts, and parsed after it stops, unless it is followed up."""

    def __init__(self, server: Server, request: Request) -> None:
        self.is_follow_up = request.is_follow_up
        self._request = request
        self._path = "completions" if request.messages is None else "chat/completions"
        fields: dict[str, Any] = {
            "model": server.model,
            "prompt": request.prompt,
            "messages": request.messages,
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "ignore_eos": request.ignore_eos or None,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if request.texts is not None:
            self._path, fields = "embeddings", {"model": server.model, "input": request.texts}
        fields |= server.extra_body
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self._body = msgspec.json.encode(self._fields)
        self._reusable_tokens = 0
        self._sent_at = 0.0
        self._reads: list[Read] = []
        self._error: str | None = None

    def follow(self, earlier: "Exchange") -> None:
        """Put the conversation so far before this request's own messages."""
        reply = earlier.reply()
        said = {"role": "assistant", "content": "".join(reply.content)}
        thought = {"reasoning_content": "".join(reply.reasoning)} if reply.reasoning else {}
        self._fields["messages"] = [*earlier._fields["messages"], said | thought, *self._fields["messages"]]
        self._body = msgspec.json.encode(self._fields)
        self._reusable_tokens = reply.prompt_tokens + reply.output_tokens

    def send(self, client: Client, due_at: float | None = None) -> None:
        # A request is timed from when it was due, so a client that falls behind hides no waiting.
        self._sent_at = time.perf_counter() if due_at is None else due_at
        try:
            with client.open(self._path, self._body) as response:
                while data := response.read1(65536):
                    self._reads.append((time.perf_counter(), data))
        except ClientError as error:
            self._error = _describe(error)

    def reply(self) -> TimedReply:
        if self._error:
            return TimedReply(self._sent_at, error=self._error)
        reply = parse_reply(self._request, self._sent_at, self._reads)
        reply.reusable_tokens = min(self._reusable_tokens, reply.prompt_tokens)
        return reply


def send_one(server: Server, request: Request) -> TimedReply:
    exchange = Exchange(server, request)
    exchange.send(server.connect())
    return exchange.reply()


def send_from_clients(
    server: Server, exchanges: Sequence[Exchange], clients: int, on_reply: Callable[[], None]
) -> None:
    """Each client sends its next request when its last one ends, and sees a conversation through."""
    conversations: list[list[Exchange]] = []
    for exchange in exchanges:
        if not exchange.is_follow_up:
            conversations.append([])
        conversations[-1].append(exchange)
    unsent = iter(conversations)
    for thread in [_start_client(server, unsent, on_reply) for _ in range(min(clients, len(conversations)))]:
        thread.join()


def send_at_rate(
    server: Server, exchanges: Sequence[Exchange], rate: float, seed: int, on_reply: Callable[[], None]
) -> None:
    """Requests arrive as a Poisson process, whether or not earlier ones have ended."""
    threads = []
    gaps, due_at = random.Random(seed), time.perf_counter()
    for exchange in exchanges:
        time.sleep(max(0, due_at - time.perf_counter()))
        threads.append(_start_client(server, iter([[exchange]]), on_reply, due_at))
        due_at += gaps.expovariate(rate)
    for thread in threads:
        thread.join()


def _start_client(
    server: Server,
    unsent: Iterator[list[Exchange]],
    on_reply: Callable[[], None],
    due_at: float | None = None,
) -> threading.Thread:
    def send_all() -> None:
        client = server.connect()
        for conversation in unsent:
            for turn, exchange in enumerate(conversation):
                if turn:
                    exchange.follow(conversation[turn - 1])
                exchange.send(client, due_at)
                on_reply()

    thread = threading.Thread(target=send_all, daemon=True)  # Ctrl-C must not wait for a slow server
    thread.start()
    return thread


def _describe(error: ClientError) -> str:
    if isinstance(error, Refusal):
        return f"HTTP {error.status}: {excerpt(error.body)}"
    return excerpt(str(error).encode(errors="replace"))
