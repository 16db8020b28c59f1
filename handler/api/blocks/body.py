"""Both protocols take the sampling fields of /chat/completions, beside their own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.core.conversation import Conversation
from radixserve.handler.api.core.errors import renamed_fields
from radixserve.handler.api.core.jobs import GenerationJob
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.openai.fields import parse_body, translate_aliases
from radixserve.handler.api.openai.sampling import generation_job
from radixserve.handler.api.openai.schema import ChatBody, GenerationBody, ResponseFormat

_CHAT_DEFAULTS = msgspec.structs.asdict(ChatBody(messages=[]))
_CHAT_OUTPUTS = ("prompt_logprobs", "return_token_ids")  # for which a reply of blocks has no place


class BlocksBody(GenerationBody, kw_only=True):
    chat_template_kwargs: JsonObject = {}
    thinking_token_budget: int | None = None

    def ask_for_format(self, field: str, wanted: ResponseFormat | None) -> Mapping[str, str]:
        """Take the protocol's own `field` as `response_format`, and return the names to blame."""
        if wanted is None or wanted.type == "text":
            return {}
        if self.response_format is not None:
            raise RequestError(field, "can't be combined with response_format")
        self.response_format = wanted
        return {"response_format": field, "response_format.json_schema.schema": f"{field}.schema"}


def refuse_misplaced(part: object, *names: str) -> None:
    """For `__post_init__`. A part declares these fields of other APIs only so that they aren't dropped."""
    if given := [name for name in names if getattr(part, name) not in (None, [])]:
        raise ValueError(f"{given[0]} is a field of another API, and is not supported here")


Body = TypeVar("Body", bound=BlocksBody)


def parse_blocks_body(fields: JsonObject, shape: type[Body]) -> tuple[Body, dict[str, str]]:
    """The body, and the client's name for each field that it sent under an alias."""
    names = translate_aliases(fields)
    for name, default in _CHAT_DEFAULTS.items():
        is_taken = name in shape.__struct_fields__ and name not in _CHAT_OUTPUTS
        if not is_taken and fields.get(name, default) != default:
            raise RequestError(name, "is a field of /chat/completions, and is not supported here")
    for name in ("system", "instructions"):
        if fields.get(name) and name not in shape.__struct_fields__:
            raise RequestError(name, "is another API's field for the system prompt")
    with renamed_fields(names):
        body = parse_body(fields, shape)
        if body.n != 1:
            raise RequestError("n", "must be 1 here: /chat/completions gives several choices")
    return body, names


def blocks_job(
    body: BlocksBody, chat: Conversation, names: Mapping[str, str], **params: Any
) -> GenerationJob:
    """`names` has the client's name for each field that the engine or /chat/completions calls otherwise."""
    with renamed_fields(names):
        job = generation_job(body, chat, names, thinking_token_budget=body.thinking_token_budget, **params)
    shaping = job.field_names["grammar"]
    return replace(job, field_names={**job.field_names, "grammar": names.get(shaping, shaping)})
