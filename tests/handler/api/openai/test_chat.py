import json

import jsonschema
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from radixserve.engine.core.engine import Engine
from radixserve.engine.text.reasoning import ReasoningParser
from radixserve.engine.types.outputs import ChoiceDelta
from radixserve.engine.types.settings import Settings
from radixserve.handler.api.core.events import EventParser
from radixserve.handler.api.core.tools import Function, ToolPolicy
from radixserve.handler.api.openai.chat import ChatWriter
from radixserve.handler.api.openai.schema import ChatBody
from tests.handler.api.host import Host
from tests.tiny_models import SPECIAL_TOKENS

HELLO = [{"role": "user", "content": "hello"}]
SCHEMAS = {
    "switch": {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]},
    'say "é"': {
        "$defs": {"tone": {"enum": ["low }", 'high "']}},
        "properties": {"tone": {"$ref": "#/$defs/tone"}},
        "required": ["tone"],
    },
    "nothing": None,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMAS[name]}} for name in SCHEMAS]
CALL = {"id": "call_1", "type": "function", "function": {"name": "switch", "arguments": '{"on": true}'}}
HISTORY = [
    *HELLO,
    {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "done"},
    {"role": "tool", "tool_call_id": "call_1", "content": "again"},
]
# It knows tools, and opens a reasoning block unless told not to.
RICH_TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls %}"
    "{{ call.function.name }}({{ call.function.arguments.on }}){% endfor %};"
    "{% endfor %}{% if enable_thinking is not false %}<think>\n{% endif %}"
)


@pytest.fixture(scope="module")
def rich_host(tiny_model):
    return Host(
        Engine(Settings(model=tiny_model, device="cpu", kv_cache_tokens=2048, chat_template=RICH_TEMPLATE))
    )


def rendered(host, **fields):
    return host.post("detokenize", tokens=host.post("tokenize", **fields)["tokens"])["prompt"]


def streamed_calls(events):
    calls = []
    for event in events:
        for piece in ChatCompletionChunk.model_validate(event, strict=True).choices[0].delta.tool_calls or ():
            if piece.id:
                calls.append({"name": piece.function.name, "arguments": ""})
            calls[piece.index]["arguments"] += piece.function.arguments
    return calls


def test_whole_and_streamed_replies_agree_and_have_openais_shape(host):
    fields = {"messages": HELLO, "seed": 1, "max_completion_tokens": 20, "logprobs": True, "top_logprobs": 2}
    (whole,) = ChatCompletion.model_validate(host.post("chat/completions", **fields), strict=True).choices
    events = host.post("chat/completions", stream=True, **fields)
    chunks = [ChatCompletionChunk.model_validate(event, strict=True).choices[0] for event in events]
    assert [chunk.delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert "".join(chunk.delta.content or "" for chunk in chunks) == whole.message.content
    assert [entry for chunk in chunks for entry in chunk.logprobs.content] == whole.logprobs.content
    assert chunks[-1].finish_reason == whole.finish_reason
    assert {len(entry.top_logprobs) for entry in whole.logprobs.content} == {2}
    spelled = b"".join(
        bytes(entry.bytes) for entry in whole.logprobs.content if entry.token not in SPECIAL_TOKENS
    )
    assert spelled.decode(errors="replace") == whole.message.content


def test_parts_the_developer_role_and_a_prefilled_reply_reach_the_template(host):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]},
        {"role": "assistant", "content": "Well,"},
    ]
    prompt = rendered(host, messages=messages, continue_final_message=True)
    assert prompt == "<s>system: Be brief.</s>user: one\ntwo</s>assistant: Well,"


@pytest.mark.parametrize("content", ["Well,", "Well, ", ""])
@pytest.mark.parametrize("flags", [({"continue_final_message": True}, {}), ({}, {"prefix": True})])
def test_a_continued_message_is_rendered_as_transformers_does(rich_host, engine, content, flags):
    messages = [*HELLO, {"role": "assistant", "content": content, **flags[1]}]
    expected = engine.tokenizer.pretrained.apply_chat_template(
        messages, chat_template=RICH_TEMPLATE, continue_final_message=True, return_dict=False
    )
    assert rich_host.post("tokenize", messages=messages, **flags[0])["tokens"] == expected


