"""The paths of every protocol, and the server's own."""

from collections.abc import Callable
from functools import partial

import msgspec

from radixserve.engine.core.interface import AnyEngine
from radixserve.handler.api.anthropic.routes import anthropic_routes
from radixserve.handler.api.core.body import parse, read_fields
from radixserve.handler.api.core.conversation import ChatRenderer
from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.route import Call, Route, Task
from radixserve.handler.api.core.transport import HttpReply, HttpRequest
from radixserve.handler.api.openai.errors import write_error
from radixserve.handler.api.openai.routes import ADAPTER_ROUTE, openai_routes
from radixserve.handler.api.responses.routes import STORED_PATH, STORED_ROUTE, responses_routes
from radixserve.handler.api.responses.store import ResponseStore

_QUICKLY_READ_BYTES = 128 * 1024


class _CacheEventsBody(msgspec.Struct):
    cursor: str | None = None


class Router:
    def __init__(
        self,
        engine: AnyEngine,
        model_name: str,
        queries: dict[str, Callable[[], JsonObject]],
        num_tenants: int,
    ) -> None:
        renderer = ChatRenderer(engine.tokenizer, engine.settings.image_hosts)
        self._call = partial(Call, model_name=model_name, engine=engine, renderer=renderer)
        self._tasks = engine.abilities.tasks
        self._routes = openai_routes(model_name, engine.abilities.encoder_length or engine.max_model_len)
        self._adapters, self._adapter_route = engine.abilities.adapters, self._routes.pop(ADAPTER_ROUTE)
        self._routes |= responses_routes(ResponseStore()) | anthropic_routes()
        self._routes["cache/events"] = (
            Route("action", _list_cache_events, write_error)
            if num_tenants == 1
            else Route("query", _refuse_cache_events, write_error)
        )
        for name, query in queries.items():
            self._routes[name] = Route("query", partial(_answer_query, query), write_error)

    def find(self, path: str) -> tuple[str | None, Route]:
        """The route and its name, which is empty for the bare URL, and None for an unknown path."""
        name = f"{path.strip('/')}/".removeprefix("v1/").rstrip("/")
        if STORED_PATH.fullmatch(name):
            name = STORED_ROUTE
        elif name.startswith("models/") and name.removeprefix("models/") in self._adapters:
            return ADAPTER_ROUTE, self._adapter_route
        if name in self._routes:
            return name, self._routes[name]
        return None, Route("query", self._refuse_path, write_error)

    def start(self, route: Route, request: HttpRequest, tenant: str) -> HttpReply | Task:
        if route.needs and route.needs not in self._tasks:
            served = (
                f"/v1/{name}" for name, each in self._routes.items() if name and each.needs in self._tasks
            )
            raise ApiError(400, f"this model can't serve that route: it serves {', '.join(served)}", "model")
        answer = partial(route.answer, self._call(request, tenant))
        if route.kind == "query":
            return answer()
        return Task(answer, is_quick=request.num_bytes <= _QUICKLY_READ_BYTES, stage="reading")

    def _refuse_path(self, call: Call) -> HttpReply:
        known = ", ".join(f"/v1/{name}" for name in self._routes if name)
        raise ApiError(404, f"unknown path {call.request.path[:100]!r}: the paths are {known}")


def _answer_query(query: Callable[[], JsonObject], _call: Call) -> HttpReply:
    return HttpReply.whole(query())


def _list_cache_events(call: Call) -> Task:
    cursor = parse(read_fields(call.request.body), _CacheEventsBody).cursor
    # Not quick, as a reset lists the whole cache.
    return Task(lambda: HttpReply.whole(call.engine.cache_events(cursor)), is_quick=False)


def _refuse_cache_events(_call: Call) -> HttpReply:
    reason = "its hashes would let a tenant test guesses at the others' prompts"
    raise ApiError(403, f"a server with several tenants has no /cache/events: {reason}")
