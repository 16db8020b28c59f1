"""Requests that are wrong in every way, from random bytes to a valid body with one part changed."""

import copy
import json

from hypothesis import strategies as st

from radixserve.handler.api.anthropic import schema as anthropic_schema
from radixserve.handler.api.openai import schema
from radixserve.handler.api.responses import schema as responses_schema

_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": _SCHEMA}}
_CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
_HELLO = [{"role": "system", "content": "a"}, {"role": "user", "content": [{"type": "text", "text": "b"}]}]
_CALLED = [*_HELLO, {"role": "assistant", "tool_calls": [_CALL]}, {"role": "tool", "content": "c"}]
_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}}
_DRAFT = {"token_ids": [5], "distributions": [{"5": 1.0}], "acceptance_threshold": 0.5}
_PROMPTS = [
    {"prompt": "a", "echo": True, "logprobs": 2, "stop": ["x"], "logit_bias": {"5": 1}},
    {"prompt": [[5, 6], "b"], "n": 2, "stream": True, "stream_options": {"include_usage": True}},
    {"prompt": [5], "draft": _DRAFT, "bad_words": ["a"], "stop_token_ids": [7], "deadline_seconds": 60},
    {"prompt": "a", "prediction": {"content": ["b"]}, "cache_salt": "s", "pin_seconds": 0.01, "seed": 1},
    {"prompt": "a", "structured_outputs": {"choice": ["b"]}},
]
_CHATS = [
    {"messages": _HELLO, "logprobs": True, "top_logprobs": 1, "chat_template_kwargs": {"a": 1}},
    {"messages": _CALLED, "tools": [_TOOL], "stream": True},
    {"messages": _HELLO, "tools": [_TOOL], "tool_choice": {"type": "function", "function": {"name": "f"}}},
    {"messages": _HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    {"messages": [*_HELLO, {"role": "assistant", "content": "c"}], "continue_final_message": True},
    {"messages": [{"role": "user", "content": [_IMAGE]}]},
]
_ITEMS = [
    {"role": "developer", "content": [{"type": "input_text", "text": "a"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}], "encrypted_content": "c"},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "d"},
]
_CUSTOM = {"type": "custom", "name": "g", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
_GROUP = {"type": "namespace", "name": "n", "tools": [{"type": "function", **_TOOL["function"]}]}
_RESPONSES = [
    {"input": "a", "instructions": "b", "top_logprobs": 1, "metadata": {"a": "b"}, "stream": True},
    {"input": _ITEMS, "tools": [_GROUP, {"type": "web_search"}], "reasoning": {"effort": "low"}},
    {"input": "a", "tools": [_CUSTOM], "tool_choice": {"type": "custom", "name": "g"}, "store": False},
    {"input": [{"id": "a"}], "previous_response_id": "b"},
    {"input": "a", "text": {"format": {"type": "json_schema", "schema": _SCHEMA}}},
]
_SOURCE = {"type": "document", "source": {"type": "text", "data": "a"}, "title": "b"}
_BLOCKS = [
    {"role": "user", "content": [_SOURCE]},
    {"role": "assistant", "content": [{"type": "thinking"}, {"type": "tool_use", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [_SOURCE]}]},
]
_MESSAGES = [
    {"messages": _HELLO, "system": "a", "stop_sequences": ["b"], "thinking": {"type": "adaptive"}},
    {"messages": _BLOCKS, "tools": [{"name": "f", "input_schema": _SCHEMA}], "tool_choice": {"type": "any"}},
    {
        "messages": _HELLO,
        "output_config": {"format": {"type": "json_schema", "schema": _SCHEMA}},
        "stream": True,
    },
]
_VALID = {
    "": _PROMPTS + _CHATS,
    "v1/completions": _PROMPTS,
    "v1/chat/completions": _CHATS,
    "v1/responses": _RESPONSES,
    "v1/messages": _MESSAGES,
    "v1/tokenize": [{"prompt": "a"}, *_CHATS],
    "v1/messages/count_tokens": _MESSAGES,
    "v1/responses/resp_1": [{}],
    "v1/detokenize": [{"tokens": [5, 6]}],
    "v1/cache/events": [{"cursor": "a-1"}],
    "v1/stats": [{}],
    "v1/models": [{}],
    "v1/models/tiny": [{}],
    "v1/%ff/x": [{}],
}
_SHAPES = [shape for each in (schema, responses_schema, anthropic_schema) for shape in vars(each).values()]
_FIELDS = {name for shape in _SHAPES for name in getattr(shape, "__struct_fields__", ())}
_NAMES = st.sampled_from(sorted(_FIELDS | {"5", "-1", "$ref", "properties", "required"}))
_NUMBERS = [-1, 0, 1, 3, 64, 511, 512, 2**31, 2**63, 2**64, -(2**63), 10**400, 1e-320, 1e-40, 0.5, 1e308]
_WORDS = [
    "",
    " ",
    "user",
    "assistant",
    "tool",
    "text",
    "required",
    "json_object",
    "<s>",
    "\0",
    "\ud800",
    "{}",
]
_SCALARS = st.sampled_from([None, True, False, *_NUMBERS, *_WORDS]) | st.floats() | st.text(max_size=4)
_VALUES = _SCALARS | st.recursive(
    _SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_NAMES, inner, max_size=3),
    max_leaves=5,
)


def _containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers(item)


@st.composite
def _changed(draw, valid):
    body = copy.deepcopy(draw(st.sampled_from(valid)))
    for _ in range(draw(st.integers(1, 2))):
        container = draw(st.just(body) | st.sampled_from(list(_containers(body))))
        if isinstance(container, list):
            start = draw(st.integers(0, len(container)))
            container[start : start + 1] = draw(st.lists(_VALUES, max_size=1))
        else:
            container[draw(st.sampled_from([*container, "a"]) | _NAMES)] = draw(_VALUES)
    for name in (
        "max_tokens",
        "max_completion_tokens",
        "max_output_tokens",
    ):  # long replies would only cost time
        if name not in body or body[name] is None or (isinstance(body[name], int | float) and body[name] > 3):
            body[name] = 3
    return json.dumps(body).encode()


@st.composite
def _spliced(draw, valid):
    body = draw(_changed(valid))
    start = draw(st.integers(0, len(body)))
    return body[:start] + draw(st.binary(max_size=3)) + body[start + draw(st.integers(0, 3)) :]


@st.composite
def requests(draw):
    """A path, a body and a content type."""
    path = draw(st.sampled_from(list(_VALID)[:6]) | st.sampled_from(list(_VALID)))
    arbitrary = st.binary(max_size=40) | _VALUES.map(lambda value: json.dumps(value).encode())
    bodies = draw(st.sampled_from([_changed(_VALID[path])] * 4 + [_spliced(_VALID[path]), arbitrary]))
    return path, draw(bodies), draw(st.sampled_from(["application/json"] * 4 + ["text/plain", "é; q"]))


def assert_is_no_fault_of_ours(status, reply):
    assert status in (200, 400, 403, 404, 408), reply
    for message in reply if isinstance(reply, list) else [reply]:
        assert (message.get("error") or {}).get("type") not in ("server_error", "api_error"), message
        assert status == 200 or message["error"]["message"]
