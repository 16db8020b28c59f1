import base64
import json
import random
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixserve.engine.text.image_files import read_data_url
from radixserve.handler.api.core import jobs, json_text
from radixserve.handler.api.openai import completions
from tests.handler.api.host import Host

HELLO = {"role": "user", "content": "hello"}
LONG_CALL = {"name": "f", "arguments": json.dumps([0] * 2**18)}
HUGE = "the lazy dog " * 400_000


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("completions", b'{"a": %b}' % (b"[" * 256 + b"]" * 256), "256 deep"),
        ("completions", b'{"prompt": [%b1]}' % (b"1," * 2**21), "2,097,152 values"),
        ("completions", b'{"prompt": [%b[]]}' % (b"[]," * 2**18), "262,144 arrays"),
        ("completions", {"prompt": "a", "x": [dict.fromkeys(range(1024), 1)] * 1024}, "1,048,576 keys"),
        ("completions", b'{"prompt": "a", "x": {%b"": 1}}' % (b'"":{},' * 2**15), "32,768 keys"),
        (
            "chat/completions",
            {"messages": [{"role": "assistant", "tool_calls": [{"function": LONG_CALL}] * 8}]},
            "arguments have more than",
        ),
        (
            "chat/completions",
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 16_385}]},
            "16,384 tool calls",
        ),
        (
            "chat/completions",
            {"messages": [HELLO], "tools": [{"function": {"name": "f", "description": "a" * 2**21}}]},
            "2,097,152 bytes",
        ),
        ("completions", {"prompt": "a", "guided_json": "[" * 300}, "256 deep"),
        ("completions", {"prompt": ["a"] * 1025}, "1024"),
        ("completions", {"prompt": "a", "stop": ["a"] * 257}, "256"),
        ("completions", {"prompt": "a", "guided_regex": "a" * 2**19}, "262144"),
        ("completions", {"prompt": "a", "deadline_seconds": 0}, "deadline_seconds"),
        ("completions", {"prompt": "a", "priority": 2**31}, "priority"),
        ("chat/completions", {"messages": [HELLO] * 16_385}, "16384"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_limit_is_named(host, path, body, words):
    status, reply = host.call(f"v1/{path}", body)
    assert status == 400
    assert words in reply["error"]["message"]


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        ({"prompt": HUGE}, 400, "prompt"),
        ({"messages": [{"role": "user", "content": HUGE}]}, 400, "messages"),
        ({"prompt": "a", "prediction": {"content": HUGE}}, 200, None),
    ],
    ids=["prompt", "messages", "prediction"],
)
def test_a_huge_text_is_not_tokenized_whole(host, engine, monkeypatch, body, status, field):
    lengths, encode = [], engine.tokenizer.encode

    def counting(text, add_special_tokens):
        lengths.append(len(text))
        return encode(text, add_special_tokens)

    monkeypatch.setattr(engine.tokenizer, "encode", counting)
    received, reply = host.call("", body)
    assert (received, reply.get("error", {}).get("param")) == (status, field)
    assert sum(lengths) < len(HUGE) / 50


def test_choices_may_repeat_only_so_many_prompt_tokens(host, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_REPEATED_TOKENS", 40)
    body = {"prompt": [[5] * 10] * 2, "max_tokens": 1}
    assert host.call("", {**body, "n": 3})[0] == 200
    status, reply = host.call("", {**body, "n": 4})
    assert (status, reply["error"]["param"]) == (400, "n")
    assert "at most 40" in reply["error"]["message"]


def test_a_long_text_that_just_fits_is_not_refused(host, engine):
    text = HUGE[:300_000]
    tokens = host.post("tokenize", prompt=text, add_special_tokens=False)["tokens"]
    engine.tokenizer.refuse_far_too_long(
        engine.tokenizer.render_chat([{**HELLO, "content": text}]), len(tokens)
    )
    assert host.post("detokenize", tokens=tokens)["prompt"] == text


TRICKY = st.text('\\"[]{},:a', max_size=6)
NESTED = st.recursive(
    TRICKY,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3),
    max_leaves=8,
)


