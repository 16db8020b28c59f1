import json
import re
from itertools import groupby

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from radixserve.handler.api.core.errors import ApiError
from tests.handler.api.agents import FULL_REPLY, RESPONSES_TOOL, SCHEMA, call_text
from tests.handler.api.host import named_events

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "+" /[a-c]{2}/ "\\n\\"end\\""'},
}


def without_ids(output):
    return [{name: value for name, value in item.items() if name not in ("id", "call_id")} for item in output]


def streamed(host, **fields):
    events = host.post("responses", stream=True, **fields)
    assert [EVENT.validate_python(event, strict=True).sequence_number for event in events] == [
        *range(len(events))
    ]
    return events


def test_every_event_comes_in_order_and_adds_up_to_the_whole_response(agent_host, script):
    fields = {"input": "hello", "tools": [RESPONSES_TOOL], "metadata": {"a": "b"}, **script(FULL_REPLY)}
    whole = agent_host.post("responses", **fields)
    response = Response.model_validate(whole, strict=True)
    assert (response.status, response.output_text.strip(), response.metadata) == (
        "completed",
        "Let me see.",
        {"a": "b"},
    )
    assert response.output[0].content[0].text.strip() == "Hmm."
    assert [json.loads(call.arguments) for call in response.output[2:]] == [
        {"city": "Orléans"},
        {"city": "Nice"},
    ]
    assert len({call.call_id for call in response.output[2:]}) == 2
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    events = streamed(agent_host, **fields)

    def item(kind, has_part):
        names = [f"{kind}.delta", f"{kind}.done"]
        names = ["content_part.added", *names, "content_part.done"] if has_part else names
        return ["output_item.added", *names, "output_item.done"]

    assert [kind.removeprefix("response.") for kind, _ in groupby(event["type"] for event in events)] == [
        *("created", "in_progress", *item("reasoning_text", True), *item("output_text", True)),
        *(*item("function_call_arguments", False) * 2, "completed"),
    ]
    output = events[-1]["response"]["output"]
    assert without_ids(output) == without_ids(whole["output"])
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for index, each in enumerate(output):
        own = [event for event in events if event.get("item_id") == each["id"]]
        assert {event["output_index"] for event in own} == {index}
        text = "".join(event.get("delta", "") for event in own)
        assert text == (each.get("arguments") or each["content"][0]["text"])


def test_a_reply_that_is_cut_short_is_incomplete(agent_host, script):
    fields = script(call_text("weather", city="Orléans"))
    limit = len(fields["draft"]["token_ids"]) - 16
    last = streamed(agent_host, input="hello", tools=[RESPONSES_TOOL], max_output_tokens=limit, **fields)[-1]
    assert last["type"] == "response.incomplete"
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [(item["type"], item["status"]) for item in last["response"]["output"]] == [
        ("function_call", "incomplete")
    ]


def test_a_custom_tool_gets_text_in_its_grammar_which_comes_back_as_history(agent_host, prompts, script):
    fields = {"tools": [PATCH, RESPONSES_TOOL], "tool_choice": {"type": "custom", "name": "patch"}, "seed": 1}
    events = streamed(agent_host, input="hello", **fields, **script("<tool_call>"))
    (call,) = events[-1]["response"]["output"]
    assert call["type"] == "custom_tool_call"
    assert re.fullmatch(r'\+[a-c]{2}\n"end"', call["input"])
    deltas = [event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == call["input"]
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "applied"}
    agent_host.post("responses", input=[result], previous_response_id=events[0]["response"]["id"], **fields)
    assert prompts[1].startswith(f"{prompts[0]}{call_text('patch', input=call['input'])}</s><s>tool\napplied")


def test_a_call_names_its_namespace(agent_host, prompts, script):
    group = {"type": "namespace", "name": "sky", "description": "Above us.", "tools": [RESPONSES_TOOL]}
    allowed = [{"type": "function", "namespace": "sky", "name": "weather"}]
    fields = {"tools": [RESPONSES_TOOL, group], "parallel_tool_calls": False, "seed": 1}
    fields["tool_choice"] = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    (call,) = agent_host.post("responses", input="hello", **fields, **script("<tool_call>"))["output"]
    assert (call["namespace"], call["name"]) == ("sky", "weather")
    agent_host.post("responses", input=[{"role": "user", "content": "hello"}, call], **fields)
    assert "Above us." in prompts[0]
    assert prompts[1].count('"name": "sky__weather"') == 2


