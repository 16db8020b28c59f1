"""Clients that send request after request, some of them badly, and record what comes back."""

import json
import random
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from radixserve.handler.cli.bench.client import Server
from radixserve.handler.cli.bench.replies import excerpt

from .jobs import BAD_REQUESTS, Job

_REST_SECONDS = 0.5  # after a refusal or an error

Ending = Literal["complete", "disconnected", "rejected", "queue full", "stuck", "managed", "error", "hang"]


@dataclass
class Record:
    """Times are `time.monotonic()` readings."""

    tenant: str
    job: Job | None  # None for a request that generates nothing
    sent_at: float
    ended_at: float = 0.0
    ending: Ending = "hang"
    detail: str = ""
    texts: dict[int, str] = field(default_factory=dict)  # by choice
    finish_reasons: dict[int, str] = field(default_factory=dict)
    usage: dict[str, Any] | None = None
    is_grpc: bool = False


class Plan(NamedTuple):
    path: str
    body: bytes
    streams: bool
    max_events: int | None  # after which the client leaves. It leaves an unstreamed reply unread


class Client(threading.Thread):
    def __init__(self, server: Server, jobs: Sequence[Job], seed: str, stopping: threading.Event) -> None:
        """The server's label is the tenant whose key it has."""
        super().__init__(daemon=True)
        self.records: list[Record] = []
        self._server, self._jobs, self._stopping = server, jobs, stopping
        self._random = random.Random(seed)

    def run(self) -> None:
        while not self._stopping.is_set():
            self.records.append(record := Record(self._server.label, None, time.monotonic()))
            try:
                record.ending = self._exchange(record)
            except TimeoutError:
                record.ending = "hang"
            except (OSError, HTTPException, ValueError, LookupError) as error:
                record.ending, record.detail = "error", f"{type(error).__name__}: {error}"
            record.ended_at = time.monotonic()
            if record.ending in ("error", "queue full", "managed"):
                self._stopping.wait(_REST_SECONDS)

    def _exchange(self, record: Record) -> Ending:
        with self._connect() as connection:
            return (
                self._ask(connection, record) if self._draw_job(record) else self._offend(connection, record)
            )

    def _address(self, port_offset: int) -> str:
        url = urlsplit(self._server.url)
        return f"{url.hostname}:{(url.port or 0) + port_offset}"

    def _connect(self, port_offset: int = 0) -> closing[HTTPConnection]:
        return closing(HTTPConnection(self._address(port_offset), timeout=self._server.timeout_seconds))

    def _draw_job(self, record: Record) -> bool:
        """False if the request is to be a bad one."""
        record.job = self._random.choice(self._jobs) if self._random.random() < 0.95 else None
        return record.job is not None

    def _draw_offence(self) -> tuple[str, bytes, int, str | None]:
        path, body, status = self._random.choice([*BAD_REQUESTS, ("/completions", b'{"prompt": "a"}', 401)])
        return path, body, status, "not-one-of-the-keys" if status == 401 else self._server.api_key

    def _draw_request(self, record: Record) -> Plan:
        job, draw = record.job, self._random
        assert job
        streams, leaves = draw.random() < 0.6, draw.random() < 0.1
        extras = [{}] * 6 + [
            {"priority": -1},
            {"cache_salt": str(draw.getrandbits(64))},
            {"pin_seconds": 5},
            {"prediction": {"type": "content", "content": job.texts[0][:30] + "?" + job.texts[0][30:]}},
        ]
        body = {**job.body, **draw.choice(extras)}
        if streams:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return Plan(job.path, json.dumps(body).encode(), streams, draw.randint(1, 4) if leaves else None)

    def _offend(self, connection: HTTPConnection, record: Record) -> Ending:
        path, body, status, key = self._draw_offence()
        self._send(connection, path, body, key)
        response = connection.getresponse()
        if response.status != status:
            return read_refusal(response, record)
        record.detail = json.load(response)["error"]["message"]
        return "rejected"

    def _ask(self, connection: HTTPConnection, record: Record) -> Ending:
        plan = self._draw_request(record)
        self._send(connection, plan.path, plan.body, self._server.api_key)
        if plan.max_events and not plan.streams:
            time.sleep(self._random.choice([0, 0.05, 1]))
            return "disconnected"
        with connection.getresponse() as response:
            if response.status != 200:
                return read_refusal(response, record)
            return (
                read_events(response, record, plan.max_events)
                if plan.streams
                else read_whole(response.read(), record)
            )

    def _send(self, connection: HTTPConnection, path: str, body: bytes, key: str | None) -> None:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        connection.request("POST", urlsplit(self._server.url).path + path, body, headers)


def read_refusal(response: HTTPResponse, record: Record) -> Ending:
    record.detail = f"HTTP {response.status}: {excerpt(response.read())}"
    return "queue full" if response.status == 429 else "error"


def read_whole(body: bytes, record: Record) -> Ending:
    return "complete" if _take(json.loads(body), record) else "error"


def read_events(lines: Iterable[bytes], record: Record, max_events: int | None) -> Ending:
    for count, line in enumerate((line for line in lines if line.startswith(b"data:")), start=1):
        if line.strip() == b"data: [DONE]":
            return "complete"
        if not _take(json.loads(line.removeprefix(b"data:")), record):
            return "error"
        if count == max_events:
            return "disconnected"
    record.detail = "the stream broke off"
    return "error"


def _take(message: dict[str, Any], record: Record) -> bool:
    """Add an event, or a whole reply, to the record. False if it is an error."""
    if "choices" not in message:
        record.detail = excerpt(json.dumps(message).encode())
        return False
    for choice in message["choices"]:
        text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content")
        record.texts[choice["index"]] = record.texts.get(choice["index"], "") + (text or "")
        if choice.get("finish_reason"):
            record.finish_reasons[choice["index"]] = choice["finish_reason"]
    record.usage = message.get("usage") or record.usage
    return True