def test_a_message_that_the_template_rewrites_is_still_continued(host, engine, monkeypatch):
    template = "{% for each in messages %}{{ each.content | upper }};{% endfor %}>"
    monkeypatch.setattr(engine.tokenizer.pretrained, "chat_template", template)
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    assert rendered(host, messages=messages, continue_final_message=True) == "HELLO;>Well,"


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "So.", "reasoning_content": "Hmm."},
        {"content": "So.", "reasoning": "Hmm."},
        {"content": [{"type": "thinking", "thinking": "Hmm.", "signature": "x"}, "So."]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}, "So."]},
        {"content": [{"type": "reasoning", "text": "Hmm."}, {"type": "text", "text": "So."}]},
    ],
)
def test_each_spelling_of_earlier_reasoning_reaches_the_template(host, engine, monkeypatch, fields):
    template = "{{ messages[1].reasoning_content }}|{{ messages[1].content }}"
    monkeypatch.setattr(engine.tokenizer.pretrained, "chat_template", template)
    assert rendered(host, messages=[*HELLO, {"role": "assistant", **fields}, *HELLO]) == "Hmm.|So."


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"enable_thinking": False}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"reasoning": {"enabled": False}}, False),
        ({"reasoning": {"effort": "none"}}, False),
        ({"reasoning": {"effort": "high"}}, True),
        ({"reasoning": {"exclude": True}}, True),
    ],
)
def test_other_servers_switches_for_reasoning_move_a_template_that_has_one(host, rich_host, fields, thinks):
    assert rendered(rich_host, messages=HELLO, **fields).endswith("<think>\n") == thinks
    assert rendered(host, messages=HELLO, **fields) == rendered(host, messages=HELLO)


def test_a_tool_may_return_nothing_and_a_prompt_may_ask_for_another_bos(rich_host):
    messages = [*HISTORY[:2], {"role": "tool", "tool_call_id": "call_1", "content": None}]
    prompt = rendered(rich_host, messages=messages, add_special_tokens=True, reasoning_effort="none")
    assert prompt == "<s>user: hello;assistant: switch(True)switch(True);tool: ;"


def test_a_template_that_ignores_tools_gets_them_as_text(host):
    prompt = rendered(host, messages=HISTORY, tools=TOOLS)
    assert json.dumps(TOOLS[0]["function"]) in prompt
    assert prompt.count('<tool_call>\n{"name": "switch", "arguments": {"on": true}}\n</tool_call>') == 2
    assert (
        "user: <tool_response>\ndone\n</tool_response>\n<tool_response>\nagain\n</tool_response></s>"
        in prompt
    )
    assert rendered(host, messages=HELLO, tools=TOOLS, tool_choice="none") == rendered(host, messages=HELLO)


def test_a_template_that_knows_tools_gets_them_as_they_are(rich_host):
    prompt = rendered(
        rich_host, messages=HISTORY, tools=TOOLS[:1], chat_template_kwargs={"enable_thinking": False}
    )
    assert prompt == "[switch]user: hello;assistant: switch(True)switch(True);tool: done;tool: again;"


def test_a_block_that_the_prompt_opens_is_reasoning_even_before_a_shaped_reply(rich_host):
    def message(**fields):
        reply = rich_host.post("chat/completions", messages=HELLO, max_tokens=6, temperature=0, **fields)
        return reply["choices"][0]["message"]

    assert message()["content"] == ""
    assert message()["reasoning_content"]
    assert "reasoning_content" not in message(reasoning_effort="none")
    assert message(guided_choice=["yes"]) == message()
    assert message(guided_choice=["yes"], reasoning_effort="none")["content"] == "yes"


