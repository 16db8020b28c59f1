"""The fields that evaluation and training tools send, and the older `functions`."""

import pytest
from openai.types.chat import ChatCompletion

from tests.handler.api.parsers.round_trip import QUESTION, TOOLS, assert_valid_calls, rendered, script

PROMPT = [5, 300, 7, 310, 9, 320]


def test_prompt_logprobs_are_those_of_echo_with_ranks(host):
    fields = {"prompt": PROMPT, "max_tokens": 1, "n": 2, "echo": True, "logprobs": 1, "prompt_logprobs": 3}
    first, second = host.post("completions", **fields)["choices"]
    nothing, *entries = first["prompt_logprobs"]
    assert (nothing, second["prompt_logprobs"]) == (None, first["prompt_logprobs"])
    own = [entry.pop(str(token_id)) for entry, token_id in zip(entries, PROMPT[1:], strict=True)]
    assert [each["logprob"] for each in own] == first["logprobs"]["token_logprobs"][1 : len(PROMPT)]
    assert all(len(each) <= 2 for each in first["logprobs"]["top_logprobs"][1:])
    assert all(each["rank"] > 3 for each in own)
    assert all([each["rank"] for each in entry.values()] == [1, 2, 3] for entry in entries)
    third = int(list(entries[0])[2])
    again = host.post("completions", prompt=[PROMPT[0], third], max_tokens=0, prompt_logprobs=0)
    assert again["choices"][0]["prompt_logprobs"][1] == {str(third): entries[0][str(third)]}


@pytest.mark.parametrize("shape", [{}, {"guided_regex": "(the|a) (fox|dog) jumps over (the|a) (fox|dog)"}])
def test_token_ids_spell_the_reply_whole_or_streamed(host, engine, shape):
    fields = {"messages": QUESTION, "max_tokens": 30, "seed": 1, "return_token_ids": True, **shape}
    whole = host.post("chat/completions", prompt_logprobs=0, **fields)
    (choice,) = whole["choices"]
    assert whole["prompt_token_ids"] == host.post("tokenize", messages=QUESTION)["tokens"]
    assert len(whole["prompt_logprobs"]) == whole["usage"]["prompt_tokens"]
    assert len(choice["token_ids"]) == whole["usage"]["completion_tokens"]
    assert engine.tokenizer.decode(choice["token_ids"], True) == choice["message"]["content"]
    events = host.post("chat/completions", stream=True, **fields)
    assert [each["prompt_token_ids"] for each in events if "prompt_token_ids" in each] == [
        whole["prompt_token_ids"]
    ]
    assert [token for each in events for token in each["choices"][0]["token_ids"]] == choice["token_ids"]


def test_a_prompt_is_truncated_from_either_side_or_to_what_fits(host):
    def kept(prompt, **fields):
        reply = host.post("completions", prompt=prompt, max_tokens=8, return_token_ids=True, **fields)
        return reply["choices"][0]["prompt_token_ids"]

    assert kept(PROMPT, truncate_prompt_tokens=2) == PROMPT[-2:]
    assert kept(PROMPT, truncate_prompt_tokens=2, truncation_side="right") == PROMPT[:2]
    assert kept(PROMPT, truncate_prompt_tokens=99) == PROMPT
    assert len(kept("~" * 3000, truncate_prompt_tokens=-1)) == 2048 - 8
    chat = host.post("chat/completions", messages=QUESTION, max_tokens=1, truncate_prompt_tokens=3)
    assert chat["usage"]["prompt_tokens"] == 3


def test_a_stop_may_stay_in_the_text(host, engine):
    def content(**fields):
        reply = script(host, engine.tokenizer, "the quick brown", include_stop_str_in_output=True, **fields)
        return reply["choices"][0]["message"]["content"]

    assert content(stop="e qui") == "the qui"
    assert content(stop_token_ids=engine.tokenizer.encode(" quick", False)) == "the quick"
    assert content() == "the quick brown"


def test_only_allowed_tokens_come(host):
    fields = {"prompt": "a", "allowed_token_ids": [40, 41, 40], "temperature": 100, "return_token_ids": True}
    assert set(host.post("completions", seed=0, max_tokens=40, **fields)["choices"][0]["token_ids"]) == {
        40,
        41,
    }


def test_the_older_functions_are_tools_with_one_call(host):
    functions = [tool["function"] for tool in TOOLS]
    fields = {"messages": QUESTION, "functions": functions, "function_call": {"name": "edit_all"}}
    reply = host.post("chat/completions", **fields)
    (choice,) = ChatCompletion.model_validate(reply, strict=True).choices
    call = {"name": "edit_all", "arguments": "{}"}
    assert (choice.message.function_call.model_dump(), choice.finish_reason) == (call, "function_call")
    deltas = [each["choices"][0]["delta"] for each in host.post("chat/completions", stream=True, **fields)]
    assert "".join(each["function_call"]["arguments"] for each in deltas if "function_call" in each) == "{}"
    older = [reply["choices"][0]["message"], {"role": "function", "name": "edit_all", "content": "Done."}]
    newer = [{"role": "assistant", "tool_calls": [{"function": call}]}, {"role": "tool", "content": "Done."}]
    assert rendered(host, messages=QUESTION + older, functions=functions) == rendered(
        host, messages=QUESTION + newer, tools=TOOLS
    )


def test_tools_that_cannot_be_enforced_under_auto_are_told_of_and_not_refused(host, engine):
    broken = {"function": {"name": "broken", "parameters": {"$ref": "#/no"}, "strict": True}}
    start = '<tool_call>\n{"name": "edit", "arguments": {'
    reply = script(host, engine.tokenizer, start + '"x', tools=[*TOOLS, broken], parallel_tool_calls=False)
    assert_valid_calls(reply["choices"][0])
    assert reply["warnings"][0].startswith("the parameters of 'broken': the schema is not enforced")


def test_schemas_past_the_limit_of_a_grammar_still_give_a_call(host, engine, monkeypatch):
    monkeypatch.setattr("radixserve.engine.sampling.grammar.MAX_GRAMMAR_CHARACTERS", 900)
    text = '<tool_call>\n{"name": "edit", "arguments": {"x": 1}}\n</tool_call>'
    reply = script(host, engine.tokenizer, text, tools=TOOLS)
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == '{"x": 1}'
    assert reply["warnings"] == [
        "the parameters of tools are not enforced: is too long: the limit is 900 characters"
    ]
