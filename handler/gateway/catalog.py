"""Which models TorchServe has, and which of them a request means."""

import asyncio
import re
import time
from collections.abc import Mapping
from urllib.parse import quote

from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.gateway.errors import unknown_model
from radixserve.handler.gateway.upstream import Target, Upstream

_VERSION = re.compile(r"\w[\w.+-]{0,99}", re.ASCII)


class Catalog:
    def __init__(self, upstream: Upstream, hub_ids: Mapping[str, str]) -> None:
        self._names_by_hub_id = {hub_id: name for name, hub_id in hub_ids.items()}
        self._upstream = upstream
        self._lock = asyncio.Lock()
        self._read_at = -1.0
        self._names: list[str] = []
        self._failure: ApiError | None = None
        self._streams: dict[tuple[str, str], bool | None] = {}  # by a model's name and archive

    async def names(self) -> list[str]:
        """As of this call or later. Callers that wait together share one reading."""
        asked_at = time.monotonic()
        async with self._lock:
            if self._read_at < asked_at:
                started_at = time.monotonic()
                try:
                    self._names, self._failure = await self._read_names(), None
                except ApiError as error:
                    self._failure = error
                    started_at = time.monotonic()  # or those behind would each wait for a time-out in turn
                self._read_at = started_at
        if self._failure:
            raise self._failure
        return self._names

    async def resolve(self, model: str | None) -> Target:
        """`model` is NAME or NAME:VERSION. If TorchServe has one model, any other name means that one."""
        name, colon, version = self._names_by_hub_id.get(model or "", model or "").partition(":")
        name = self._names_by_hub_id.get(name, name)
        names = self._names if name in self._names else await self.names()
        if name in names:
            if colon and not _VERSION.fullmatch(version):
                raise unknown_model(model or "")
            return Target(name, version)
        if len(names) == 1:
            return Target(names[0])
        if not names:
            raise ApiError(503, "TorchServe has no model", code="unavailable")
        if not model:
            raise ApiError(
                400, "model: is required, since there are several: GET /v1/models lists them", "model"
            )
        raise unknown_model(model)

    def forget(self) -> None:
        """TorchServe has denied having a model, so read the names again before the next request."""
        self._names, self._read_at = [], -1.0

    async def _read_names(self) -> list[str]:
        streams, page = {}, "0"
        while page:
            listing = await self._upstream.manage(f"models?next_page_token={page}")
            for model in listing["models"]:
                key = model["modelName"], model["modelUrl"]
                known = self._streams.get(key)
                streams[key] = await self._can_stream(key[0]) if known is None else known
            page = listing.get("nextPageToken")
        self._streams = streams
        return [name for (name, _), can_stream in streams.items() if can_stream is not False]

    async def _can_stream(self, name: str) -> bool | None:
        """Leaves out the ordinary models beside ours. Asked until it answers, as it runs nvidia-smi."""
        try:
            return bool((await self._upstream.manage(f"models/{quote(name)}"))[0]["continuousBatching"])
        except ApiError:  # with token auth on, it describes no model whose name starts with "token"
            return True if name.startswith("token") else None