def depth(value):
    items = value.values() if isinstance(value, dict) else value
    return 0 if isinstance(value, str) else 1 + max(map(depth, items), default=0)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(NESTED, st.integers(1, 9))
def test_depth_is_exact_whatever_strings_hold_and_wherever_slices_end(value, slice_characters):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_SLICE_CHARACTERS", slice_characters)
        patch.setattr(json_text, "MAX_DEPTH", depth(value))
        assert json_text.decode_json(json.dumps(value)) == value
        with pytest.raises(ValueError, match="deep"):
            json_text.decode_json(json.dumps([value]))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("extra", [{"n": 8}, {"logprobs": 20}])
def test_a_reply_past_the_cap_ends_with_an_error_and_stops_generating(engine, configure, stream, extra):
    configure(max_reply_bytes=4096)
    host, finished = Host(engine), engine.stats()["totals"]["requests"]
    body = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": stream, **extra}
    _, reply = host.call("v1/completions", body)
    assert (reply[-1] if isinstance(reply, list) else reply)["error"]["code"] == "reply_too_large"
    assert not engine.has_work
    assert engine.stats()["totals"]["requests"] == finished
    assert host.post("completions", prompt="a", max_tokens=5)["choices"]


def test_a_bulky_reply_is_spelled_in_the_background_and_is_complete(host):
    reply = host.post("completions", prompt="a", max_tokens=250, ignore_eos=True, logprobs=20, n=2)
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in reply["choices"]] == [250, 250]


def test_a_long_echo_is_formatted_once_and_outside_the_step_and_keeps_its_place(host, monkeypatch):
    threads, columns = [], completions._echo_columns
    monkeypatch.setattr(
        completions,
        "_echo_columns",
        lambda *given: threads.append(threading.current_thread()) or columns(*given),
    )
    fields = {"prompt": [5] * 200, "echo": True, "logprobs": 20, "n": 4, "seed": 1, "max_tokens": 30}
    chunks = [event["choices"][0] for event in host.post("completions", stream=True, **fields)]
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()
    for whole in host.post("completions", **fields)["choices"]:
        own = [chunk for chunk in chunks if chunk["index"] == whole["index"]]
        assert "".join(chunk["text"] for chunk in own) == whole["text"]
        for name, column in whole["logprobs"].items():
            assert [value for chunk in own for value in chunk["logprobs"][name]] == column


@pytest.mark.parametrize("shift", range(4))
def test_a_long_data_url_is_read_whole_wherever_its_slices_end(shift):
    content = random.Random(shift).randbytes(120_001)
    encoded = base64.encodebytes(content).decode()
    for text in (encoded, "".join(f"%{ord(character):02X}" for character in encoded)):
        assert read_data_url(f"data:image/png;base64,{' ' * shift}{text}") == content


@pytest.mark.parametrize("name", ["max_tokens", "min_tokens", "top_k"])
@pytest.mark.parametrize("value", [2**31, 2**64, 10**400], ids=["2**31", "2**64", "10**400"])
def test_a_number_with_no_upper_limit_overflows_nothing(host, engine, name, value):
    prompt = [5] * (engine.max_model_len - 2)
    assert (
        host.post("completions", prompt=prompt, ignore_eos=True, **{name: value})["usage"][
            "completion_tokens"
        ]
        == 2
    )


def test_the_prompts_of_a_call_share_the_work_on_its_rules(host, engine, monkeypatch):
    fields = {"bad_words": ["fox"], "guided_regex": "[a-z]+", "max_tokens": 4, "seed": 1, "priority": False}
    prompts = ["the dog", "a fox", "names"]
    alone = [host.post("completions", prompt=each, **fields)["choices"][0]["text"] for each in prompts]
    spelt, spell = [], engine.builder._spell_bad_words
    monkeypatch.setattr(engine.builder, "_spell_bad_words", lambda words: spelt.append(words) or spell(words))
    assert [each["text"] for each in host.post("completions", prompt=prompts, **fields)["choices"]] == alone
    assert len(spelt) == 1
