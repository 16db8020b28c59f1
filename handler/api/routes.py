"""Which endpoint answers a request."""

import time
from collections.abc import Callable
from functools import partial

from radixserve.engine.errors import RequestError
from radixserve.engine.interface import AnyEngine
from radixserve.handler.api.body import HttpRequest, parse, read_json, read_text
from radixserve.handler.api.chat import ChatEndpoint
from radixserve.handler.api.completions import split_prompts, start_completion
from radixserve.handler.api.errors import ApiError
from radixserve.handler.api.generation import Generation
from radixserve.handler.api.reply import Reply
from radixserve.handler.api.sampling import requested_grammar
from radixserve.handler.api.schema import (
    CacheEventsBody,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    JsonObject,
    TokenizeBody,
)

PLAIN_TEXT_MAX_TOKENS = 128
# Past these, reading a request takes long enough for running streams to notice.
QUICK_BODY_BYTES = 32 * 1024
QUICK_PROMPTS = 16


# Work that would stall the engine. It is safe to run in another thread, and may return more such work.
Deferred = Callable[[], "Routed"]
Routed = Reply | Generation | Deferred


class Router:
    def __init__(self, engine: AnyEngine, model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name
        self._chat = ChatEndpoint(engine, model_name)
        self._model_card = {
            "id": model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "radixserve",
            "max_model_len": engine.max_model_len,
        }
        self._queries: dict[str, Callable[[], JsonObject]] = {
            "models": lambda: {"object": "list", "data": [self._model_card]},
            f"models/{model_name}": lambda: self._model_card,
            "stats": engine.stats,
        }
        self._actions: dict[str, Callable[[JsonObject], Routed]] = {
            "completions": self._complete,
            "chat/completions": self._converse,
            "tokenize": self._tokenize,
            "detokenize": self._detokenize,
            "cache/events": self._cache_events,
        }

    def route(self, request: HttpRequest) -> Routed:
        path = f"{request.path.strip('/')}/".removeprefix("v1/").rstrip("/")
        if path in self._queries:
            return Reply.whole(self._queries[path]())
        if path and path not in self._actions:
            known = ", ".join(f"/v1/{name}" for name in (*self._actions, *self._queries))
            raise ApiError(404, f"unknown path {request.path[:100]!r}: the paths are {known}")
        work = partial(self._act, path, request)
        return work if len(request.body or b"") > QUICK_BODY_BYTES else work()

    def _act(self, path: str, request: HttpRequest) -> Routed:
        text = read_text(request.body)
        if path:
            return self._actions[path](read_json(text))
        content_type = request.content_type.lower()
        if "json" in content_type or (not content_type.startswith("text/") and text.lstrip().startswith("{")):
            fields = read_json(text)
            return self._complete(fields) if fields.get("messages") is None else self._converse(fields)
        return self._complete({"prompt": text, "max_tokens": PLAIN_TEXT_MAX_TOKENS})

    def _complete(self, fields: JsonObject) -> Routed:
        body = parse(fields, CompletionBody)
        work = partial(start_completion, self._engine, self._model_name, body)
        _, grammar = requested_grammar(body)
        return work if grammar or len(split_prompts(body)) > QUICK_PROMPTS else work()

    def _converse(self, fields: JsonObject) -> Routed:
        body = parse(fields, ChatBody)
        work = partial(self._chat.start, body)
        _, grammar = requested_grammar(body)
        return work if grammar or body.tools or body.num_images else work()

    def _cache_events(self, fields: JsonObject) -> Routed:
        cursor = parse(fields, CacheEventsBody).cursor
        return lambda: Reply.whole(self._engine.cache_events(cursor))  # a reset lists every block

    def _tokenize(self, fields: JsonObject) -> Routed:
        tokenizer = self._engine.tokenizer
        if fields.get("messages") is None:
            body = parse(fields, TokenizeBody)
            return self._listing(tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens))
        if fields.get("prompt") is not None:
            raise RequestError("prompt", "can't be combined with messages")
        chat = parse(fields, ChatBody)

        def work() -> Reply:
            return self._listing(tokenizer.encode_data(self._chat.renderer.render(chat)))

        return work if chat.num_images else work()

    def _listing(self, tokens: list[int]) -> Reply:
        return Reply.whole(
            {"count": len(tokens), "max_model_len": self._engine.max_model_len, "tokens": tokens}
        )

    def _detokenize(self, fields: JsonObject) -> Reply:
        body = parse(fields, DetokenizeBody)
        text = self._engine.tokenizer.decode(body.tokens, skip_special_tokens=body.skip_special_tokens)
        return Reply.whole({"prompt": text})
