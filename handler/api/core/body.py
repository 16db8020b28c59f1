"""From a request's bytes to a typed object."""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.json_text import decode_json

Body = TypeVar("Body")

# Fields of OpenAI's and vLLM's APIs that would change the reply and that we can't honour, each with
# the values that ask for nothing.
_UNSUPPORTED: Mapping[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none",),
    "functions": ([],),
    "guided_whitespace_pattern": (),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "modalities": ([], ["text"]),
    "moderation": (),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "store": (False,),
    "structural_tag": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}


def read_text(body: bytes | None) -> str:
    if body is None:
        raise ApiError(400, "the body came as a form: send the header 'Content-Type: application/json'")
    try:
        return body.decode(json.detect_encoding(body))  # also drops a byte order mark
    except UnicodeDecodeError as error:
        raise ApiError(400, f"the body is not valid UTF-8: {error.reason} at byte {error.start}") from None


def read_json(text: str) -> dict[str, Any]:
    if not text or text.isspace():
        raise ApiError(400, "the body is empty: POST a JSON object")
    try:
        fields: dict[str, Any] = decode_json(text, dict[str, Any])
    except ValueError as error:
        raise ApiError(400, f"the body can't be read as a JSON object: {error}") from None
    return fields


def parse(fields: Mapping[str, Any], shape: type[Body]) -> Body:
    """Check `fields` against `shape`. A null is a field left out, and unknown fields are dropped."""
    given = {name: _whole_as_integer(value) for name, value in fields.items() if value is not None}
    for name, harmless in _UNSUPPORTED.items():
        if name in given and given[name] not in harmless:
            raise RequestError(name, "is not supported by this server")
    try:
        return msgspec.convert(given, shape, str_keys=True)
    except msgspec.ValidationError as error:
        raise _name_the_field(str(error)) from None


def _whole_as_integer(value: Any) -> Any:
    """JSON has one kind of number, and some clients write 100 as 100.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


def _name_the_field(message: str) -> RequestError:
    """msgspec gives the place only inside its message, as in "Expected `int` - at `$.n`"."""
    problem, path = message, ""
    if located := re.fullmatch(r"(.*) - at (?:`key` in )?`\$\.(.*)`", message, re.DOTALL):
        problem, path = located[1], located[2].removesuffix("[...]")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        return RequestError(f"{path}.{missing[1]}".lstrip("."), "is required")
    return RequestError(path, problem[:1].lower() + problem[1:200])
