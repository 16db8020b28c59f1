"""Clients of TorchServe's other doors: gRPC, the management API, and a connection that nobody reads."""

import json
import time
from contextlib import closing
from functools import cached_property
from http.client import HTTPConnection, IncompleteRead
from typing import Any
from urllib.parse import urlsplit

import grpc

from radixserve.handler.cli.bench.client import Server

from .clients import Client, Ending, Record, read_events, read_refusal, read_whole
from .stubs import load_stubs

_GRPC_STATUSES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 404: "NOT_FOUND"}
_STUCK_SECONDS = 75  # the server waits for 60


class GrpcClient(Client):
    @cached_property
    def _stub(self) -> Any:
        channel = grpc.insecure_channel(self._address(3), [("grpc.enable_http_proxy", 0)])
        return load_stubs()["inference_pb2_grpc"].InferenceAPIsServiceStub(channel)

    def _exchange(self, record: Record) -> Ending:
        record.is_grpc, expected = True, None
        try:
            if self._draw_job(record):
                return self._ask_over_grpc(record)
            path, body, status, key = self._draw_offence()
            expected = _GRPC_STATUSES[status]
            list(self._call(self._stub.StreamPredictions, path, body, key))
        except grpc.RpcError as error:
            record.detail = f"gRPC {error.code().name}: {error.details()}"
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                return "hang"
            if error.details().startswith("queue_full"):
                return "queue full"
            return "rejected" if error.code().name == expected else "error"
        record.detail = f"gRPC OK, not {expected}"
        return "error"

    def _ask_over_grpc(self, record: Record) -> Ending:
        plan = self._draw_request(record)
        method = self._stub.StreamPredictions if plan.streams else self._stub.Predictions.future
        call = self._call(method, plan.path, plan.body, self._server.api_key)
        try:
            if plan.streams:
                lines = (line for message in call for line in message.prediction.split(b"\n"))
                return read_events(lines, record, plan.max_events)
            if plan.max_events:
                time.sleep(self._random.choice([0, 0.05, 1]))
                return "disconnected"
            return read_whole(call.result().prediction, record)
        finally:
            call.cancel()

    def _call(self, method: Any, path: str, body: bytes, key: str | None) -> Any:
        request = load_stubs()["inference_pb2"].PredictionsRequest(
            model_name=self._server.model, input={"data": body, "path": path.encode()}
        )
        return method(
            request, timeout=self._server.timeout_seconds, metadata=[("authorization", f"Bearer {key}")]
        )


class StuckReader(Client):
    """Asks for more than the sockets and the front end will hold, and reads none of it."""

    @cached_property
    def _body(self) -> bytes:
        with self._connect() as connection:
            self._send(connection, "/tokenize", b'{"prompt": "a different"}', self._server.api_key)
            word = json.load(connection.getresponse())["tokens"][-1]
        return json.dumps({"tokens": [word] * 1_200_000}).encode()

    def _exchange(self, record: Record) -> Ending:
        with self._connect() as connection:
            self._send(connection, "/detokenize", self._body, self._server.api_key)
            with connection.getresponse() as response:
                if response.status != 200:
                    return read_refusal(response, record)
                if self._stopping.wait(_STUCK_SECONDS):
                    return "stuck"
                try:
                    record.detail = f"a stuck reader was kept, with its {len(response.read()):,} bytes"
                except (IncompleteRead, ConnectionError):
                    return "stuck"
        return "error"


class Operator(Client):
    def _exchange(self, record: Record) -> Ending:
        calls = [("GET", ""), ("GET", "/all"), ("GET", "?customized=true"), ("PUT", "/1.0/set-default")]
        manage(self._server, *self._random.choice(calls))
        return "managed"


def manage(server: Server, method: str, path: str) -> None:
    """`path` follows the model's name."""
    url = urlsplit(server.url)
    with closing(
        HTTPConnection(url.hostname or "", (url.port or 0) + 1, server.timeout_seconds)
    ) as connection:
        connection.request(method, f"/models/{server.model}{path}")
        if (response := connection.getresponse()).status != 200:
            raise ConnectionError(f"{method} {path}: HTTP {response.status}: {response.read().decode()}")
