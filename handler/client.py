"""The blocking HTTP client of the commands and the launcher."""

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import urllib3


class ClientError(Exception):
    """The server can't be reached, or has refused. The message is written to be shown as it is."""


class Refusal(ClientError):
    def __init__(self, response: urllib3.BaseHTTPResponse) -> None:
        self.status, self.body = response.status, response.read()
        self.request_id = response.headers.get("x-request-id")
        try:
            body = json.loads(self.body)
            explanation = body.get("error", body)["message"]  # TorchServe's own errors have no wrapper
        except (ValueError, LookupError, TypeError, AttributeError):
            explanation = response.reason
        super().__init__(f"the server answered {self.status}: {explanation}")


class Client:
    """Keeps its connection open. It uses no proxy, which couldn't see loopback, and follows no redirect."""

    def __init__(
        self,
        base_url: str,
        api_key: str | None,
        timeout_seconds: float | None = None,
        retries: urllib3.Retry | bool = False,
        num_threads: int = 1,
    ) -> None:
        if not base_url.startswith(("http://", "https://")):
            raise ClientError(f"the base URL must start with http:// or https://, not {base_url!r}")
        self._base_url = base_url.rstrip("/")
        self._timeout_seconds = timeout_seconds  # of silence
        headers = {"Content-Type": "application/json"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key.strip()}"
        self._pool = urllib3.PoolManager(
            headers=headers, timeout=timeout_seconds, retries=retries, maxsize=num_threads
        )

    def get(self, path: str) -> Any:
        with self.open(path) as response:
            return response.json()

    def stream(self, path: str, body: Mapping[str, Any]) -> Iterator[Any]:
        """The events of a streamed reply. Closing the iterator cancels the request."""
        with self.open(path, json.dumps({**body, "stream": True}).encode()) as response:
            for line in io.TextIOWrapper(response, "utf-8"):  # type: ignore[type-var]
                if line.strip() == "data: [DONE]":
                    return
                if line.startswith("data:"):
                    event = json.loads(line.removeprefix("data:"))
                    if "error" in event:
                        raise ClientError(event["error"]["message"])
                    yield event
        raise ClientError("the server closed the connection before the reply was complete")

    @contextmanager
    def open(self, path: str, body: bytes | None = None) -> Iterator[urllib3.BaseHTTPResponse]:
        """GET, or POST a body. The reply has the status 200, and is yet to be read."""
        method, url = "GET" if body is None else "POST", f"{self._base_url}/{path}"
        try:
            with self._pool.request(method, url, body, preload_content=False, redirect=False) as response:
                if response.status != 200:
                    raise Refusal(response)
                yield response
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            cause = root_cause(error)
            if isinstance(cause, TimeoutError) and self._timeout_seconds:
                raise ClientError(f"the server was silent for {self._timeout_seconds:g} s") from None
            raise ClientError(f"can't talk to {self._base_url}: {type(cause).__name__}: {cause}") from None


def root_cause(error: BaseException) -> BaseException:
    """The error of the socket or of HTTP that urllib3 has wrapped in its own."""
    while isinstance(error, urllib3.exceptions.HTTPError) and error.__context__:
        error = error.__context__
    return error
