"""Where a reply ends, and how it is split and counted. A draft that is always accepted scripts each one."""

import pytest

HELLO = [{"role": "user", "content": "hello"}]
TOOL = {"function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}, "required": ["a"]}}}
CALL = '{"name": "f", "arguments": {"a": "x y"}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
THOUGHT = "<think>\nQuestion: why?\n</think>"


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def say(request, host, engine):
    """The reasoning, content, arguments and finish reason of a reply that sets out to be `text`."""

    def say(text, **fields):
        token_ids = [*engine.tokenizer.encode(text, add_special_tokens=False), 2]
        fields |= {
            "draft": {"token_ids": token_ids, "acceptance_threshold": 1e-9},
            "stream": request.param,
            "seed": 0,
        }
        reply = host.post(
            "chat/completions", messages=HELLO, stream_options={"include_usage": True}, **fields
        )
        events = reply if request.param else [reply]
        choices = [choice for event in events for choice in event["choices"]]
        parts = [choice.get("delta") or choice.get("message") or {} for choice in choices]
        say.usage = events[-1]["usage"]
        return (
            "".join(part.get("reasoning_content", "") for part in parts),
            "".join(part.get("content") or "" for part in parts),
            "".join(call["function"]["arguments"] for part in parts for call in part.get("tool_calls", ())),
            choices[-1]["finish_reason"],
        )

    return say


@pytest.mark.parametrize(
    ("stop", "content"),
    [
        ("Question:", "One.\nTwo."),
        ("\n", "One."),
        ("\n\n", "One.\nTwo."),
        ("think", "One.\nTwo."),
        ("</think>", ""),
    ],
)
def test_stops_are_for_the_answer_unless_they_name_its_start(say, stop, content):
    assert say(f"{THOUGHT}\n\nOne.\nTwo.", stop=stop) == ("Question: why?\n", content, "", "stop")


@pytest.mark.parametrize(
    ("stop", "content"),
    [
        ("<s>", "Hello."),
        (".<s>user", "Hello"),
        ("<s>other", "Hello.user: hi"),
        (">", "Hello.user: hi"),
        (".u", "Hello"),
    ],
)
def test_a_stop_that_holds_a_hidden_special_token_is_found(say, stop, content):
    assert say("Hello.<s>user: hi", stop=stop) == ("", content, "", "stop")


def test_a_special_token_stops_when_it_is_shown_and_inside_reasoning(say):
    assert say("Hello.<s>user", stop="<s>", skip_special_tokens=False)[1] == "Hello."
    assert say("<think>Hmm.<s>user", stop="<s>")[:2] == ("Hmm.", "")


@pytest.mark.parametrize("logprobs", [False, True], ids=["jumping", "token by token"])
def test_a_forced_call_or_a_format_that_a_stop_cuts_short_admits_it(say, logprobs):
    forced = {"tools": [TOOL], "tool_choice": TOOL, "logprobs": logprobs}
    assert say(TAGGED, stop=" y", **forced)[2:] == ('{"a": "x', "length")
    assert say(TAGGED, stop="name", **forced)[2:] == ("", "length")
    for stop in ("never", "</tool_call>"):
        assert say(TAGGED, stop=stop, **forced)[2:] == ('{"a": "x y"}', "tool_calls")
    shaped = {"response_format": {"type": "json_object"}, "logprobs": logprobs}
    assert say(CALL, stop="}}", **shaped)[1:] == (CALL[:-2], "", "length")


@pytest.mark.parametrize(
    ("regex", "stop", "content", "finish_reason"),
    [
        ("[a-z ]+", " ", "the", "stop"),
        ("[a-z ]+", "ox", "the f", "stop"),
        ("the fox( dog)?", " dog", "the fox", "stop"),
        ("[a-z]+( [a-z]+)+", " ", "the", "length"),
        ("the fox dog", "og", "the fox d", "length"),
    ],
)
def test_a_shaped_reply_ends_with_stop_only_if_it_is_whole(say, regex, stop, content, finish_reason):
    assert say("the fox dog", guided_regex=regex, stop=stop) == ("", content, "", finish_reason)


def test_a_free_call_that_is_cut_short_admits_it(say):
    assert say(TAGGED, tools=[TOOL], stop=" y")[2:] == ('{"a": "x', "length")
    assert say(TAGGED, tools=[TOOL], stop="</tool_call>")[2:] == ('{"a": "x y"}', "tool_calls")


@pytest.mark.parametrize(
    ("reasoning", "answer"), [(THOUGHT, "\nOne."), ("", "One.</think>"), ("<think>Hmm", "")]
)
def test_usage_counts_the_tokens_of_reasoning(say, engine, reasoning, answer):
    say(reasoning + answer, n=2)
    expected = len(engine.tokenizer.encode(reasoning, add_special_tokens=False)) + (not answer)  # and the EOS
    assert say.usage["completion_tokens_details"]["reasoning_tokens"] == 2 * expected


def test_reasoning_may_be_left_out_or_left_in_the_content(say):
    for fields in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        assert say(f"{THOUGHT}One.", **fields)[:2] == ("", "One.")
    for fields in ({"separate_reasoning": False}, {"reasoning_format": "none"}):
        assert say(f"{THOUGHT}One.", **fields)[:2] == ("", f"{THOUGHT}One.")
