from collections import Counter
from dataclasses import replace

import pytest

from radixserve.engine import Draft, SamplingParams
from tests.engine.helpers import (
    generate,
    load_reference,
    make_engine,
    random_prompt,
    reference_logits,
    run,
    triton_platform,
)

PROMPT = random_prompt(150)


@pytest.fixture(scope="module")
def engine(tiny_model):
    return make_engine(tiny_model, kv_dtype="float32")


def greedy_by_definition(reference, params):
    reply = []
    for _ in range(params.max_tokens):
        logits = reference_logits(reference, PROMPT + reply)[-1]
        penalty = params.repetition_penalty or 1
        for token_id in set(PROMPT + reply):
            logits[token_id] *= 1 / penalty if logits[token_id] > 0 else penalty
        for token_id, count in Counter(reply).items():
            logits[token_id] -= count * params.frequency_penalty + params.presence_penalty
        for token_id, bias in params.logit_bias.items():
            logits[token_id] += bias
        reply.append(int(logits.argmax()))
    return reply


def test_penalties_and_bias_follow_their_definitions_in_one_batch(engine, tiny_model):
    options = [
        {},
        {"repetition_penalty": 1.8},
        {"frequency_penalty": -0.7},
        {"presence_penalty": -2.0},
        {"logit_bias": {7: 4.0, 9: 4.5}, "frequency_penalty": 0.4, "presence_penalty": 0.3},
    ]
    all_params = [SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, **each) for each in options]
    actual = [each.token_ids for each in run(engine, [(PROMPT, params) for params in all_params])]
    reference = load_reference(tiny_model)
    assert actual == [greedy_by_definition(reference, params) for params in all_params]
    assert len(set(map(tuple, actual))) == len(options)


def test_counts_are_right_after_drafts_and_in_the_triton_kernel(tiny_model):
    options = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "logit_bias": {7: 6.0, 9: 5.5}}
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, **options)
    expected = greedy_by_definition(load_reference(tiny_model), params)
    drafted = replace(params, draft=Draft([*expected[:5], 7, 7]))
    for platform in (None, triton_platform(256)):
        engine = make_engine(tiny_model, platform, kv_dtype="float32", speculative={"adaptive": False})
        (completion,) = run(engine, [(PROMPT, drafted)])
        assert completion.token_ids == expected
        assert completion.usage.accepted_draft_tokens >= 4


def test_min_tokens_holds_off_every_kind_of_stop(engine):
    assert generate(engine, PROMPT, logit_bias={2: 100}, min_tokens=5).token_ids.index(2) == 5
    assert (
        generate(engine, PROMPT, logit_bias={9: 100}, stop_token_ids=[9], min_tokens=3).token_ids.index(9)
        == 3
    )
    (letter,) = engine.tokenizer.encode("x", add_special_tokens=False)
    assert generate(engine, PROMPT, logit_bias={letter: 100}, stop="x", min_tokens=4).text == "xxxx"


def test_bad_words_are_never_completed(engine):
    x, z = engine.tokenizer.encode("x", False) + engine.tokenizer.encode("z", False)
    bias = {x: 100, z: 50}
    assert generate(engine, PROMPT, logit_bias=bias, bad_words=["x"], max_tokens=4).text == "zzzz"
    assert generate(engine, PROMPT, logit_bias=bias, bad_words=["xxx"], max_tokens=6).text == "xxzxxz"
