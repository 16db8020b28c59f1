import gc
import itertools
import json
import re

import jsonschema
import pytest

from radixserve.engine import LLM, Grammar, RequestError, SamplingParams
from tests.engine.helpers import drain, generate, make_engine, random_prompt, run, submit
from tests.tiny_models import save_tiny_model, sentencepiece_tokenizer


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


TEXT = {"type": "string", "maxLength": 8}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
FLAG = {"type": "boolean"}
SCHEMAS = [
    record(name=TEXT, age=DIGIT),
    record(nested=record(enabled=FLAG, other=record(none={"type": "null"}))),
    record(items={"type": "array", "items": DIGIT, "minItems": 1, "maxItems": 4}),
    record(colour={"enum": ["red", "green", "grün", "緑"]}),
    record(kind={"const": 'a "quoted"\nline'}, value=FLAG),
    record(when={"type": "string", "format": "date"}),
    record(id={"type": "string", "format": "uuid"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(either={"anyOf": [DIGIT, TEXT, {"type": "null"}]}),
    record(**{"naïve 🙂": FLAG, "with space": DIGIT}),
    record(step={"type": "integer", "minimum": -50, "maximum": 50, "multipleOf": 5}),
    record(address={"type": "string", "format": "ipv4"}),
    record(maybe={"type": ["boolean", "null"]}),
    {**record(a={"$ref": "#/$defs/point"}, b={"$ref": "#/$defs/point"}), "$defs": {"point": record(x=DIGIT)}},
    {**record(first=TEXT, second=FLAG, third=DIGIT), "required": ["second"]},
    {"type": "array", "prefixItems": [DIGIT, FLAG, TEXT], "items": False, "minItems": 3},
    {"type": "array", "items": record(name=TEXT), "maxItems": 3},
    {"oneOf": [record(tag={"const": "cat"}, lives=DIGIT), record(tag={"const": "dog"}, good=FLAG)]},
    {"allOf": [{"type": "string", "minLength": 2}, {"maxLength": 5}]},
    {"enum": [1, "two", None, [3], {"four": 4}]},
]


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def engine(request, tiny_model, tmp_path_factory):
    if request.param == "byte-level":
        return make_engine(tiny_model)
    return make_engine(save_tiny_model(tmp_path_factory.mktemp("model"), tokenizer=sentencepiece_tokenizer()))


def assert_all_valid(engine, prompt):
    jobs = [
        (prompt, SamplingParams(n=10, seed=seed, max_tokens=300, grammar=Grammar("json_schema", schema)))
        for seed, schema in enumerate(SCHEMAS)
    ]
    checker = jsonschema.FormatChecker(["ipv4", "uuid"])
    for schema, completion in zip(SCHEMAS, run(engine, jobs), strict=True):
        for reply in completion.choices:
            assert reply.finish_reason == "stop"
            jsonschema.validate(json.loads(reply.text), schema, format_checker=checker)
            assert engine.tokenizer.join_bytes(reply.token_ids).decode().removesuffix("</s>") == reply.text


def test_200_sampled_replies_over_20_schemas_validate(engine):
    assert_all_valid(engine, random_prompt(9, vocab_size=200))


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (Grammar("regex", r"[0-9]{3}-(fox|dog)é"), r"[0-9]{3}-(fox|dog)é"),
        (Grammar("choice", ["yes", "yes sir", "n🙂"]), "yes|yes sir|n🙂"),
        (Grammar("grammar", 'start: "(" ("a" | "b")~3 ")"'), r"\([ab]{3}\)"),
        (Grammar("grammar", 'root ::= "<" [xy] [xy] ">"'), "<[xy]{2}>"),
        (Grammar("choice", ["\x7f"]), "\x7f"),
    ],
)
def test_regex_choice_and_grammar(engine, grammar, pattern):
    completion = generate(engine, "go", grammar=grammar, temperature=2, n=6, seed=0, max_tokens=30)
    assert all(re.fullmatch(pattern, reply.text) for reply in completion.choices)


def test_jumps_save_steps_except_when_logprobs_are_wanted(engine):
    grammar = Grammar("json_schema", record(the_first_long_property=FLAG, the_second_long_property=FLAG))
    steps = []
    for logprobs in (None, 0):
        before = engine.stats()["totals"]["steps"]
        completion = generate(engine, "go", grammar=grammar, logprobs=logprobs, max_tokens=99)
        steps.append(engine.stats()["totals"]["steps"] - before)
    assert steps[1] == len(completion.token_ids) == len(completion.choices[0].logprobs)
    assert steps[0] < steps[1] / 3


def test_a_jump_retokenizes_tokens_that_were_sent_and_rolls_their_kv_back(tiny_model):
    engine = make_engine(tiny_model)
    letters = [engine.tokenizer.encode(letter, False)[0] for letter in "qui"]
    grammar = Grammar("regex", "[pq][tu][hi]ck brown [a-z]{9}")
    params = SamplingParams(temperature=0, grammar=grammar, logit_bias=dict.fromkeys(letters, 50))
    submit(engine, "go", params)
    deltas = []
    while engine.has_work:
        deltas += [delta for output in engine.step() for delta in output.choices]
    assert [delta.text for delta in deltas[:2]] == ["q", "u"]
    assert (deltas[2].num_replaced_tokens, deltas[2].extra_prefix[:3]) == (2, "ick")
    assert "".join(delta.text for delta in deltas).startswith("quick brown ")

    # The KV left in the cache is that of the new spelling.
    (completion,) = run(engine, [("go", params)])
    text = completion.prompt_token_ids + completion.token_ids
    cached, fresh = generate(engine, text, logprobs=1), generate(engine, text, "fresh", logprobs=1)
    assert cached.usage.cached_tokens == len(text) - 1
    assert cached.choices == fresh.choices


