import json
from itertools import groupby

import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from radixserve.handler.api.core.errors import ApiError
from tests.handler.api.agents import FULL_REPLY, HELLO, MESSAGES_TOOL, SCHEMA, call_text
from tests.handler.api.host import Host, named_events
from tests.handler.api.keyed_server import TENANTS

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]}


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def said(*blocks):
    return [{"role": "user", "content": [*blocks]}]


def test_every_event_comes_in_order_and_adds_up_to_the_whole_message(agent_host, script):
    fields = {"messages": HELLO, "tools": [MESSAGES_TOOL], **script(FULL_REPLY)}
    whole = Message.model_validate(agent_host.post("messages", **fields), strict=True)
    thought, answer, *calls = whole.content
    assert (thought.thinking.strip(), answer.text.strip(), whole.stop_reason) == (
        "Hmm.",
        "Let me see.",
        "tool_use",
    )
    assert [call.input for call in calls] == [{"city": "Orléans"}, {"city": "Nice"}]

    events = agent_host.post("messages", stream=True, **fields)
    start, *_, end, _ = [EVENT.validate_python(event, strict=True) for event in events]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    kinds = [kind for kind, _ in groupby(event["type"] for event in events)]
    assert kinds == ["message_start", *block * 4, "message_delta", "message_stop"]

    def joined(index, name):
        return "".join(each.get("delta", {}).get(name, "") for each in events if each.get("index") == index)

    assert (joined(0, "thinking"), joined(0, "signature")) == (thought.thinking, thought.signature)
    assert joined(1, "text") == answer.text
    assert [json.loads(joined(index, "partial_json")) for index in (2, 3)] == [call.input for call in calls]
    assert (end.delta.stop_reason, end.usage.output_tokens) == ("tool_use", whole.usage.output_tokens)
    assert (end.usage.input_tokens, end.usage.cache_read_input_tokens + 1) == (
        1,
        start.message.usage.input_tokens,
    )
    counted = agent_host.post("messages/count_tokens", messages=HELLO, tools=[MESSAGES_TOOL])
    assert counted == {"input_tokens": start.message.usage.input_tokens}


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, ("end_turn", None, "one, two; three")),
        ({"stop_sequences": ["three", "; "]}, ("stop_sequence", "; ", "one, two")),
        ({"max_tokens": 0}, ("max_tokens", None, "")),
    ],
)
def test_the_reason_for_stopping(host, script, fields, ending):
    reply = host.post("messages", messages=HELLO, **script("one, two; three"), **fields)
    words = "".join(block["text"] for block in reply["content"])
    assert (reply["stop_reason"], reply["stop_sequence"], words) == ending


def test_a_full_context_is_told_from_max_tokens(host, engine):
    room = engine.max_model_len - host.post("messages/count_tokens", messages=said())["input_tokens"]
    reply = host.post("messages", messages=said(text("~" * (room - 4))), max_tokens=99, ignore_eos=True)
    assert reply["stop_reason"] == "model_context_window_exceeded"
    status, body = host.call("v1/messages", {"messages": said(text("~" * 2 * room))})
    assert (status, body["error"]["message"].split(":")[0]) == (400, "prompt is too long")


def test_a_call_that_is_cut_short_has_an_empty_input_and_a_warning(agent_host, script):
    fields = script(call_text("weather", city="Orléans"))
    limit = len(fields["draft"]["token_ids"]) - 16
    reply = agent_host.post("messages", messages=HELLO, tools=[MESSAGES_TOOL], max_tokens=limit, **fields)
    assert (reply["stop_reason"], reply["content"][0]["input"]) == ("max_tokens", {})
    assert '{"city": "O' in reply["warnings"][0]


