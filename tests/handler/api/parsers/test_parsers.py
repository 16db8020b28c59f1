import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixserve.engine.text.reasoning import ReasoningParser
from radixserve.handler.api.parsers.custom_input import CustomInput
from radixserve.handler.api.parsers.formats import CALL_FORMATS
from radixserve.handler.api.parsers.tool_calls import ToolCallParser
from tests.handler.api.parsers.round_trip import parse_pieces

CALL = '{"name": "f", "arguments": {"a": "}\\"{"}}'
PARSED = ("f", '{"a": "}\\"{"}')
SCHEMA = {
    "$defs": {"count": {"type": "integer"}},
    "properties": {
        "text": {"type": "string"},
        "count": {"$ref": "#/$defs/count"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["string", "array"]},
        "digit": {"enum": ["1", "2"]},
        "flag": {"type": "boolean"},
    },
}
TOOLS = {"f": SCHEMA, "g": {}}


def parse_calls(pieces, name="hermes", tools=TOOLS):
    return parse_pieces(ToolCallParser(tools, CALL_FORMATS[name]), pieces)


def parse_reasoning(pieces, opened=False):
    parser = ReasoningParser("" if opened else "<think>", "</think>")
    parts = [parser.feed(piece, is_last=index == len(pieces) - 1) for index, piece in enumerate(pieces)]
    return tuple(map("".join, zip(*parts, strict=True)))


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>", "", [PARSED]),
        (
            f"Look: <tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call> Done",
            "Look: Done",
            [PARSED] * 2,
        ),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", [PARSED] * 2),
        (f"<tool_call>{CALL}", "", [PARSED]),
        (
            '<|python_tag|>{"name": "f", "parameters": {"x": 1}}; {"name": "g"}',
            "",
            [("f", '{"x": 1}'), ("g", "{}")],
        ),
        ('{"type": "function", "parameters": {"x": "é"}, "name": "g"}', "", [("g", '{"x": "é"}')]),
        ('{"name": "f", "arguments": "{\\"x\\": 1}"}', "", [("f", '{"x": 1}')]),
        ('{"name": "f", "arguments": {}, "id": {"x": 1}}', "", [("f", "{}")]),
        (f"<tool_call>{CALL[:-1]}</tool_call><tool_call>{CALL}</tool_c", "", [PARSED] * 2),
        (f"<tool_call>{CALL[:-2]}</tool_call><tool_call>{CALL}</tool_call>", "", [PARSED] * 2),
        ('{"name": "f", "arguments": {"cut": "sh', "", [("f", '{"cut": "sh')]),
    ],
)
def test_calls_are_found_in_each_format(text, content, calls):
    assert parse_calls([text]) == parse_calls([*text, ""]) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        "  plain, with a < and a <tool",
        '{"name": "unknown", "arguments": {}}',
        '{"name": "f", "age": 3}',
        '[{"name": ["f"]}, 2]',
        f"An example is {CALL}",
        "<tool_call>not JSON</tool_call>",
        "<tool_call>{broken: }</tool_call>",
        '{"never": "closed',
    ],
)
def test_what_is_not_a_call_stays_content(text):
    assert parse_calls([text]) == parse_calls([*text, ""]) == (text, [])


