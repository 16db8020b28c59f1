"""Each format through the whole service, with its markers as special tokens and as plain text."""

import json

import jsonschema
import pytest

from radixserve.engine.core.engine import Engine
from radixserve.engine.types.params import Grammar
from radixserve.engine.types.settings import Settings
from radixserve.handler.api.core.template import ChatTemplate
from radixserve.handler.api.core.tools import choose_tools, custom_tool
from radixserve.handler.api.parsers.formats import CALL_FORMATS
from radixserve.handler.api.parsers.tool_calls import ToolCallParser
from tests.handler.api.host import Host
from tests.handler.api.parsers.round_trip import (
    ARGUMENTS,
    EDIT,
    QUESTION,
    TOOLS,
    assert_valid_calls,
    calls_of,
    message_with,
    parse_pieces,
    rendered,
    save_marked_model,
    script,
    translate_in_process,
    with_results,
)
from tests.handler.api.parsers.templates import TEMPLATES

SYNTAXES = ["hermes", "qwen_xml", "glm_4_5", "gemma_4", "lfm2"]
REASONERS = ["hermes", "glm_4_5", "mistral_v13", "gemma_4", "harmony"]
CALLS = [("edit", ARGUMENTS), ("edit_all", {})]
PATCH = 'start: "Begin" LF line+ "End" -> patch\n?line: "+" /[a"\\\\]{1,3}/ LF  // added\n%import common.LF'


@pytest.fixture(scope="module")
def marked_engine(tmp_path_factory):
    fim = "<|fim_prefix|><|fim_suffix|><|fim_middle|><|fim_pad|>"
    model = save_marked_model(tmp_path_factory.mktemp("marked"), [*TEMPLATES.values(), "<|python_tag|>", fim])
    return Engine(Settings(model=model, device="cpu", kv_cache_tokens=16384))


@pytest.fixture
def serve(marked_engine, engine, monkeypatch):
    translate_in_process(monkeypatch)

    def serve(name, is_marked=True):
        chosen = marked_engine if is_marked else engine
        monkeypatch.setattr(chosen.tokenizer.pretrained, "chat_template", TEMPLATES.get(name, name))
        return Host(chosen), chosen.tokenizer

    return serve


def written(host, message, tools=TOOLS):
    """What the template writes for a reply."""
    prompt = rendered(host, messages=QUESTION, tools=tools)
    whole = rendered(host, messages=[*QUESTION, message], tools=tools)
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).partition("</s>")[0]


def test_every_format_has_a_template():
    assert TEMPLATES.keys() == CALL_FORMATS.keys()


