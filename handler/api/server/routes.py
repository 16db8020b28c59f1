"""Which endpoint answers a request, and how long it may take about it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from radixserve.engine.core.interface import AnyEngine
from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.core.body import parse, read_json, read_text
from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.generation import Generation
from radixserve.handler.api.core.transport import HttpReply, HttpRequest
from radixserve.handler.api.openai.chat import ChatEndpoint
from radixserve.handler.api.openai.completions import split_prompts, start_completion
from radixserve.handler.api.openai.sampling import requested_grammar
from radixserve.handler.api.openai.schema import (
    CacheEventsBody,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    JsonObject,
    TokenizeBody,
)
from radixserve.handler.api.openai.tokens import detokenize, tokenize_chat, tokenize_text

GENERATING_ROUTES = ("", "completions", "chat/completions")
PLAIN_TEXT_MAX_TOKENS = 128
# Past these, preparing a request takes long enough for running streams to notice.
QUICK_BODY_BYTES = 32 * 1024
QUICK_PROMPTS = 16
_QUICKLY_READ_BYTES = 128 * 1024


@dataclass(frozen=True)
class Task:
    """The next stage of a request. It is safe to run in another thread, and must be unless it `is_quick`."""

    run: Callable[[], "Routed"]
    is_quick: bool
    stage: Literal["reading", "working"] = "working"
    num_choices: int = 1
    deadline_seconds: float | None = None


Routed = HttpReply | Generation | Task


@dataclass(frozen=True)
class _Caller:
    tenant: str
    has_short_body: bool


class Router:
    def __init__(
        self, engine: AnyEngine, model_name: str, stats: Callable[[], JsonObject], has_several_tenants: bool
    ) -> None:
        self._engine = engine
        self._model_name = model_name
        self._has_several_tenants = has_several_tenants
        self._chat = ChatEndpoint(engine, model_name)
        model_card = {
            "id": model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "radixserve",
            "max_model_len": engine.max_model_len,
        }
        self._queries: dict[str, Callable[[], JsonObject]] = {
            "models": lambda: {"object": "list", "data": [model_card]},
            f"models/{model_name}": lambda: model_card,
            "stats": stats,
        }
        self._actions: dict[str, Callable[[JsonObject, _Caller], Task]] = {
            "completions": self._complete,
            "chat/completions": self._converse,
            "tokenize": self._tokenize,
            "detokenize": self._detokenize,
            "cache/events": self._cache_events,
        }

    def find(self, path: str) -> str | None:
        """The route that a path names, which is empty for the bare URL."""
        route = f"{path.strip('/')}/".removeprefix("v1/").rstrip("/")
        return route if not route or route in self._queries or route in self._actions else None

    def start(self, route: str | None, request: HttpRequest, tenant: str) -> HttpReply | Task:
        if route is None:
            known = ", ".join(f"/v1/{name}" for name in (*self._actions, *self._queries))
            raise ApiError(404, f"unknown path {request.path[:100]!r}: the paths are {known}")
        if route in self._queries:
            return HttpReply.whole(self._queries[route]())
        if route == "cache/events" and self._has_several_tenants:
            reason = "its hashes would let a tenant test guesses at the others' prompts"
            raise ApiError(403, f"a server with several tenants has no /cache/events: {reason}")
        size = len(request.body or b"")
        read = partial(self._read, route, request, _Caller(tenant, size <= QUICK_BODY_BYTES))
        return Task(read, is_quick=size <= _QUICKLY_READ_BYTES, stage="reading")

    def _read(self, route: str, request: HttpRequest, caller: _Caller) -> Task:
        text = read_text(request.body)
        if route:
            return self._actions[route](read_json(text), caller)
        content_type = request.content_type.lower()
        if "json" in content_type or (not content_type.startswith("text/") and text.lstrip().startswith("{")):
            fields = read_json(text)
            return (self._complete if fields.get("messages") is None else self._converse)(fields, caller)
        return self._complete({"prompt": text, "max_tokens": PLAIN_TEXT_MAX_TOKENS}, caller)

    def _complete(self, fields: JsonObject, caller: _Caller) -> Task:
        body = parse(fields, CompletionBody)
        prompts = split_prompts(body)
        _, grammar = requested_grammar(body)
        return Task(
            partial(start_completion, self._engine, self._model_name, body, prompts, caller.tenant),
            is_quick=caller.has_short_body
            and not (grammar or body.bad_words)
            and len(prompts) <= QUICK_PROMPTS,
            num_choices=len(prompts) * body.num_choices,
            deadline_seconds=body.deadline_seconds,
        )

    def _converse(self, fields: JsonObject, caller: _Caller) -> Task:
        body = parse(fields, ChatBody)
        _, grammar = requested_grammar(body)
        return Task(
            partial(self._chat.start, body, caller.tenant),
            is_quick=caller.has_short_body
            and not (grammar or body.bad_words or body.tools or body.num_images),
            num_choices=body.num_choices,
            deadline_seconds=body.deadline_seconds,
        )

    def _cache_events(self, fields: JsonObject, caller: _Caller) -> Task:
        cursor = parse(fields, CacheEventsBody).cursor
        # A reset lists every block.
        return Task(lambda: HttpReply.whole(self._engine.cache_events(cursor)), is_quick=False)

    def _tokenize(self, fields: JsonObject, caller: _Caller) -> Task:
        if fields.get("messages") is None:
            work = partial(tokenize_text, self._engine, parse(fields, TokenizeBody))
            return Task(work, is_quick=caller.has_short_body)
        if fields.get("prompt") is not None:
            raise RequestError("prompt", "can't be combined with messages")
        chat = parse(fields, ChatBody)
        work = partial(tokenize_chat, self._engine, self._chat.renderer, chat, caller.tenant)
        return Task(work, is_quick=caller.has_short_body and not chat.num_images)

    def _detokenize(self, fields: JsonObject, caller: _Caller) -> Task:
        work = partial(detokenize, self._engine, parse(fields, DetokenizeBody))
        return Task(work, is_quick=caller.has_short_body)
