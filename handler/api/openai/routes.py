"""This protocol's paths."""

import time
from collections.abc import Callable
from functools import partial

from radixserve.handler.api.core.body import read_fields, read_object
from radixserve.handler.api.core.errors import renamed_fields
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.route import Call, Route, Task
from radixserve.handler.api.core.transport import HttpReply
from radixserve.handler.api.openai.audio import listen
from radixserve.handler.api.openai.chat import converse
from radixserve.handler.api.openai.completions import complete
from radixserve.handler.api.openai.errors import write_error
from radixserve.handler.api.openai.fields import translate_aliases
from radixserve.handler.api.openai.tokens import detokenize, tokenize
from radixserve.handler.api.openai.vectors import classify, embed, rerank

PLAIN_TEXT_MAX_TOKENS = 128
ADAPTER_ROUTE = "models/{adapter}"


def openai_routes(model_name: str, max_model_len: int) -> dict[str, Route]:
    card = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "radixserve",
        "max_model_len": max_model_len,
    }
    return {
        "": Route("generation", _answer_bare_url, write_error, "generate"),
        "completions": Route("generation", partial(_with_fields, complete), write_error, "generate"),
        "chat/completions": Route("generation", partial(_with_fields, converse), write_error, "chat"),
        "embeddings": Route("generation", embed, write_error, "embed"),
        "rerank": Route("generation", rerank, write_error, "rerank"),
        "classify": Route("generation", classify, write_error, "classify"),
        "audio/transcriptions": Route("generation", partial(listen, "transcribe"), write_error, "transcribe"),
        "audio/translations": Route("generation", partial(listen, "translate"), write_error, "transcribe"),
        "tokenize": Route("action", partial(_with_fields, tokenize), write_error),
        "detokenize": Route("action", partial(_with_fields, detokenize), write_error),
        "models": Route("query", partial(_list_models, card), write_error),
        f"models/{model_name}": Route("query", partial(_describe_model, card), write_error),
        ADAPTER_ROUTE: Route("query", partial(_describe_adapter, card), write_error),
    }


def _adapter_card(card: JsonObject, name: str) -> JsonObject:
    return card | {"id": name, "parent": card["id"]}


def _list_models(card: JsonObject, call: Call) -> HttpReply:
    adapters = (_adapter_card(card, name) for name in call.engine.abilities.adapters.names())
    return HttpReply.whole({"object": "list", "data": [card, *adapters]})


def _describe_model(card: JsonObject, call: Call) -> HttpReply:
    names = call.engine.abilities.adapters.names()
    return HttpReply.whole(card | {"adapters": names} if names else card)


def _describe_adapter(card: JsonObject, call: Call) -> HttpReply:
    return HttpReply.whole(_adapter_card(card, call.request.path.strip("/").rpartition("/")[2]))


def _with_fields(endpoint: Callable[[Call, JsonObject], Task], call: Call) -> Task:
    return _translate(endpoint, call, read_fields(call.request.body))


def _answer_bare_url(call: Call) -> Task:
    content_type = call.request.content_type.lower()

    def read(text: str) -> JsonObject:
        if "json" in content_type or (not content_type.startswith("text/") and text.lstrip().startswith("{")):
            return read_object(text)
        return {"prompt": text, "max_tokens": PLAIN_TEXT_MAX_TOKENS}

    fields = read_fields(call.request.body, read)
    return _translate(converse if "messages" in fields else complete, call, fields)


def _translate(endpoint: Callable[[Call, JsonObject], Task], call: Call, fields: JsonObject) -> Task:
    with renamed_fields(translate_aliases(fields)):
        return endpoint(call, fields)
