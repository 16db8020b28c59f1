"""A small blocking client for a running server."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any


class ClientError(Exception):
    """The server can't be reached, or has refused. The message is written to be shown as it is."""


class Client:
    def __init__(self, base_url: str, api_key: str | None) -> None:
        if not base_url.startswith(("http://", "https://")):
            raise ClientError(f"the base URL must start with http:// or https://, not {base_url!r}")
        self._base_url = base_url.rstrip("/")
        self._api_key = api_key
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({})
        )  # a proxy can't see loopback

    def get(self, path: str) -> Any:
        with self._open(path, None) as response:
            return json.load(response)

    def stream(self, path: str, body: Mapping[str, Any]) -> Iterator[Any]:
        """The events of a streamed reply. Closing the iterator cancels the request."""
        with self._open(path, json.dumps({**body, "stream": True}).encode()) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    event = json.loads(line.removeprefix(b"data:"))
                    if "error" in event:
                        raise ClientError(event["error"]["message"])
                    yield event
        raise ClientError("the server closed the connection before the reply was complete")

    @contextmanager
    def _open(self, path: str, body: bytes | None) -> Iterator[HTTPResponse]:
        try:
            request = urllib.request.Request(
                f"{self._base_url}/{path}", body, {"Content-Type": "application/json"}
            )
            if self._api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self._api_key.strip()}")
            with self._opener.open(request) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise ClientError(f"the server answered {error.code}: {_explanation(error)}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise ClientError(f"can't talk to {self._base_url}: {getattr(error, 'reason', error)}") from None


def _explanation(error: urllib.error.HTTPError) -> str:
    try:
        body = json.load(error)
        return str(body.get("error", body)["message"])  # TorchServe's own errors have no wrapper
    except (OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError):
        return error.reason