def test_hosted_tools_are_left_out_with_a_warning(agent_host, prompts):
    hosted = [{"type": "web_search"}, {"type": "mcp", "authorization": "secret"}]
    response = agent_host.post(
        "responses", input="hello", tools=[*hosted, RESPONSES_TOOL], max_output_tokens=1
    )
    added = {"type": "additional_tools", "role": "developer", "tools": [RESPONSES_TOOL]}
    agent_host.post("responses", input=[added, {"role": "user", "content": "hello"}], max_output_tokens=1)
    assert prompts[0] == prompts[1]
    assert response["tools"] == [RESPONSES_TOOL]
    assert response["warnings"] == [
        "tools: this server has no built-in tools, so the model is not shown web_search, mcp"
    ]


def test_a_format_shapes_the_text(host):
    wanted = {"type": "json_schema", "name": "place", "schema": SCHEMA, "strict": True}
    response = Response.model_validate(host.post("responses", input="hello", text={"format": wanted}, seed=1))
    assert json.loads(response.output_text).keys() == {"city"}
    assert response.text.format.name == "place"


def test_logprobs_are_those_of_chat_whole_and_streamed(host):
    fields = {"seed": 1, "max_tokens": 9, "top_logprobs": 2}
    chat = host.post("chat/completions", messages=[{"role": "user", "content": "a"}], logprobs=True, **fields)
    expected = chat["choices"][0]["logprobs"]["content"]
    assert host.post("responses", input="a", **fields)["output"][0]["content"][0]["logprobs"] == expected
    deltas = [event for event in streamed(host, input="a", **fields) if event["type"].endswith(".delta")]
    assert [entry for event in deltas for entry in event["logprobs"]] == expected


def test_an_effort_moves_a_template_that_has_a_switch(agent_host, prompts):
    for effort in ("none", "high"):
        agent_host.post("responses", input="a", reasoning={"effort": effort}, max_output_tokens=1)
    assert ["</think>" in prompt for prompt in prompts] == [True, False]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": "x" * 5000}, "input"),
        ({"input": [{"content": "a"}]}, "input[0].role"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].image_url",
        ),
        ({"input": [{"type": "web_search_call"}]}, "input[0]"),
        ({"input": [{"type": "function_call"}]}, "input[0].name"),
        ({"input": [{"id": "msg_1"}]}, "input[0]"),
        ({"messages": [{}]}, "messages"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"n": 2}, "n"),
        ({"system": "a"}, "system"),
        ({"reasoning": {"enabled": False}}, "reasoning"),
        ({"input": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "input[0]"),
        ({"tools": [{"type": "function", "name": "f", "input_schema": {}}]}, "tools[0]"),
        ({"tools": [{"type": "web_search"}, *[{"type": "function", "name": "f"}] * 2]}, "tools[2].name"),
        ({"store": "no"}, "store"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"metadata": {"a": "b" * 513}}, "metadata"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name"),
        ({"tools": [PATCH | {"format": {"type": "grammar"}}]}, "tools[0].format"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [RESPONSES_TOOL], "top_logprobs": 1}, "include"),
    ],
)
def test_a_refusal_names_the_field(host, fields, param):
    status, body = host.call("v1/responses", {"input": "hello", **fields})
    assert (status, body["error"]["param"]) == (400, param)


def test_a_stream_that_fails_ends_with_the_two_events_that_clients_read(host):
    request_id = host.open("v1/responses", {"input": "a", "stream": True, "ignore_eos": True})
    host.service.advance()
    reply = host.service.reply(request_id)
    received = reply.take_piece()
    host.service[request_id].fail(ApiError(503, "gone", code="engine_failure"))
    events = [
        EVENT.validate_python(each, strict=True) for each in named_events(received + reply.take_piece())
    ]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert (events[-2].type, events[-2].code, events[-2].status) == ("error", "engine_failure", 503)
    assert (events[-1].response.id, events[-1].response.error.message) == (events[0].response.id, "gone")


def test_a_tool_may_be_added_again_in_a_later_turn(host):
    added = {"type": "additional_tools", "tools": [{"type": "function", "name": "f"}]}
    fields = {"input": [added, {"role": "user", "content": "a"}], "max_output_tokens": 1, "temperature": 0}
    first = host.post("responses", **fields)
    assert host.post("responses", previous_response_id=first["id"], **fields)["status"] == "incomplete"
