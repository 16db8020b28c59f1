"""The fields of other servers' requests that this one doesn't have."""

from collections.abc import Mapping
from typing import Any

from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.core.body import Body, parse
from radixserve.handler.api.core.json_text import JsonObject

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


def parse_body(fields: JsonObject, shape: type[Body]) -> Body:
    for name, harmless in _UNSUPPORTED.items():
        if name in fields and fields[name] not in harmless:
            raise RequestError(name, "is not supported by this server")
    return parse(fields, shape)
