"""/embeddings as OpenAI has it, /rerank as Cohere and Jina do, and vLLM's /classify."""

import base64
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.json import encode

from radixserve.engine.types.data import TextData, TextPair, TokenData
from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.tasks import PoolingParams
from radixserve.handler.api.core.body import parse, read_fields
from radixserve.handler.api.core.collection import Collection
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.route import Call, Task, in_turns
from radixserve.handler.api.core.transport import HttpReply
from radixserve.handler.api.openai.schema import MAX_DEADLINE_SECONDS
from radixserve.handler.api.openai.writer import encoded

MAX_INPUTS = 2048
MAX_TOTAL_TOKENS = 2**20
_QUICK_INPUTS = 32
# Other servers act on these. Each with the value that asks for what we do anyway.
_FIXED = {
    "add_special_tokens": True,
    "use_activation": True,
    "activation": True,
    "normalize": None,
    "endianness": "little",
    "input_type": None,
    "top_k": None,
    "truncation_side": "right",
    "embed_dtype": "float32",
    "instruction": None,
    "max_tokens_per_doc": None,
    "max_chunks_per_doc": None,
    "rank_fields": None,
}

Write = Callable[[list[Any], JsonObject], JsonObject]  # from the vectors and the envelope to the reply


class _Body(msgspec.Struct, kw_only=True):
    model: str = ""
    truncate_prompt_tokens: int | None = None
    priority: int = 0
    cache_salt: str | None = None
    deadline_seconds: Annotated[float, Meta(gt=0, le=MAX_DEADLINE_SECONDS)] | None = None


class _ClassifyBody(_Body):
    input: str | list[str | int | list[int]]


class _EmbeddingsBody(_ClassifyBody):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None


class _Document(msgspec.Struct):
    text: str


class _RerankBody(_Body):
    query: str
    documents: list[str | _Document]
    top_n: Annotated[int, Meta(ge=0)] = 0  # for all
    return_documents: bool = True


def embed(call: Call) -> Task:
    body = _parse(call, _EmbeddingsBody)
    params = PoolingParams(
        "embed", body.truncate_prompt_tokens, body.dimensions, body.prompt_name, body.priority
    )

    def spell(vector: Any) -> Any:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    def write(vectors: list[Any], envelope: JsonObject) -> JsonObject:
        items = (
            {"object": "embedding", "index": index, "embedding": spell(vector)}
            for index, vector in enumerate(vectors)
        )
        return {**envelope, "object": "list", "data": [*map(encoded, items)]}

    return _run(call, body, "input", _split_input(body.input), params, write)


def classify(call: Call) -> Task:
    body, labels = _parse(call, _ClassifyBody), call.engine.abilities.labels

    def write(vectors: list[Any], envelope: JsonObject) -> JsonObject:
        items = (
            {
                "index": index,
                "label": labels[each.argmax()],
                "probs": each.tolist(),
                "num_classes": len(labels),
            }
            for index, each in enumerate(vectors)
        )
        return {**envelope, "object": "list", "labels": labels, "data": [*map(encoded, items)]}

    params = PoolingParams("classify", body.truncate_prompt_tokens, priority=body.priority)
    return _run(call, body, "input", _split_input(body.input), params, write)


def rerank(call: Call) -> Task:
    body = _parse(call, _RerankBody)
    texts = [each if isinstance(each, str) else each.text for each in body.documents[: MAX_INPUTS + 1]]

    def write(vectors: list[Any], envelope: JsonObject) -> JsonObject:
        ranked = sorted(enumerate(float(each[0]) for each in vectors), key=lambda pair: -pair[1])
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index, score in ranked[: body.top_n or None]
        ]
        return {**envelope, "results": results}

    params = PoolingParams("rerank", body.truncate_prompt_tokens, priority=body.priority)
    return _run(call, body, "documents", [TextPair(body.query, text) for text in texts], params, write)


def _parse(call: Call, shape: Any) -> Any:
    fields = read_fields(call.request.body)
    for name, value in _FIXED.items():
        if fields.get(name, value) != value:
            raise RequestError(name, "is not supported by this server")
    return parse(fields, shape)


def _split_input(given: str | list[str | int | list[int]]) -> list[TextData | TokenData]:
    items = [given] if isinstance(given, str) else given
    if token_ids := [item for item in items if isinstance(item, int)]:
        if len(token_ids) < len(items):
            raise RequestError("input", "mixes token ids with texts: put each text's ids in a list")
        return [TokenData(token_ids)]
    return [
        TextData(item) if isinstance(item, str) else TokenData(item)
        for item in items[: MAX_INPUTS + 1]
        if not isinstance(item, int)
    ]


def _run(
    call: Call,
    body: _Body,
    field: str,
    inputs: Sequence[TextData | TokenData | TextPair],
    params: PoolingParams,
    write: Write,
) -> Task:
    if not 1 <= len(inputs) <= MAX_INPUTS:
        raise RequestError(field, f"must hold 1 to {MAX_INPUTS} items")
    call = call.for_model(body.model)
    params, is_quick = replace(params, adapter=call.adapter), call.is_quick and len(inputs) <= _QUICK_INPUTS

    def finish(done: Collection) -> list[bytes]:
        count = done.token_counts()["prompt_tokens"]
        usage = {"prompt_tokens": count, "total_tokens": count}
        envelope = {
            "id": done.reply_id,
            "created": int(time.time()),
            "model": call.model_name,
            "usage": usage,
        }
        reply = encode(write([done.vectors[each] for each in done.requests], envelope))
        if len(reply) > (limit := call.engine.settings.max_reply_bytes):
            raise RequestError(
                field, f"would make a reply larger than this server's limit of {limit:,} bytes"
            )
        return [reply, b"\n"]

    def prepare() -> Iterator[Collection | None]:
        work = Collection(f"{params.task}-{uuid.uuid4().hex}", HttpReply(), finish, is_quick)
        request, num_tokens = None, 0
        for index, each in enumerate(inputs):
            request_id = f"{work.reply_id}-{index}"
            try:
                request = call.engine.prepare(
                    request_id, [each], params, body.cache_salt, call.tenant, request
                )
            except RequestError as error:
                names = {"prompt": f"{field}[{index}]", "adapter": "model"}
                raise type(error)(names.get(error.field, error.field), error.message) from None
            if (num_tokens := num_tokens + request.num_prompt_tokens) > MAX_TOTAL_TOKENS:
                raise RequestError(field, f"must hold at most {MAX_TOTAL_TOKENS:,} tokens in all")
            work.requests[request_id] = request
            yield None
        yield work

    return Task(partial(in_turns, prepare()), is_quick, "working", len(inputs), body.deadline_seconds)
