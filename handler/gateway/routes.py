"""What the gateway answers: `/v1/...`, `/health` and `/ready`, and no other path."""

import asyncio
import re
from collections.abc import AsyncIterator, Collection, Mapping
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.gateway.bodies import Bodies, named_model
from radixserve.handler.gateway.catalog import Catalog
from radixserve.handler.gateway.errors import error_response, json_response
from radixserve.handler.gateway.health import Health, State
from radixserve.handler.gateway.relay import Relay
from radixserve.handler.gateway.settings import GatewaySettings
from radixserve.handler.gateway.upstream import Target, Upstream
from radixserve.handler.torchserve import METHOD_HEADER

_API_PATH = re.compile(r"(/\w[\w.-]{0,199}){2,8}/?", re.ASCII)
_CARD_SECONDS = 2.0  # how long a list of models waits for the others, once one has answered


class Gateway:
    def __init__(self, settings: GatewaySettings) -> None:
        self.open_requests = 0
        self._settings = settings
        self._bodies = Bodies(settings)
        self._relay = Relay(settings)
        self._adapters: dict[str, list[str]] = {}  # by model, as of its last card
        self.app = web.Application(middlewares=[self._guard])
        self.app.cleanup_ctx.append(self._connected)
        self.app.add_routes(
            [
                web.get("/health", self._report_health),
                web.get("/ready", self._report_readiness),
                web.get("/v1/models{slash:/?}", self._list_models),
                web.get("/v1/models/{model:.+}", self._describe_model),
                web.get("/v1/{path:.+}", self._forward, allow_head=False),
                web.post("/v1/{path:.+}", self._forward),
                web.delete("/v1/responses/{id}", self._forward),
            ]
        )

    async def _connected(self, _app: web.Application) -> AsyncIterator[None]:
        self._upstream = Upstream(self._settings)
        self._catalog = Catalog(self._upstream, self._settings.hub_ids)
        self._health = Health(self._upstream, self._settings)
        yield
        await self._upstream.close()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self.open_requests += 1
        try:
            if self.open_requests > self._settings.max_requests and request.path != "/health":
                raise ApiError(429, "too many requests are open: try again shortly", code="queue_full")
            return await handler(request)
        except web.HTTPClientError as error:
            message = "the paths are /v1/..., with GET or POST, and /health and /ready"
            return error_response(ApiError(error.status, message), request.path)
        except ApiError as error:
            if error.code == "model_not_found":
                self._catalog.forget()
            return error_response(error, request.path)
        finally:
            self.open_requests -= 1

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        if not _API_PATH.fullmatch(request.path):
            raise web.HTTPNotFound
        is_form = request.content_type == "multipart/form-data"
        content_type = request.headers["Content-Type"] if is_form else "application/json"
        headers = {**_credentials(request), "Content-Type": content_type}
        if request.method == "DELETE":
            headers[METHOD_HEADER] = "DELETE"
        async with self._bodies.hold(request) as body:
            model = named_model(body.getvalue(), content_type) or request.query.get("model")
            target = await self._resolve(model, _credentials(request))
            async with self._upstream.predict(target, request.path.lstrip("/"), headers, body) as reply:
                return await self._relay.run(request, reply)

    async def _resolve(self, model: str | None, headers: Mapping[str, str]) -> Target:
        """Among several models, a name may also be that of one's LoRA adapter."""
        try:
            return await self._catalog.resolve(model)
        except ApiError as error:
            if error.code != "model_not_found":
                raise
            names = await self._catalog.names()
            if not any(model in self._adapters.get(name, ()) for name in names):
                await self._ask_for_cards(headers)
            if not (owners := [name for name in names if model in self._adapters.get(name, ())]):
                raise
        if len(owners) > 1:
            raise ApiError(400, f"model: {' and '.join(owners)} each have an adapter of this name", "model")
        return Target(owners[0])

    async def _describe_model(self, request: web.Request) -> web.Response:
        model, headers = request.match_info["model"], _credentials(request)
        card = await self._card(await self._resolve(model, headers), headers)
        own = (each for each in _with_adapters(card) if each["id"] == model)
        return json_response(msgspec.json.encode(next(own, card)))

    async def _list_models(self, request: web.Request) -> web.Response:
        """Those that take the caller's key. One that is loading, or in a long step, is only named."""
        answers = await self._ask_for_cards(_credentials(request))
        if not any(isinstance(answer, dict) for answer in answers.values()):  # so nothing has checked the key
            silence = ApiError(503, "no model answers", code="unavailable")
            raise min([*filter(None, answers.values()), silence], key=lambda error: error.status)
        cards = []
        for name, answer in answers.items():
            if isinstance(answer, dict):
                cards += _with_adapters(answer)
            elif answer is None or answer.status >= 500:
                cards.append({**self._id(name), "object": "model", "created": 0, "owned_by": "radixserve"})
        return json_response(msgspec.json.encode({"object": "list", "data": cards}))

    async def _ask_for_cards(self, headers: Mapping[str, str]) -> dict[str, Any]:
        """For each model its card, an error, or None if it is slow to answer."""
        asked = {
            name: asyncio.create_task(self._try_card(Target(name), headers))
            for name in await self._catalog.names()
        }
        try:
            await self._wait_for_cards(asked.values())
            return {name: task.result() if task.done() else None for name, task in asked.items()}
        finally:
            for task in asked.values():
                task.cancel()

    async def _wait_for_cards(self, tasks: Collection[asyncio.Task[Any]]) -> None:
        if tasks:
            await asyncio.wait(
                tasks, timeout=self._settings.stall_seconds, return_when=asyncio.FIRST_COMPLETED
            )
            await asyncio.wait(tasks, timeout=_CARD_SECONDS)

    async def _try_card(self, target: Target, headers: Mapping[str, str]) -> Any:
        try:
            return await self._card(target, headers)
        except ApiError as error:
            return error

    async def _card(self, target: Target, headers: Mapping[str, str]) -> Any:
        async with self._upstream.predict(target, f"v1/models/{target.name}", headers) as reply:
            if reply.status == 200:
                card = await reply.json()
                self._adapters[target.name] = card.get("adapters", [])
                return card | self._id(target.name)
            if reply.status == 401:
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
            raise ApiError(reply.status, f"the model's worker answered {reply.status}")

    def _id(self, name: str) -> dict[str, str]:
        return {"id": self._settings.hub_ids.get(name, name)}

    async def _report_health(self, request: web.Request) -> web.Response:
        return await self._report(request, "ready", "draining")

    async def _report_readiness(self, request: web.Request) -> web.Response:
        return await self._report(request, "ready")

    async def _report(self, request: web.Request, *good: State) -> web.Response:
        """It needs no key, so it names no model."""
        if model := request.query.get("model"):
            targets = [await self._catalog.resolve(model)]
        else:
            targets = list(map(Target, await self._catalog.names()))
        if not targets:
            raise ApiError(503, "TorchServe has no model", code="unavailable")
        states = await asyncio.gather(*map(self._health.state, targets))
        if bad := [state for state in states if state not in good]:
            message = f"{len(bad)} of {len(states)} models: {' or '.join(sorted(set(bad)))}"
            raise ApiError(503, message, code="unavailable")
        return json_response(b'{"status":"ok"}')


def _with_adapters(card: dict[str, Any]) -> list[dict[str, Any]]:
    shared = {key: value for key, value in card.items() if key != "adapters"}
    return [card, *(shared | {"id": name, "parent": card["id"]} for name in card.get("adapters", ()))]


def _credentials(request: web.Request) -> dict[str, str]:
    """Of a client's headers only this and a form's type are passed on: some others steer TorchServe."""
    value = request.headers.get("Authorization")
    if not value and (key := request.headers.get("X-Api-Key")):  # as Anthropic's clients send it
        value = f"Bearer {key}"
    if value and not (value.isascii() and value.isprintable()):
        raise ApiError(401, "the API key is not printable ASCII", code="invalid_api_key")
    return {"Authorization": value} if value else {}