@pytest.mark.parametrize(
    ("name", "start", "arguments"),
    [
        ("hermes", '{"name": "f", "arguments": {"text": "', '{"text": "'),
        ("qwen_xml", "<tool_call>\n<function=f>\n<parameter=maybe>\nn ", '{"maybe": "n '),
        ("gemma_4", '<|tool_call>call:f{either:[<|"|>', '{"either": ["'),
        ("lfm2", "<|tool_call_start|>[f(text='", '{"text": "'),
    ],
)
def test_arguments_stream_before_the_call_ends(name, start, arguments):
    parser = ToolCallParser(TOOLS, CALL_FORMATS[name])
    assert [(each.name, each.arguments) for each in parser.feed(start, is_last=False)] == [("f", arguments)]
    assert [each.arguments for each in parser.feed("so far", is_last=False)] == ["so far"]
    assert parser.feed("", is_last=True) == []
    assert parser.is_inside_arguments


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("text", "  12\n\n", "  12\n\n"),
        ("text", "", ""),
        ("text", "true", "true"),
        ("count", "12", 12),
        ("count", "many", "many"),
        ("maybe", "None", None),
        ("maybe", "None of it", "None of it"),
        ("maybe", "3", "3"),
        ("either", "['a', True]", ["a", True]),
        ("either", "3", "3"),
        ("digit", "1", "1"),
        ("flag", "False", False),
        ("undeclared", '{"a": 1}', {"a": 1}),
    ],
)
def test_a_bare_value_is_typed_by_its_schema(key, text, value):
    reply = f"<tool_call>\n<function=f>\n<parameter={key}>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert parse_calls([*reply, ""], "qwen_xml") == ("", [("f", json.dumps({key: value}))])


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("qwen_xml", "<tool_call><function=g></tool_call> Done", "Done", [("g", "{}")]),
        ("qwen_xml", "<tool_call>\n<function=g>\n</function>\n</tool", "", [("g", "{}")]),
        ("qwen_xml", "<tool_call>\n<function=g>\n<parameter=a", "", [("g", "{")]),
        ("qwen_xml", f"<tool_call>{CALL}</tool_call>", "", [PARSED]),
        ("glm_4_7", "<tool_call>go</tool_call>", "<tool_call>go</tool_call>", []),
        ("mistral_v11", "[TOOL_CALLS]g[ARGS]{}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{}", "", [("g", "{}")] * 2),
        (
            "lfm2",
            "<|tool_call_start|>[g(a='it's', b=(1, 'x\\n',), c={'d': None})]<|tool_call_end|>So",
            "So",
            [("g", """{"a": "it's", "b": [1, "x\\n"], "c": {"d": null}}""")],
        ),
        (
            "harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}<|call|>",
            "Wait.",
            [("g", "{}")],
        ),
        ("harmony", f"<|channel|>final<|message|>{CALL}<|return|>", CALL, []),
    ],
)
def test_what_models_write_beyond_their_templates(name, text, content, calls):
    assert parse_calls([text], name) == parse_calls([*text, ""], name) == (content, calls)


@given(st.text(), st.booleans())
def test_a_custom_tools_input_streams_as_plain_text(text, escapes):
    assert "".join(map(CustomInput().feed, json.dumps({"input": text}, ensure_ascii=escapes))) == text


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("\n<think>\nwhy <b\n</think>\n\nso </think>", False, ("why <b\n", "so </think>")),
        ("why</think>so", True, ("why", "so")),
        ("<think>cut at </thi", False, ("cut at </thi", "")),
        (" say <think>", False, ("", " say <think>")),
        (" <thi", False, ("", " <thi")),
    ],
)
def test_only_a_leading_block_is_reasoning(text, opened, expected):
    assert parse_reasoning([text], opened) == parse_reasoning([*text, ""], opened) == expected


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<|python_tag|>", "<think>", "</think>", "</", "<tool", CALL),
    *('{"name": "g", "parameters": {', '{"name": "g"}', *'{}[]"\\,; \na<'),
]


@settings(max_examples=500, deadline=None)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join),
    st.lists(st.integers(0, 80)),
    st.booleans(),
)
def test_how_the_text_is_cut_makes_no_difference(text, cuts, opened):
    edges = [0, *sorted(cuts), None]
    pieces = [text[edges[index] : edges[index + 1]] for index in range(len(edges) - 1)]
    assert parse_calls(pieces) == parse_calls([text])
    assert parse_reasoning(pieces, opened) == parse_reasoning([text], opened)


@settings(max_examples=500, deadline=None)
@given(st.sampled_from(sorted(CALL_FORMATS)), st.data())
def test_nor_does_it_in_any_other_format(name, data):
    own = CALL_FORMATS[name]
    heads = [own.opening + head.replace("{name}", "f").replace("{id}", "1") for head in own.heads[:2]]
    marks = [*own.markers, *own.framing, own.tail, own.closing, own.separator or "", *(own.syntax or ())[1:6]]
    parts = st.sampled_from([*heads, *marks, "text", "maybe", "None", *"{}[]()'\"\\,:=1 \n<"])
    text = data.draw(st.sampled_from(["", *heads])) + "".join(data.draw(st.lists(parts, max_size=12)))
    assert parse_calls([*text, ""], name) == parse_calls([text], name)