@pytest.mark.parametrize("name", TEMPLATES)
def test_rendered_calls_parse_back_at_every_split(serve, name):
    host, tokenizer = serve(name)
    own = ChatTemplate(tokenizer, has_tools=True).own_call_format
    assert own == CALL_FORMATS[name]
    calls = CALLS[:1] if name in ("harmony", "llama_3") else CALLS
    text = written(host, message_with(calls))
    expected = ("", [(each, json.dumps(arguments, ensure_ascii=False)) for each, arguments in calls])
    for pieces in [[*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]:
        assert parse_pieces(ToolCallParser({"edit": EDIT, "edit_all": {}}, own), pieces) == expected


@pytest.mark.parametrize(
    ("name", "is_marked"), [*((each, True) for each in TEMPLATES), *((each, False) for each in SYNTAXES)]
)
def test_a_reply_that_comes_back_as_history_hits_the_cache_to_its_end(serve, name, is_marked):
    host, tokenizer = serve(name, is_marked)
    calls = CALLS[:1] if name in ("harmony", "llama_3") else CALLS
    fields = {"reasoning_content": "Hmm."} | ({} if name == "llama_3" else {"content": "Look."})
    text = written(host, message_with(calls, **fields))
    reply = script(host, tokenizer, text, tools=TOOLS)
    (choice,) = reply["choices"]
    message = choice["message"]
    assert (calls_of(message), choice["finish_reason"]) == (calls, "tool_calls")
    assert (message["content"] or "").strip() == fields.get("content", "")
    assert message.get("reasoning_content", "").strip() == ("Hmm." if "Hmm." in text else "")

    generated = reply["prompt_token_ids"] + choice["token_ids"]
    again = script(host, tokenizer, "", tools=TOOLS, messages=with_results(message))
    assert again["prompt_token_ids"][: len(generated)] == generated
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(generated) - 16


@pytest.mark.parametrize(
    ("name", "is_marked"), [*((each, True) for each in TEMPLATES), *((each, False) for each in SYNTAXES)]
)
def test_a_random_model_makes_valid_calls_in_its_own_format(serve, name, is_marked):
    host, tokenizer = serve(name, is_marked)
    fields = {"tools": TOOLS, "n": 6, "temperature": 50, "parallel_tool_calls": False}
    forced = script(host, tokenizer, "", tool_choice="required", thinking_token_budget=3, **fields)
    own = CALL_FORMATS[name]
    opened = script(host, tokenizer, own.markers[0], **fields)
    for choice in forced["choices"] + opened["choices"]:
        assert_valid_calls(choice)
    start = own.opening + own.heads[0].partition("{name}")[0]
    assert all(start + "edit" in tokenizer.decode(each["token_ids"]) for each in forced["choices"])


@pytest.mark.parametrize("name", SYNTAXES)
def test_formats_maps_tuples_and_recursion_hold_in_each_syntax(serve, name):
    schema = {
        "properties": {
            "day": {"type": "string", "format": "date"},
            "host": {"type": "string", "format": "ipv4"},
            "pair": {
                "type": "array",
                "prefixItems": [{"const": "a"}, {"type": "null"}],
                "minItems": 1,
                "maxItems": 2,
            },
            "set": {"type": "array", "items": {"enum": ["x", 1]}, "uniqueItems": True},
            "tree": {"$ref": "#/$defs/tree"},
        },
        "$defs": {"tree": {"type": "object", "properties": {"next": {"$ref": "#/$defs/tree"}}}},
        "patternProperties": {"^x[0-9]$": {"type": "boolean"}},
        "required": ["day", "host", "pair", "set", "tree"],
    }
    tool = {"function": {"name": "f", "parameters": schema, "strict": True}}
    host, tokenizer = serve(name)
    fields = {"tools": [tool], "tool_choice": tool, "n": 8, "temperature": 50, "thinking_token_budget": 0}
    for choice in script(host, tokenizer, "", **fields)["choices"]:
        ((_, arguments),) = calls_of(choice["message"])
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker(["date", "ipv4"]))


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_custom_tools_input_is_held_to_its_grammar(serve, monkeypatch, name):
    def inputs(grammar):
        policy = choose_tools([custom_tool("patch", None, grammar)], is_forced=True, allows_several=False)
        monkeypatch.setattr("radixserve.handler.api.openai.chat.tool_policy", lambda _: policy)
        reply = script(host, tokenizer, "", tools=TOOLS, n=4, temperature=50, thinking_token_budget=0)
        calls = [call for each in reply["choices"] for call in each["message"]["tool_calls"]]
        return [call["function"]["arguments"] for call in calls], reply.get("warnings")

    host, tokenizer = serve(name)
    texts, warnings = inputs(Grammar("grammar", PATCH))
    assert (len(texts), warnings) == (4, None)
    jsonschema.validate(texts, {"items": {"pattern": '^Begin\n(\\+[a"\\\\]{1,3}\n)+End$'}})
    assert inputs(Grammar("regex", 'a"\n')) == (['a"\n'] * 4, None)
    (warning,) = inputs(Grammar("grammar", 'start: "(" start? ")"'))[1]
    assert "recursive" in warning


