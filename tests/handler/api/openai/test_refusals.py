import json

import pytest

from radixserve.handler.api.openai.schema import CompletionBody

HELLO = [{"role": "user", "content": "hello"}]
TOOL = {"type": "function", "function": {"name": "look"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def assert_refused(result, field, words=""):
    status, reply = result
    assert status == 400
    assert (reply["error"]["type"], reply["error"]["param"]) == ("invalid_request_error", field)
    assert (field or "") in reply["error"]["message"]
    assert words in reply["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"prompt": None}, "prompt", "required"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": "", "add_special_tokens": False}, "prompt", "empty"),
        ({"prompt": ["fine", []]}, "prompt", "empty"),
        ({"prompt": 5}, "prompt", "got `int`"),
        ({"prompt": [1, "a"]}, "prompt", "mixes"),
        ({"prompt": [1, 2.5]}, "prompt[1]", "got `float`"),
        ({"prompt": [-1]}, "prompt", "0 to 511"),
        ({"prompt": [10**30], "echo": True}, "prompt", "0 to 511"),
        ({"prompt": [5] * 20_000}, "prompt", "2048"),
        ({"prompt": ["a"] * 20, "n": 64}, "prompt", "1024"),
        ({"max_tokens": "5"}, "max_tokens", "got `str`"),
        ({"max_tokens": 2.5}, "max_tokens", "got `float`"),
        ({"max_tokens": True}, "max_tokens", "got `bool`"),
        ({"max_tokens": -1}, "max_tokens", "at least 0"),
        ({"max_completion_tokens": -1}, "max_completion_tokens", "at least 0"),
        ({"n": 0}, "n", "1 to 64"),
        ({"top_p": 1.5}, "top_p", "0 to 1"),
        ({"logprobs": 21}, "logprobs", "0 to 20"),
        ({"logprobs": 21, "echo": True}, "logprobs", "0 to 20"),
        ({"logit_bias": {"512": 1}}, "logit_bias", "0 to 511"),
        ({"logit_bias": {"five": 1}}, "logit_bias", "`int`"),
        ({"logit_bias": {"5": "much"}}, "logit_bias", "`float`"),
        ({"stop_token_ids": [512]}, "stop_token_ids", "0 to 511"),
        ({"stream_options": {"include_usage": 3}}, "stream_options.include_usage", "`bool"),
        ({"suffix": "end"}, "suffix", "no fill-in-the-middle tokens"),
        ({"suffix": "end", "echo": True}, "suffix", "echo"),
        ({"mirostat": 2}, "mirostat", "not supported"),
        ({"stop_regex": "a+"}, "stop_regex", "not supported"),
        ({"prompt_logprobs": 21}, "prompt_logprobs", "0 to 20"),
        ({"thinking_token_budget": 0}, "thinking_token_budget", "not supported"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 9999}, "truncate_prompt_tokens", "keeps nothing"),
        ({"allowed_token_ids": []}, "allowed_token_ids", "empty"),
        ({"allowed_token_ids": [512]}, "allowed_token_ids", "0 to 511"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n", "not supported"),
        ({"n_predict": "5"}, "n_predict", "got `str`"),
        ({"n_predict": 5, "max_tokens": 6}, "n_predict", "max_tokens"),
        ({"regex": "a", "json_schema": {}}, "regex", "json_schema"),
        ({"best_of": 2}, "best_of", "needs use_beam_search"),
        ({"guided_regex": "("}, "guided_regex", ""),
        ({"guided_json": "{"}, "guided_json", "not a JSON schema"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "one or more"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "guided_regex"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_completion_names_its_field(host, fields, field, words, stream):
    assert_refused(host.call("v1/completions", {"prompt": "hello", "stream": stream, **fields}), field, words)


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"messages": []}, "messages", "empty"),
        ({"messages": [{"content": "a"}]}, "messages[0].role", "required"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role", "robot"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages", "takes no images"),
        ({"messages": [{"role": "user", "content": "~" * 3000}]}, "messages", "2048"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs to be true"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "0 to 20"),
        ({"prediction": {"content": [IMAGE]}}, "prediction.content[0]", "send text"),
        ({"draft": {"token_ids": [-1]}}, "draft.token_ids", "token ids must be"),
        ({"draft": {"token_ids": [1], "distributions": [{"1": 0.5}]}}, "draft.distributions[0]", "sum to 1"),
        ({"thinking": {"type": "enabled", "budget_tokens": -9}}, "thinking.budget_tokens", "at least 0"),
        ({"thinking_budget": 1, "reasoning": {"max_tokens": 2}}, "reasoning.max_tokens", "differs"),
        ({"pin_seconds": -1}, "pin_seconds", "from 0 to 86400"),
        ({"modalities": ["text", "audio"]}, "modalities", "not supported"),
        ({"functions": [TOOL["function"]], "tools": [TOOL]}, "functions", "with tools"),
        ({"functions": [TOOL["function"]], "function_call": {"name": "other"}}, "function_call", "'other'"),
        ({"suffix": "end"}, "suffix", "not supported"),
        ({"reasoning_effort": "high"}, "reasoning_effort", "not supported"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "chat_template"),
        ({"continue_final_message": True}, "continue_final_message", "assistant"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema", "required"),
        ({"response_format": schema_format({"type": "nonsense"})}, "response_format", "nonsense"),
        ({"tool_choice": "required"}, "tool_choice", "tools is empty"),
        ({"tools": [TOOL], "tool_choice": {"function": {"name": "other"}}}, "tool_choice", "'other'"),
        ({"tools": [TOOL, TOOL]}, "tools[1].function.name", "unique"),
        ({"tools": [TOOL], "guided_regex": "a"}, "guided_regex", "tools"),
        ({"tools": [TOOL], "use_beam_search": True, "best_of": 2}, "tools", "use_beam_search"),
        (
            {
                "tools": [{"function": {"name": "f", "parameters": {"$ref": "#/no"}}}],
                "tool_choice": "required",
            },
            "tools",
            "",
        ),
    ],
)
def test_a_bad_chat_names_its_field(host, fields, field, words):
    assert_refused(host.call("v1/chat/completions", {"messages": HELLO, **fields}), field, words)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "empty"),
        (b'{"prompt": "a"', "truncated"),
        (b"[1]", "got `array`"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "\\ud800"}', "JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "out of range"),
        pytest.param(b'{"a": ' + b"[" * 100_000, "nested", id="deep"),
        (None, "Content-Type: application/json"),
    ],
)
def test_a_body_that_cannot_be_read_says_why(host, body, words):
    assert_refused(host.call("v1/completions", body), None, words)


