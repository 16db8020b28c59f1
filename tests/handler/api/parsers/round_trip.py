"""What any chat template is held to: the calls that it writes are the calls that we read."""

import json
import re

import jsonschema

from radixserve.engine.sampling.notations.translate import translate
from tests.tiny_models import byte_level_tokenizer, save_tiny_model

EDIT = {
    "type": "object",
    "$defs": {
        "span": {"properties": {"end": {"type": "integer", "minimum": 0, "maximum": 9}}, "required": ["end"]}
    },
    "properties": {
        "code": {"type": "string", "maxLength": 40, "description": "The code."},
        "count": {"enum": [3, 4.5], "description": "How many."},
        "dry": {"type": "boolean", "description": "Whether to pretend."},
        "label": {"type": ["string", "null"], "pattern": "^[0-9]{2}$", "description": "A label."},
        "span": {"$ref": "#/$defs/span", "type": "object", "description": "Where."},
        "tags": {"type": "array", "items": {"enum": ["a", "b c"]}, "maxItems": 2, "description": "Tags."},
    },
    "required": ["code", "dry"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "edit", "description": "Edits.", "parameters": EDIT}},
    {"type": "function", "function": {"name": "edit_all"}},
]
ARGUMENTS = {
    "code": '  if a < b:\n\tsay("é }")\n',
    "count": 3,
    "dry": False,
    "label": "12",
    "span": {"end": 7},
    "tags": ["a", "b c"],
}
QUESTION = [{"role": "user", "content": "Fix it."}]
_MARKER = re.compile(r"</?(?!function=|parameter)[^\s<>{}'+\\]+>|\[/?[A-Z_]+\]")


def save_marked_model(folder, sources, **config):
    """A tiny model whose tokenizer has a special token for each tag in the `sources`."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(
        sorted({tag for each in sources for tag in _MARKER.findall(each)}), special_tokens=True
    )
    return str(save_tiny_model(folder, tokenizer=tokenizer, vocab_size=len(tokenizer), **config))


def translate_in_process(monkeypatch):
    """A process for each grammar would take most of these tests' time."""
    from radixserve.engine.sampling import grammar

    def definition(source, _tenant):
        text, warnings = translate(json.loads(source))
        return grammar.Definition(text, tuple(warnings))

    monkeypatch.setattr(grammar, "_tried_definition", definition)


def parse_pieces(parser, pieces):
    content, calls = "", []
    for index, piece in enumerate(pieces):
        for each in parser.feed(piece, is_last=index == len(pieces) - 1):
            if isinstance(each, str):
                content += each
                continue
            if each.name:
                calls.append((each.name, ""))
            calls[each.index] = (calls[each.index][0], calls[each.index][1] + each.arguments)
    return content, calls


def rendered(host, **fields):
    return host.post("detokenize", tokens=host.post("tokenize", **fields)["tokens"])["prompt"]


def with_results(message):
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "Done."} for call in message["tool_calls"]
    ]
    return [*QUESTION, message, *results]


def calls_of(message):
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


def message_with(calls, **fields):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    listed = [{"id": f"call_abcdefgh{index}", "function": each} for index, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": listed, **fields}


def script(host, tokenizer, text, **fields):
    """The reply of a model that sets out to write `text`, as far as its grammar lets it."""
    draft = {
        "token_ids": [*tokenizer.encode(text, add_special_tokens=False), 2],
        "acceptance_threshold": 1e-9,
    }
    fields = {"messages": QUESTION, "return_token_ids": True, "seed": 0, "max_tokens": 600, **fields}
    return host.post("chat/completions", draft=draft, **fields)


def assert_valid_calls(choice):
    assert choice["finish_reason"] == "tool_calls", choice
    assert not choice["message"]["content"]
    for name, arguments in calls_of(choice["message"]):
        jsonschema.validate(arguments, EDIT if name == "edit" else {"maxProperties": 0})
