"""Copies replies to clients.

TorchServe has no back-pressure: what isn't read from it piles up in its heap, until every stream stops. So
a reply is always read at once, and what its client has yet to take waits here, as its backlog.
"""

import asyncio
import logging

import aiohttp
from aiohttp import web

from radixserve.handler.gateway.errors import error_event, json_response, late_failure, lost_worker
from radixserve.handler.gateway.settings import GatewaySettings
from radixserve.handler.gateway.upstream import BROKEN_REPLY

PIECE_BYTES = 64 * 1024  # more than any error
_PASSED_HEADERS = ("Content-Type", "X-Request-Id")
_EVENT_END = b"\n\n"

logger = logging.getLogger(__name__)


class _Backlog:
    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.unsent = bytearray()
        self.is_complete = False
        self.has_news = asyncio.Event()


class Relay:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._backlogs: set[_Backlog] = set()
        self._total_bytes = 0

    async def run(self, request: web.Request, reply: aiohttp.ClientResponse) -> web.StreamResponse:
        """The client's status waits for the first event, or for the start of an unstreamed body."""
        headers = {name: reply.headers[name] for name in _PASSED_HEADERS if name in reply.headers}
        is_event_stream = reply.content_type == "text/event-stream"
        if reply.status == 200:
            start = await _read_start(reply, is_event_stream)
            failure = late_failure(start, is_event_stream)
        else:
            failure = json_response(await reply.read(), reply.status)
        if failure is not None:
            failure.headers.update({**headers, "Content-Type": "application/json"})
            return failure

        headers |= {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        response = web.StreamResponse(headers=headers)
        if request.transport is None:
            return response
        request.transport.set_write_buffer_limits(0)  # a write ends only when the system has it all
        backlog = _Backlog(request.transport)
        self._backlogs.add(backlog)
        ending_if_cut = error_event(lost_worker(), request.path) if is_event_stream else b""
        receiving = asyncio.create_task(self._receive(reply, start, backlog, ending_if_cut))
        try:
            await response.prepare(request)
            await self._send(backlog, response)
        except TimeoutError:
            self._drop(backlog, f"it read nothing for {self._settings.stall_seconds:g} s")
        except ConnectionError:
            pass
        finally:
            receiving.cancel()
            self._release(backlog)
        return response

    async def _receive(
        self, reply: aiohttp.ClientResponse, start: bytes, backlog: _Backlog, ending_if_cut: bytes
    ) -> None:
        self._append(backlog, start)
        tail = start[-2:]
        try:
            async for piece in reply.content.iter_any():
                self._append(backlog, piece)
                tail = (tail + piece[-2:])[-2:]
        except BROKEN_REPLY:
            if ending_if_cut and tail == _EVENT_END:
                self._append(backlog, ending_if_cut)
            else:  # only a broken connection can still say that the reply is incomplete
                self._drop(backlog, "its worker was lost")
        finally:
            backlog.is_complete = True
            backlog.has_news.set()

    async def _send(self, backlog: _Backlog, response: web.StreamResponse) -> None:
        while backlog.unsent or not backlog.is_complete:
            if not backlog.unsent:
                backlog.has_news.clear()
                await backlog.has_news.wait()
                continue
            piece = backlog.unsent[:PIECE_BYTES]
            del backlog.unsent[:PIECE_BYTES]
            self._total_bytes -= len(piece)
            async with asyncio.timeout(self._settings.stall_seconds):
                await response.write(piece)
        async with asyncio.timeout(self._settings.stall_seconds):
            await response.write_eof()

    def _append(self, backlog: _Backlog, piece: bytes) -> None:
        if backlog not in self._backlogs:
            return
        backlog.unsent += piece
        backlog.has_news.set()
        self._total_bytes += len(piece)
        while self._total_bytes > self._settings.max_backlog_bytes:
            furthest_behind = max(self._backlogs, key=lambda each: len(each.unsent))
            self._drop(furthest_behind, f"it was {len(furthest_behind.unsent):,} bytes behind")

    def _drop(self, backlog: _Backlog, reason: str) -> None:
        """Hanging up cancels the request's handler, which hangs up on TorchServe in turn."""
        logger.warning("Dropped a client: %s", reason)
        self._release(backlog)
        backlog.transport.abort()

    def _release(self, backlog: _Backlog) -> None:
        self._backlogs.discard(backlog)
        self._total_bytes -= len(backlog.unsent)
        backlog.unsent.clear()


async def _read_start(reply: aiohttp.ClientResponse, is_event_stream: bool) -> bytes:
    """Enough to tell whether the reply is an error."""
    start = bytearray()
    while len(start) < PIECE_BYTES and not (is_event_stream and _EVENT_END in start):
        if not (piece := await reply.content.readany()):
            break
        start += piece
    return bytes(start)