@pytest.mark.parametrize(
    "choice", [{"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}]
)
def test_a_tool_can_be_forced_beside_ones_that_only_anthropic_runs(host, choice):
    tools = [{"type": "web_search_20250305", "name": "web_search"}, MESSAGES_TOOL]
    reply = host.post("messages", messages=HELLO, tools=tools, tool_choice=choice, seed=1)
    assert [(block["name"], [*block["input"]]) for block in reply["content"]] == [("weather", ["city"])]
    assert reply["warnings"][0].endswith("not shown web_search_20250305")


def test_a_format_shapes_the_text(host):
    config = {"format": {"type": "json_schema", "schema": SCHEMA}, "effort": "low"}
    reply = host.post("messages", messages=HELLO, output_config=config, seed=1)
    assert json.loads(reply["content"][0]["text"]).keys() == {"city"}


def test_thinking_can_be_turned_off_or_given_a_budget(agent_host, script, prompts):
    agent_host.post("messages", messages=HELLO, thinking={"type": "disabled"}, max_tokens=1)
    assert prompts[0].endswith("</think>\n\n")
    budget = {"type": "enabled", "budget_tokens": 12}
    reply = agent_host.post(
        "messages", messages=HELLO, thinking=budget, max_tokens=60, **script("<think>\n" + "~" * 99)
    )
    assert 0 < reply["content"][0]["thinking"].count("~") <= 12
    assert reply["usage"]["output_tokens_details"]["thinking_tokens"] < reply["usage"]["output_tokens"]


DOCUMENT = {"type": "document", "title": "T", "source": {"type": "text", "data": "body"}}
FOUND = {"type": "search_result", "title": "T", "source": "here", "content": [text("body")]}
BILLING = "x-anthropic-billing-header: cc_version=1; cch=1fdf3;"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"system": [text(BILLING), text("a"), text("b")]}, "<s>system\na\nb</s><s>user\nhello"),
        ({"system": f"{BILLING}\n\na"}, "<s>system\na</s><s>user\nhello"),
        ({"messages": [*HELLO, {"role": "system", "content": "a"}]}, "<s>user\nhello</s><s>system\na"),
        ({"messages": said(DOCUMENT, FOUND)}, "<s>user\nT\nbody\nT\nhere\nbody"),
        ({"tools": [MESSAGES_TOOL], "tool_choice": {"type": "none"}}, "<s>user\nhello"),
        (
            {
                "messages": [
                    USE,
                    *said(text("a"), {"type": "tool_result", "tool_use_id": "1", "is_error": True}),
                ]
            },
            f"<s>assistant\n{call_text('weather')}</s><s>tool\nError:\n</s><s>user\na",
        ),
    ],
)
def test_blocks_reach_the_template(agent_host, prompts, fields, expected):
    agent_host.post("messages", **{"messages": HELLO, "max_tokens": 1, **fields})
    assert prompts == [f"{expected}</s><s>assistant\n"]


def test_a_last_message_from_the_assistant_is_continued(agent_host, prompts):
    prefill = [{"role": "assistant", "content": "Well"}, {"role": "assistant", "content": [text(",")]}]
    agent_host.post("messages", messages=[*HELLO, *prefill], max_tokens=1)
    assert prompts == ["<s>user\nhello</s><s>assistant\nWell,"]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [*HELLO, USE]}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": said({"type": "text"})}, "messages[0].content[0].text"),
        ({"messages": said({"type": "image", "source": {"type": "file"}})}, "messages[0].content[0].source"),
        ({"messages": said(DOCUMENT | {"source": {"type": "base64"}})}, "messages[0].content[0].source"),
        ({"messages": said({"type": "tool_result"})}, "messages[0].content[0].tool_use_id"),
        ({"messages": said({"type": "image_url"})}, "messages[0].content[0]"),
        ({"system": [{"type": "image"}]}, "system[0]"),
        ({"thread": {"type": "create"}}, "thread"),
        ({"stop_sequences": [1]}, "stop_sequences[0]"),
        ({"stop_sequences": ["a" * 2000]}, "stop_sequences"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": [MESSAGES_TOOL] * 2}, "tools[1].name"),
        ({"output_format": {"type": "json_schema"}}, "output_format.schema"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"container": "a"}, "container"),
        ({"instructions": "a"}, "instructions"),
        ({"tools": [{"name": "f", "parameters": {}}]}, "tools[0]"),
        ({"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "messages[0]"),
        ({"logprobs": True}, "logprobs"),
    ],
)
def test_a_refusal_has_anthropics_shape_and_names_the_field(host, fields, field):
    status, body = host.call("v1/messages", {"messages": HELLO, **fields})
    error = ErrorResponse.model_validate(body, strict=True).error
    assert (status, error.type, error.message.split(":")[0]) == (400, "invalid_request_error", field)


def test_the_servers_own_errors_have_that_shape_too(engine, host):
    status, body = Host(engine, TENANTS).call("v1/messages/count_tokens", {"messages": HELLO}, key="wrong")
    assert (status, ErrorResponse.model_validate(body).error.type) == (401, "authentication_error")
    request_id = host.open("v1/messages", {"messages": HELLO, "stream": True, "ignore_eos": True})
    host.service.advance()
    reply = host.service.reply(request_id)
    received = reply.take_piece()
    host.service[request_id].fail(ApiError(503, "gone"))
    last = named_events(received + reply.take_piece())[-1]
    assert (ErrorResponse.model_validate(last).error.type, last["status"]) == ("overloaded_error", 503)