@pytest.mark.parametrize("length", [3000, 300_000], ids=["near", "far"])
def test_a_prompt_past_the_context_has_the_code_and_words_that_clients_look_for(host, length):
    for body in ({"prompt": ["a", "~" * length]}, {"messages": [{"role": "user", "content": "~" * length}]}):
        status, reply = host.call("", body)
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
        assert "This model's maximum context length is 2048 tokens" in reply["error"]["message"]


def test_an_unknown_path_lists_the_known_ones(host):
    status, reply = host.call("v1/moderations", {})
    assert status == 404
    assert "/v1/chat/completions" in reply["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_nulls_marks_and_harmless_fields_change_nothing(host, encoding):
    plain = {"prompt": "café", "max_tokens": 5, "temperature": 0}
    noise = dict.fromkeys(CompletionBody.__struct_fields__) | {"suffix": None, "store": False, "new_field": 1}
    status, reply = host.call(
        "v1/completions", json.dumps(noise | plain, ensure_ascii=False).encode(encoding)
    )
    assert status == 200
    assert reply["choices"] == host.post("completions", **plain)["choices"]


def test_a_whole_number_may_have_a_point(host):
    assert (
        host.post("completions", prompt="a", max_tokens=3.0, ignore_eos=True)["usage"]["completion_tokens"]
        == 3
    )
