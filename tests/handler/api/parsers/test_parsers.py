import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixserve.engine.text.reasoning import ReasoningParser
from radixserve.handler.api.parsers.tool_calls import ToolCallParser

CALL = '{"name": "f", "arguments": {"a": "}\\"{"}}'
PARSED = ("f", '{"a": "}\\"{"}')


def parse_calls(pieces):
    parser = ToolCallParser({"f", "g"})
    content, calls = "", []
    for index, piece in enumerate(pieces):
        text, deltas = parser.feed(piece, is_last=index == len(pieces) - 1)
        content += text
        for delta in deltas:
            if delta.name:
                calls.append((delta.name, ""))
            calls[delta.index] = (calls[delta.index][0], calls[delta.index][1] + delta.arguments)
    return content, calls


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


def test_arguments_stream_before_the_call_ends():
    parser = ToolCallParser({"f"})
    assert [delta.name for delta in parser.feed('{"name": "f", "arguments": {', is_last=False)[1]] == ["f"]
    assert [delta.arguments for delta in parser.feed('"a": 1', is_last=False)[1]] == ['"a": 1']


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