@pytest.mark.parametrize("max_tokens", range(1, 6))
def test_a_jump_stops_at_max_tokens_and_at_a_stop(engine, max_tokens):
    grammar = Grammar("regex", "[ab] zzz yyy STOP xxx www[0-9]")
    (reply,) = generate(engine, "go", grammar=grammar, max_tokens=max_tokens).choices
    assert (len(reply.token_ids), reply.finish_reason) == (max_tokens, "length")
    assert generate(engine, "go", grammar=grammar, max_tokens=99, stop="STOP").text[1:] == " zzz yyy "


@pytest.mark.parametrize(
    "grammar",
    [
        Grammar("regex", "(unclosed"),
        Grammar("regex", "a" * 300_000),
        Grammar("json_schema", {"type": "nonsense"}),
        Grammar("json_schema", {"$ref": "https://example.invalid/schema.json"}),
        Grammar("json_schema", {"type": "integer", "minimum": 5, "maximum": 4}),
        Grammar("json_schema", [1]),
        Grammar("choice", []),
        Grammar(
            "grammar", "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(9000)) + 'r9000: "b"'
        ),
        Grammar("regex", "a?" * 100_000),
        Grammar("grammar", "start: text\ntext[max_tokens=3]: /[a-z]+/"),
        Grammar("regex", "\ud800"),
        Grammar("xml", "<a/>"),
        Grammar("grammar", "start: missing"),
    ],
)
def test_a_bad_grammar_is_refused_before_it_is_scheduled(engine, grammar):
    with pytest.raises(RequestError, match="grammar: "):
        generate(engine, "go", grammar=grammar)
    assert not engine.has_work


def test_gbnf_may_ask_for_tokens(tiny_model):
    engine = make_engine(tiny_model)
    t, h, e = (engine.tokenizer.encode(letter, False)[0] for letter in "the")
    assert engine.tokenizer.encode("the", False) != [t, h, e]
    grammar = Grammar("grammar", f"root ::= [0-9]+ <[{t}]> <[{h}]> <[{e}]> <s> !<s> <[{t},{h}]>")
    bias = {t: 20, 1: 20, 2: 20}  # <s> and </s>
    for reply in generate(engine, "go", grammar=grammar, n=4, seed=0, max_tokens=30, logit_bias=bias).choices:
        assert (reply.token_ids[-6:], reply.finish_reason) == ([t, h, e, 1, t, t], "stop")


def test_a_lexeme_that_can_never_end_does_not_hang_the_step(engine):
    grammar = Grammar("grammar", 'start: ("b" | "c") /a+/ "a"')
    (reply,) = generate(engine, "go", grammar=grammar, max_tokens=5).choices
    assert (reply.text[1:], reply.finish_reason) == ("aaaa", "length")


def test_what_is_not_enforced_is_told_or_with_strict_refused(tiny_model):
    llm, schema = LLM(tiny_model), record(tags={"type": "array", "items": DIGIT, "uniqueItems": True})
    (completion,) = llm.generate("go", SamplingParams(max_tokens=1, grammar=Grammar("json_schema", schema)))
    assert completion.warnings == ["uniqueItems at #/properties/tags is not enforced"]
    with pytest.raises(RequestError, match=r"grammar: strict .* uniqueItems at #/properties/tags"):
        llm.generate("go", SamplingParams(grammar=Grammar("json_schema", schema, strict=True)))


def test_the_rows_of_an_offline_batch_each_have_their_own_time_for_masks(tiny_model, monkeypatch):
    llm, params = LLM(tiny_model), SamplingParams(grammar=Grammar("regex", "[A-Z]{3}"))
    monkeypatch.setattr("time.thread_time", itertools.count(step=0.009).__next__)
    completions = llm.generate(["go"] * 32, params, progress=False)
    assert [(each.error, len(each.text)) for each in completions] == [(None, 3)] * 32


def test_garbage_collections_are_not_held_against_a_grammar(tiny_model, monkeypatch):
    llm, collections = LLM(tiny_model), []

    def clock():
        """Only collections take time, and one is due whenever it is read."""
        if gc.isenabled():
            collections.append(gc.collect(0))
        return len(collections)

    monkeypatch.setattr("time.thread_time", clock)
    (completion,) = llm.generate("go", SamplingParams(grammar=Grammar("regex", "[A-Z]{3}")), progress=False)
    assert (completion.error, len(completion.text)) == (None, 3)


@pytest.mark.parametrize(("seconds_per_call", "limit"), [(0.05, "0.15 s in one step"), (0.015, "2 s")])
def test_a_grammar_that_holds_up_the_steps_fails_alone(tiny_model, monkeypatch, seconds_per_call, limit):
    engine = make_engine(tiny_model)
    slow, plain = (
        SamplingParams(n=4, grammar=Grammar("regex", "[A-Z]{99}")),
        SamplingParams(max_tokens=9, ignore_eos=True),
    )
    completions = dict(submit(engine, "go", params) for params in (slow, plain))
    monkeypatch.setattr("time.thread_time", itertools.count(step=seconds_per_call).__next__)
    drain(engine, completions)
    failed, neighbour = completions.values()
    assert failed.error.endswith(f"held up other requests for more than {limit}")
    assert len(neighbour.token_ids) == 9
