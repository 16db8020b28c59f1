"""Takes in request bodies, within a limit on each and a limit on all that are open."""

import asyncio
import codecs
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
import multipart
from aiohttp import web

from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.gateway.errors import UNREADABLE_JSON
from radixserve.handler.gateway.settings import GatewaySettings

# This much of each body isn't counted, so that large bodies never keep an ordinary one out.
FREE_BYTES = 32 * 1024
MAX_FORM_FIELDS = 128


class _Named(msgspec.Struct):
    model: str | None = None


class Bodies:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._held_bytes = 0

    @asynccontextmanager
    async def hold(self, request: web.Request) -> AsyncIterator[io.BytesIO]:
        """The body counts until the block ends, as TorchServe keeps it until the reply does.

        It counts as it arrives, so a length that is only announced takes nobody's room.
        """
        body, counted = io.BytesIO(), 0
        try:
            self._check(request.content_length or 0, counted)
            async for piece in self._pieces(request):
                self._check(body.tell() + len(piece), counted)
                body.write(piece)
                added = max(0, body.tell() - FREE_BYTES) - counted
                self._held_bytes += added
                counted += added
            body.seek(0)
            yield body
        finally:
            self._held_bytes -= counted
            body.close()  # a refusal's traceback would keep the bytes alive

    def _check(self, size: int, counted: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise ApiError(413, f"the body is larger than this server's limit of {limit:,} bytes")
        if self._held_bytes - counted + size - FREE_BYTES > self._settings.max_total_body_bytes:
            raise ApiError(429, "too many large requests are open: try again shortly", code="queue_full")

    async def _pieces(self, request: web.Request) -> AsyncIterator[bytes]:
        seconds = self._settings.upload_seconds
        deadline = asyncio.get_running_loop().time() + seconds
        while not request.content.at_eof():
            try:
                async with asyncio.timeout_at(deadline):
                    piece = await request.content.readany()
            except TimeoutError:
                raise ApiError(408, f"the body took more than {seconds:g} s to arrive") from None
            except web.RequestPayloadError:
                raise ApiError(400, "the body doesn't match its Content-Encoding or its length") from None
            yield piece


def named_model(body: bytes, content_type: str) -> str | None:
    if boundary := multipart.parse_options_header(content_type)[1].get("boundary"):
        return _model_of_form(body, boundary)
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8) or b"{}", type=_Named).model
    except UNREADABLE_JSON as error:
        raise ApiError(400, f"the body can't be read as a JSON object in UTF-8: {error}") from None


def _model_of_form(body: bytes, boundary: str) -> str | None:
    model, is_model = b"", False
    try:
        with multipart.PushMultipartParser(boundary, max_segment_count=MAX_FORM_FIELDS) as parser:
            for event in parser.parse(body):
                if isinstance(event, multipart.MultipartSegment):
                    is_model = event.name == "model"
                elif event and is_model:
                    model = bytes(event)
    except multipart.MultipartError as error:
        raise ApiError(400, f"the body can't be read as a multipart form: {error}") from None
    return model.decode(errors="replace") or None
