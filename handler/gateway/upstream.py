"""Calls to TorchServe. A client's request carries that client's key, and never one of the key file."""

import asyncio
import io
import json
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import aiohttp
from aiohttp.http import HttpProcessingError

from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.gateway.errors import from_torchserve, lost_worker
from radixserve.handler.gateway.settings import GatewaySettings
from radixserve.handler.torchserve import PATH_HEADER

BROKEN_REPLY = (aiohttp.ClientError, HttpProcessingError)
_WATCH_SECONDS = 0.5

logger = logging.getLogger(__name__)


class Target(NamedTuple):
    name: str
    version: str = ""  # the default one

    def __str__(self) -> str:
        return ":".join(filter(None, self))


class Upstream:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._last_trouble = ""  # logged once, however many clients meet it
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=settings.stall_seconds),  # a reply may take hours
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def predict(
        self, target: Target, path: str, headers: Mapping[str, str], body: io.BytesIO | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving the block early closes the connection, which cancels the request in the engine."""
        url = "/".join([self._settings.inference_url, "predictions", *map(quote, filter(None, target))])
        headers = {"Content-Type": "application/json", **headers, PATH_HEADER: path}
        try:
            async with self._session.post(url, data=body, headers=headers, allow_redirects=False) as reply:
                if reply.status != 200 and (
                    refusal := from_torchserve(reply.status, await reply.read(), str(target))
                ):
                    raise refusal
                watching = asyncio.create_task(_fail_once_closed(reply))
                try:
                    yield reply
                finally:
                    watching.cancel()
        except aiohttp.ClientConnectorError:
            raise ApiError(503, "TorchServe can't be reached", code="unavailable") from None
        except BROKEN_REPLY:
            raise lost_worker() from None

    async def manage(self, path: str) -> Any:
        """Read from the management API."""
        url, timeout = f"{self._settings.management_url}/{path}", self._settings.stall_seconds
        try:
            async with self._session.get(
                url, headers=self.own_key("management"), timeout=aiohttp.ClientTimeout(timeout)
            ) as reply:
                if reply.status == 200:
                    self._last_trouble = ""
                    return await reply.json()
                cause = f"status {reply.status}"
                if reply.status == 400:
                    cause = f"it wants the management key, which --key-file {self._settings.key_file} lacks"
        except (*BROKEN_REPLY, TimeoutError, ValueError) as error:
            cause = str(error) or "no answer"
        if cause != self._last_trouble:
            logger.warning("Can't read %s: %s", url, cause)
        self._last_trouble = cause
        raise ApiError(
            503, "TorchServe doesn't list its models; the gateway's log says why", code="unavailable"
        )

    def own_key(self, kind: Literal["inference", "management"]) -> dict[str, str]:
        """Read at each use, since TorchServe makes new keys at each start."""
        try:
            key = json.loads(self._settings.key_file.read_bytes())[kind]["key"]
        except (OSError, ValueError, LookupError, TypeError):
            return {}
        return {"Authorization": f"Bearer {key}"}


async def _fail_once_closed(reply: aiohttp.ClientResponse) -> None:
    """When a worker dies, TorchServe may write a second response into the middle of the first.

    aiohttp then closes the connection, but leaves the reader of the body waiting for ever.
    """
    while reply.connection and not reply.connection.closed:
        await asyncio.sleep(_WATCH_SECONDS)
    if not reply.content.is_eof():
        reply.content.set_exception(aiohttp.ClientPayloadError("the reply was cut short"))
