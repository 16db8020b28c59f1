import re

import pytest
from openai.types import Completion

GREEDY = {"temperature": 0, "ignore_eos": True}


def joined(events, index):
    return "".join(
        choice["text"] for event in events for choice in event["choices"] if choice["index"] == index
    )


def test_a_reply_has_openais_shape_and_default_length(host):
    reply = Completion.model_validate(host.post("completions", prompt=[5, 6, 7], **GREEDY), strict=True)
    assert (reply.model, reply.choices[0].finish_reason) == ("tiny", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (3, 16, 19)
    assert reply.usage.timings["decode_seconds"] > 0


def test_choices_are_numbered_prompt_by_prompt_and_stream_the_same(host):
    prompts = ["the fox", [9, 8, 7], "the dog"]
    fields = {"n": 2, "seed": 3, "max_tokens": 12}
    alone = [
        choice["text"] for p in prompts for choice in host.post("completions", prompt=p, **fields)["choices"]
    ]
    whole = host.post("completions", prompt=prompts, **fields)
    assert [(choice["index"], choice["text"]) for choice in whole["choices"]] == list(enumerate(alone))
    assert len(set(alone)) == 6

    events = host.post(
        "completions", prompt=prompts, stream=True, stream_options={"include_usage": True}, **fields
    )
    assert [joined(events, index) for index in range(6)] == alone
    assert [event["usage"] for event in events[:-1]] == [None] * (len(events) - 1)
    assert events[-1]["choices"] == []
    assert events[-1]["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


def test_a_stream_has_no_usage_unless_asked(host):
    events = host.post("completions", prompt="a", max_tokens=3, stream=True, **GREEDY)
    assert [event["choices"][0]["finish_reason"] for event in events] == [None, None, "length"]
    assert not any("usage" in event for event in events)


def test_echo_scores_the_prompt_without_generating(host):
    prompt = "The fox, é, the dog"
    reply = host.post("completions", prompt=prompt, echo=True, logprobs=3, max_tokens=0, n=2)
    first, second = reply["choices"]
    logprobs = first["logprobs"]
    assert (first["text"], reply["usage"]["completion_tokens"]) == (prompt, 0)
    assert logprobs == second["logprobs"]
    assert (logprobs["tokens"][0], logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (
        "<s>",
        None,
        None,
    )
    columns = (logprobs[name][1:] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset"))
    for token, logprob, alternatives, offset in zip(*columns, strict=True):
        assert alternatives[token] == logprob < 0
        assert len(alternatives) in (3, 4)
        assert "\\x" in token or prompt.startswith(token, offset)


def test_streamed_echo_and_logprobs_add_up_to_the_whole(host):
    fields = {"prompt": [40, 41, 42], "echo": True, "logprobs": 1, "max_tokens": 8, **GREEDY}
    (whole,) = host.post("completions", **fields)["choices"]
    events = host.post("completions", stream=True, **fields)
    assert joined(events, 0) == whole["text"]
    assert len(whole["logprobs"]["tokens"]) == 11
    for name, column in whole["logprobs"].items():
        assert [value for event in events for value in event["choices"][0]["logprobs"][name]] == column


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"guided_grammar": 'root ::= "a" [bc]'}, "a[bc]"),
        ({"structured_outputs": {"regex": "x[0-9]", "choice": None}}, "x[0-9]"),
        ({"structured_outputs": {"choice": ["up", "down"]}}, "up|down"),
        ({"structured_outputs": {"json": {"enum": [1, 2]}}}, "1|2"),
        ({"structured_outputs": {"grammar": 'start: "a" /[bc]/'}}, "a[bc]"),
        ({"response_format": {"type": "json_object"}}, r"(?s)\{.*"),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, "7"),
        ({"response_format": {"type": "json_object", "value": {"const": 7}}}, "7"),
        ({"response_format": {"type": "json_schema", "schema": {"const": 7}}}, "7"),
        ({"response_format": {"type": "json_object"}, "json_schema": {"const": 7}}, "7"),
        ({"json_schema": '{"const": 7}', "grammar": ""}, "7"),
        ({"grammar": 'root ::= "a" [bc]'}, "a[bc]"),
        ({"ebnf": 'root ::= "a" [bc]'}, "a[bc]"),
        ({"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"regex": "[0-9]{3}", "guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
    ],
)
def test_each_spelling_of_a_grammar_shapes_the_reply(host, fields, pattern):
    assert re.fullmatch(pattern, host.post("completions", prompt="a", seed=0, **fields)["choices"][0]["text"])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 3, "max_new_tokens": 3}, {"max_tokens": 3}),
        ({"n_predict": -1, "max_tokens": 3}, {"max_tokens": 3}),
        ({"repeat_penalty": 50, "repeat_last_n": -1}, {"repetition_penalty": 50}),
        ({"stop_sequences": ["e", "o", "a"]}, {"stop": ["e", "o", "a"]}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"logprobs": False}, {}),
        (
            {
                "typical_p": 1.0,
                "mirostat": 0,
                "mirostat_tau": 5,
                "repeat_last_n": 64,
                "lora": [],
                "user": "me",
            },
            {},
        ),
    ],
)
def test_other_servers_fields_mean_what_ours_do(host, theirs, ours):
    first, second = (
        host.post("completions", prompt="a", seed=1, **each)["choices"] for each in (theirs, ours)
    )
    assert first == second


def test_a_salt_keeps_a_cached_prompt_to_itself(host):
    prompt = list(range(100, 140))
    usages = [
        host.post("completions", prompt=prompt, max_tokens=1, cache_salt=salt)["usage"] for salt in "AAB"
    ]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 39, 0]


def test_tokenize_and_detokenize_are_inverses(host):
    plain = host.post("tokenize", prompt="naïve 🙂", add_special_tokens=False)
    assert (plain["count"], plain["max_model_len"]) == (len(plain["tokens"]), 2048)
    assert host.post("detokenize", tokens=plain["tokens"]) == {"prompt": "naïve 🙂"}
    assert host.post("tokenize", prompt="naïve 🙂")["tokens"] == [1, *plain["tokens"]]
    assert host.call("v1/detokenize", {"tokens": [512]})[1]["error"]["param"] == "tokens"


@pytest.mark.parametrize(
    ("body", "content_type", "kind"),
    [
        (b"the fox", "text/plain", "text_completion"),
        (b"{the fox", "text/plain", "text_completion"),
        (b"the fox", "", "text_completion"),
        (b'{"prompt": "the fox"}', "application/json", "text_completion"),
        (b'{"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}', "", "chat.completion"),
    ],
)
def test_the_bare_path_takes_text_or_either_kind_of_json(host, body, content_type, kind):
    status, reply = host.call("", body, content_type)
    assert (status, reply["object"]) == (200, kind)
    assert reply["usage"]["completion_tokens"] > 0
