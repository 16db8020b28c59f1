"""From a request body to a job for the core."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from radixserve.engine.types.data import TextData, TokenData
from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.params import Draft, Grammar, SamplingParams
from radixserve.handler.api.core.conversation import Conversation
from radixserve.handler.api.core.errors import renamed_fields
from radixserve.handler.api.core.jobs import GenerationJob, Truncation
from radixserve.handler.api.core.json_text import JsonObject, decode_json
from radixserve.handler.api.openai.messages import content_texts
from radixserve.handler.api.openai.schema import GenerationBody, SamplingFields, StructuredOutputs

_ANY_OBJECT = Grammar("json_schema", {"type": "object"})


def generation_job(
    body: GenerationBody,
    prompts: Conversation | Sequence[TextData | TokenData],
    field_names: Mapping[str, str],
    **params: Any,
) -> GenerationJob:
    """`params` are those of SamplingParams that the two endpoints spell differently."""
    names = dict(field_names)
    names["grammar"], params["grammar"] = _requested_grammar(body)
    if body.use_beam_search or (body.best_of or 0) > max(body.n, 1):
        params["best_of"] = body.best_of
    values = {name: getattr(body, name) for name in SamplingFields.__struct_fields__}
    values["priority"] = body.priority or 0  # clients send false for none
    if not body.use_beam_search:
        values["length_penalty"] = body.length_penalty or None
    if body.max_completion_tokens is not None:
        names["max_tokens"], values["max_tokens"] = "max_completion_tokens", body.max_completion_tokens
    if body.prediction:
        values["prediction"] = "".join(content_texts("prediction.content", body.prediction.content))
    if body.draft:
        values["draft"] = Draft(**msgspec.structs.asdict(body.draft))
    if body.prompt_logprobs is not None:
        values["prompt_logprobs"] = body.prompt_logprobs
    with renamed_fields(names):
        return GenerationJob(
            prompts,
            SamplingParams(**values | params),
            names,
            body.cache_salt,
            body.deadline_seconds,
            lists_tokens=body.return_token_ids,
            truncation=_truncation(body),
        )


def _truncation(body: GenerationBody) -> Truncation | None:
    if (length := body.truncate_prompt_tokens) is None:
        return None
    if length < 1 and length != -1:
        raise RequestError("truncate_prompt_tokens", f"must be at least 1, or -1 for what fits, not {length}")
    return Truncation(None if length == -1 else length, keeps_end=body.truncation_side == "left")


def _requested_grammar(body: GenerationBody) -> tuple[str, Grammar | None]:
    """The shape that the reply must have, if any, after the name of the field that asks for it."""
    found = list(_grammars(body))
    if any(grammar.kind == "json_schema" and grammar != _ANY_OBJECT for _, grammar in found):
        found = [each for each in found if each[1] != _ANY_OBJECT]  # a schema says more
    for field, grammar in found[1:]:  # a client for several servers may say one thing in several ways
        if (grammar.kind, grammar.source) != (found[0][1].kind, found[0][1].source):
            raise RequestError(field, f"can't be combined with {found[0][0]}")
    return found[0] if found else ("grammar", None)


def _grammars(body: GenerationBody) -> Iterator[tuple[str, Grammar]]:
    if (wanted := body.response_format) and wanted.type != "text":
        places = (wanted.json_schema and wanted.json_schema.schema, wanted.schema, wanted.value)
        schema = next((each for each in places if each is not None), None)
        if schema is None and wanted.type == "json_schema":
            raise RequestError("response_format.json_schema.schema", "is required")
        is_any_object = not schema and wanted.type == "json_object"
        strict = bool(wanted.strict or (wanted.json_schema and wanted.json_schema.strict))
        yield "response_format", _ANY_OBJECT if is_any_object else Grammar("json_schema", schema, strict)
    if body.structured_outputs is not None:
        yield from _vllm_grammars("structured_outputs.", body.structured_outputs)
    guided = StructuredOutputs(
        json=body.guided_json, regex=body.guided_regex, choice=body.guided_choice, grammar=body.guided_grammar
    )
    yield from _vllm_grammars("guided_", guided)
    if (
        body.json_schema is not None and body.json_schema != ""
    ):  # llama.cpp's clients send an empty string for none
        yield "json_schema", Grammar("json_schema", _schema("json_schema", body.json_schema))
    if body.regex:
        yield "regex", Grammar("regex", body.regex)
    for name, source in ("grammar", body.grammar), ("ebnf", body.ebnf):
        if source:
            yield name, Grammar("grammar", source)


def _vllm_grammars(prefix: str, wanted: StructuredOutputs) -> Iterator[tuple[str, Grammar]]:
    for name in ("structural_tag", "whitespace_pattern"):
        if getattr(wanted, name) is not None:
            raise RequestError(prefix + name, "is not supported by this server")
    if wanted.disable_additional_properties:
        raise RequestError(prefix + "disable_additional_properties", "is not supported: say so in the schema")
    if wanted.json is not None:
        yield prefix + "json", Grammar("json_schema", _schema(prefix + "json", wanted.json))
    if wanted.json_object:
        yield prefix + "json_object", _ANY_OBJECT
    if wanted.regex is not None:
        yield prefix + "regex", Grammar("regex", wanted.regex)
    if wanted.choice is not None:
        yield prefix + "choice", Grammar("choice", wanted.choice)
    if wanted.grammar is not None:
        yield prefix + "grammar", Grammar("grammar", wanted.grammar)


def _schema(field: str, schema: JsonObject | str) -> JsonObject:
    if not isinstance(schema, str):
        return schema
    try:
        decoded: JsonObject = decode_json(schema, JsonObject)
    except ValueError as error:
        raise RequestError(field, f"is not a JSON schema: {error}") from None
    return decoded
