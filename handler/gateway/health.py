"""Whether the engines are stepping. A worker answers only between steps, so any answer shows that it is."""

import asyncio
import logging
from typing import Literal

from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.gateway.settings import GatewaySettings
from radixserve.handler.gateway.upstream import Target, Upstream

State = Literal["ready", "draining", "down"]

_FRESH_SECONDS = 0.5

logger = logging.getLogger(__name__)


class Health:
    """Anyone may ask, so callers share a probe, and a worker gets at most two in a second."""

    def __init__(self, upstream: Upstream, settings: GatewaySettings) -> None:
        self._upstream = upstream
        self._settings = settings
        self._probes: dict[Target, asyncio.Task[State]] = {}
        self._known_down: set[Target] = set()

    async def state(self, target: Target) -> State:
        if target not in self._probes:
            loop = asyncio.get_running_loop()
            self._probes[target] = probe = loop.create_task(self._probe(target))
            probe.add_done_callback(lambda _: loop.call_later(_FRESH_SECONDS, self._probes.pop, target))
        return await asyncio.shield(self._probes[target])

    async def _probe(self, target: Target) -> State:
        try:
            async with (
                asyncio.timeout(self._settings.stall_seconds),
                self._upstream.predict(target, "health", self._upstream.own_key("inference")) as reply,
            ):
                if reply.status == 200:
                    self._known_down.discard(target)
                    return "draining" if (await reply.json())["draining"] else "ready"
                cause = f"its worker answered {reply.status}"
        except ApiError as error:
            if error.status == 404:
                return "down"
            cause = error.message
        except TimeoutError:
            cause = f"no answer in {self._settings.stall_seconds:g} s"
        if target not in self._known_down:
            logger.warning("The model %s is down: %s", target, cause)
        if not target.version:  # callers can make up any number of versions
            self._known_down.add(target)
        return "down"