@pytest.mark.parametrize("name", REASONERS)
@pytest.mark.parametrize("is_marked", [True, False])
def test_reasoning_comes_before_a_shaped_reply_and_ends_at_its_budget(serve, name, is_marked):
    def reply(text, **fields):
        answer = script(host, tokenizer, text, **fields)
        message = answer["choices"][0]["message"]
        return message.get("reasoning_content", "").strip(), message["content"]

    host, tokenizer = serve(name, is_marked)
    text = written(
        host, {"role": "assistant", "reasoning_content": "The quick brown fox", "content": "dog"}, []
    )
    assert reply(text) == reply(text, guided_choice=["dog", "cat"]) == ("The quick brown fox", "dog")
    assert reply(text, guided_choice=["cat"]) == ("The quick brown fox", "cat")
    assert reply(text, guided_choice=["cat"], thinking_token_budget=0) == ("", "cat")
    assert reply(text, guided_choice=["cat"], thinking={"budget_tokens": 2}) == ("The quick", "cat")
    unshaped = "The" if "\nThe" in text else "The quick"  # a line break that the model chose counts
    assert reply(text, thinking_token_budget=2, max_tokens=80)[0] == unshaped
    assert reply("cat", guided_choice=["cat"]) == ("", "cat")


@pytest.mark.parametrize("name", ["hermes", "harmony", "llama_3"])
def test_with_a_format_the_answer_may_be_an_object(serve, name):
    host, tokenizer = serve(name)
    text = written(host, {"role": "assistant", "content": '{"name": "edit_all"}'})
    reply = script(host, tokenizer, text, tools=TOOLS, response_format={"type": "json_object"})
    assert reply["choices"][0]["message"]["content"] == '{"name": "edit_all"}'


def test_a_bare_call_is_held_to_its_schema_but_other_json_is_free(serve):
    host, tokenizer = serve("llama_3")
    fields = {"tools": TOOLS, "parallel_tool_calls": False}
    assert_valid_calls(script(host, tokenizer, '{"name": "edit", "parameters": 7}', **fields)["choices"][0])
    other = '{"name": "editor", "age": 7}'
    assert script(host, tokenizer, other, **fields)["choices"][0]["message"]["content"] == other


def test_a_gated_reply_is_the_same_alone_in_a_crowd_and_with_drafts(serve):
    host, tokenizer = serve("qwen_xml")
    start = "<think>\nThe fox"
    fields = {
        "messages": [*QUESTION, {"role": "assistant", "content": "<think>"}],
        "continue_final_message": True,
    }
    fields |= {"tools": TOOLS, "tool_choice": "required", "thinking_token_budget": 9, "max_tokens": 200}
    fields |= {"seed": 3, "return_token_ids": True, "logprobs": True}

    def outcome(reply):
        return reply["choices"][0]["token_ids"], reply["choices"][0]["logprobs"]

    alone = outcome(host.post("chat/completions", **fields))
    assert "</think>\n\n<tool_call>" in tokenizer.decode(alone[0])
    guesses = [{"draft": {"token_ids": alone[0]}}, {"prediction": {"content": start}}, *[{}] * 8]
    crowd = [host.open("v1/chat/completions", fields | guess) for guess in guesses]
    assert [outcome(host.read(each)[1]) for each in crowd] == [alone] * len(crowd)


def test_a_suffix_is_filled_in_between_the_models_own_tokens(serve):
    host, tokenizer = serve("hermes")
    draft = {"token_ids": tokenizer.encode("b<|fim_pad|>c", False), "acceptance_threshold": 1e-9}
    reply = host.post("completions", prompt="a{0}", suffix="z", draft=draft, seed=0, return_token_ids=True)
    (choice,) = reply["choices"]
    assert (
        tokenizer.decode(choice["prompt_token_ids"]) == "<s><|fim_prefix|>a{0}<|fim_suffix|>z<|fim_middle|>"
    )
    assert (choice["text"], choice["finish_reason"]) == ("b", "stop")
