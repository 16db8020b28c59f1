"""Clients that send request after request, some of them badly, and record what comes back."""

import json
import random
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any, Literal
from urllib.parse import urlsplit

from radixserve.handler.cli.bench.client import Server
from radixserve.handler.cli.bench.replies import excerpt

from .jobs import BAD_REQUESTS, Job

_REST_SECONDS = 0.5  # after a refusal or an error

Ending = Literal["complete", "disconnected", "rejected", "queue full", "error", "hang"]


@dataclass
class Record:
    """Times are `time.monotonic()` readings."""

    tenant: str
    job: Job | None  # None for a bad request
    sent_at: float
    ended_at: float = 0.0
    ending: Ending = "hang"
    detail: str = ""
    texts: dict[int, str] = field(default_factory=dict)  # by choice
    finish_reasons: dict[int, str] = field(default_factory=dict)
    usage: dict[str, Any] | None = None


class Client(threading.Thread):
    def __init__(self, server: Server, jobs: Sequence[Job], seed: str, stopping: threading.Event) -> None:
        """The server's label is the tenant whose key it has."""
        super().__init__(daemon=True)
        self.records: list[Record] = []
        self._server, self._jobs, self._stopping = server, jobs, stopping
        self._random = random.Random(seed)

    def run(self) -> None:
        while not self._stopping.is_set():
            job = self._random.choice(self._jobs) if self._random.random() < 0.95 else None
            self.records.append(record := Record(self._server.label, job, time.monotonic()))
            address = urlsplit(self._server.url).netloc
            try:
                with closing(HTTPConnection(address, timeout=self._server.timeout_seconds)) as connection:
                    record.ending = (
                        self._ask(connection, record, job) if job else self._offend(connection, record)
                    )
            except TimeoutError:
                record.ending = "hang"
            except (OSError, HTTPException, ValueError, LookupError) as error:
                record.ending, record.detail = "error", f"{type(error).__name__}: {error}"
            record.ended_at = time.monotonic()
            if record.ending in ("error", "queue full"):
                self._stopping.wait(_REST_SECONDS)

    def _offend(self, connection: HTTPConnection, record: Record) -> Ending:
        path, body, status = self._random.choice([*BAD_REQUESTS, ("/completions", b'{"prompt": "a"}', 401)])
        self._send(connection, path, body, "not-one-of-the-keys" if status == 401 else self._server.api_key)
        response = connection.getresponse()
        if response.status != status:
            return _refusal(response, record)
        record.detail = json.load(response)["error"]["message"]
        return "rejected"

    def _ask(self, connection: HTTPConnection, record: Record, job: Job) -> Ending:
        draw = self._random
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
        self._send(connection, job.path, json.dumps(body).encode(), self._server.api_key)
        if leaves and not streams:
            time.sleep(draw.choice([0, 0.05, 1]))
            return "disconnected"
        response = connection.getresponse()
        if response.status != 200:
            return _refusal(response, record)
        if streams:
            return _read_stream(response, record, draw.randint(1, 4) if leaves else None)
        return "complete" if _take(json.load(response), record) else "error"

    def _send(self, connection: HTTPConnection, path: str, body: bytes, key: str | None) -> None:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        connection.request("POST", urlsplit(self._server.url).path + path, body, headers)


def _refusal(response: HTTPResponse, record: Record) -> Ending:
    record.detail = f"HTTP {response.status}: {excerpt(response.read())}"
    return "queue full" if response.status == 429 else "error"


def _read_stream(response: HTTPResponse, record: Record, max_events: int | None) -> Ending:
    with response:
        for count, line in enumerate((line for line in response if line.startswith(b"data:")), start=1):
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
