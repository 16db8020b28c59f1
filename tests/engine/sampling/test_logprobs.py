import pytest

from tests.engine.helpers import generate, load_reference, make_engine, random_prompt, reference_logits

PROMPT = random_prompt(300)


@pytest.fixture(scope="module")
def engine(tiny_model):
    return make_engine(tiny_model, kv_dtype="float32", max_batch_tokens=200)


def test_logprobs_are_the_models_own_even_after_a_cache_hit_and_under_filters(engine, tiny_model):
    generate(engine, PROMPT)
    params = {"temperature": 0.5, "top_k": 2, "logit_bias": {9: 3}, "seed": 0, "ignore_eos": True}
    completion = generate(engine, PROMPT, logprobs=20, prompt_logprobs=20, **params)
    token_ids = PROMPT + completion.token_ids
    expected = reference_logits(load_reference(tiny_model), token_ids).log_softmax(1)
    first, *entries = completion.prompt_logprobs + completion.choices[0].logprobs
    assert first.logprob is None
    assert [entry.token_id for entry in (first, *entries)] == token_ids
    for entry, row in zip(entries, expected, strict=False):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-4)
        alternatives = [alternative.logprob for alternative in entry.top_logprobs]
        assert alternatives == pytest.approx(row.topk(20).values.tolist(), abs=1e-4)


@pytest.mark.parametrize("length", [1, 2, 201])
def test_a_prompt_can_be_scored_without_generating(engine, length):
    completion = generate(engine, PROMPT[:length], max_tokens=0, prompt_logprobs=0)
    assert (len(completion.prompt_logprobs), completion.token_ids) == (length, [])
    assert completion.choices[0].finish_reason == "length"


def test_entries_carry_real_bytes(engine):
    text = " naïve 日本 🙃"
    entries = generate(engine, text, max_tokens=0, prompt_logprobs=0).prompt_logprobs[1:]
    assert b"".join(entry.bytes for entry in entries) == text.encode()
    assert entries[0].token.startswith(" ")


def test_a_stop_trims_the_logprobs_with_the_text(real_model):
    engine = make_engine(real_model)
    (reply,) = generate(engine, "one, two, three,", logprobs=0, stop=" five, si").choices
    assert (reply.text, reply.finish_reason) == (" four,", "stop")
    assert [entry.token for entry in reply.logprobs] == [" four", ","]