@pytest.mark.parametrize("seed", range(6))
def test_even_a_random_model_makes_valid_required_calls(host, seed):
    fields = {"messages": HELLO, "tools": TOOLS, "tool_choice": "required", "seed": seed}
    (choice,) = ChatCompletion.model_validate(host.post("chat/completions", **fields), strict=True).choices
    calls = [call.function.model_dump() for call in choice.message.tool_calls]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert len({call.id for call in choice.message.tool_calls}) == len(calls)
    for call in calls:
        closed = {**(SCHEMAS[call["name"]] or {}), "additionalProperties": False}
        jsonschema.validate(json.loads(call["arguments"]), closed)
    assert streamed_calls(host.post("chat/completions", stream=True, **fields)) == calls


@pytest.mark.parametrize("tool", TOOLS)
def test_a_named_or_lone_allowed_tool_is_called_once(host, tool):
    named = {"type": "function", "function": {"name": tool["function"]["name"]}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for fields in ({"tool_choice": named}, {"tool_choice": allowed, "parallel_tool_calls": False}):
        (choice,) = host.post("chat/completions", messages=HELLO, tools=TOOLS, **fields)["choices"]
        assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == [
            named["function"]["name"]
        ]


def test_with_a_format_and_optional_tools_a_choice_is_a_call_or_an_answer(host):
    wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": {"const": 7}}}
    fields = {"tools": TOOLS, "response_format": wanted, "n": 32, "seed": 0, "temperature": 50}
    choices = host.post("chat/completions", messages=HELLO, **fields)["choices"]
    endings = {(choice["finish_reason"], choice["message"]["content"]) for choice in choices}
    assert endings == {("stop", "7"), ("tool_calls", None)}


@pytest.mark.parametrize(("allows_several", "names"), [(True, ["a", "b"]), (False, ["a"])])
def test_a_free_reply_splits_into_reasoning_content_and_calls(allows_several, names):
    policy = ToolPolicy([Function("a"), Function("b")], is_forced=False, allows_several=allows_several)
    calls = "".join(f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>\n' for name in "ab")
    delta = ChoiceDelta(0, decoded_text=f"<think>\nHmm.</think>\n\nSure.{calls}", finish_reason="stop")
    update = EventParser(None, ReasoningParser("<think>", "</think>"), policy).parse(delta)
    choice = ChatWriter("tiny", ChatBody(messages=[])).choice(update)
    message = choice["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hmm.", "Sure.")
    assert [call["function"]["name"] for call in message["tool_calls"]] == names
    assert choice["finish_reason"] == "tool_calls"


def test_what_a_schema_cannot_enforce_is_told_once_or_with_strict_refused(host):
    schema = {"type": "object", "properties": {"ids": {"type": "array", "uniqueItems": True}}}

    def as_format(**strict):
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, **strict}}}

    def as_tool(**strict):
        tool = {"type": "function", "function": {"name": "tag", "parameters": schema, **strict}}
        return {"tools": [*TOOLS, tool], "tool_choice": "required"}

    def beside_tools(**strict):
        return {"tools": TOOLS, **as_format(**strict)}

    request = {"messages": HELLO, "max_tokens": 4, "n": 2}
    place = "uniqueItems at #/properties/ids"
    for fields, label, param in [
        (as_format, "", "response_format"),
        (as_tool, "the parameters of 'tag': ", "tools"),
        (beside_tools, "response_format: ", "response_format or tools"),
    ]:
        warnings = [f"{label}{place} is not enforced"]
        assert host.post("chat/completions", **request, **fields())["warnings"] == warnings
        first, *others = host.post("chat/completions", stream=True, **request, **fields(strict=False))
        assert first["warnings"] == warnings
        assert not any("warnings" in event for event in others)
        status, refusal = host.call("v1/chat/completions", request | fields(strict=True))
        assert (status, refusal["error"]["param"]) == (400, param)
        assert refusal["error"]["message"].endswith(
            f"{label}strict is set, but these can't be enforced: {place}"
        )
    assert host.post("completions", prompt=["a", "b"], max_tokens=1, **as_format())["warnings"]


def test_a_strict_tool_is_shown_to_the_model_like_any_other(host):
    strict = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
    assert rendered(host, messages=HELLO, tools=strict) == rendered(host, messages=HELLO, tools=TOOLS)
    assert "warnings" not in host.post(
        "chat/completions", messages=HELLO, tools=strict, tool_choice="required"
    )
