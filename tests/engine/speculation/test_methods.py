"""Whatever is drafted, the reply is that of plain decoding."""

import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from radixserve.engine import Draft, SamplingParams, StartupError
from radixserve.engine.scheduler.draft_tree import ROOT, DraftTree
from radixserve.engine.speculation.drafter import Drafter
from tests.engine.helpers import (
    generate,
    gpu_style_platform,
    make_engine,
    random_prompt,
    run,
    triton_platform,
)
from tests.engine.test_determinism import JOBS, everything
from tests.tiny_models import save_tiny_model, sentencepiece_tokenizer

LOOPING = (
    random_prompt(9),
    SamplingParams(temperature=0, max_tokens=60, logit_bias={7: 4, 8: 4, 9: 4}, seed=0),
)
MIXED = [*JOBS, LOOPING]
SETUPS = {
    "roomy": {},
    "preempting": {"kv_cache_tokens": 176, "max_batch_tokens": 48},
    "graphs": {"platform": gpu_style_platform},
}


def speculating(model, method, platform=None, **settings):
    options = {"method": method, "adaptive": False, **settings.pop("speculative", {})}
    return make_engine(model, platform and platform(), speculative=options, **settings)


@pytest.fixture(scope="module")
def plain(tiny_model):
    return run(make_engine(tiny_model), MIXED)


@pytest.fixture(scope="module")
def similar_model(tmp_path_factory):
    """The tiny model with its weights disturbed, so that it is right often but not always."""
    folder = save_tiny_model(tmp_path_factory.mktemp("similar"))
    tensors = load_file(folder / "model.safetensors")
    noisy = {name: tensor + 0.01 * torch.randn_like(tensor) for name, tensor in tensors.items()}
    save_file(noisy, folder / "model.safetensors")
    return str(folder)


def assert_drafts_were_both_right_and_wrong(engine):
    totals = engine.stats()["totals"]
    assert totals["accepted_draft_tokens"] > 0
    assert totals["rejected_draft_tokens"] > 0


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("method", ["ngram", "lookahead", "draft"])
def test_each_method_gives_plain_decodings_output(tiny_model, similar_model, plain, method, setup):
    options = {"model": similar_model} if method == "draft" else {}
    engine = speculating(tiny_model, method, speculative=options, **SETUPS[setup])
    for _ in ("cold", "cached"):
        assert everything(run(engine, MIXED)) == everything(plain)
    assert_drafts_were_both_right_and_wrong(engine)


@pytest.mark.parametrize("method", ["none", "ngram", "lookahead"])
def test_adaptive_drafting_gives_it_too(tiny_model, plain, method):
    engine = speculating(tiny_model, method, speculative={"adaptive": True})
    jobs = [
        (prompt, replace(params, prediction=each.text))
        for (prompt, params), each in zip(MIXED, plain, strict=True)
    ]
    assert everything(run(engine, jobs[:3] + MIXED[3:])) == everything(plain)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("kind", ["prediction", "draft"])
def test_a_callers_flawed_guess_gives_it_too(tiny_model, plain, kind, setup):
    engine, jobs = speculating(tiny_model, "none", **SETUPS[setup]), []
    for (prompt, params), each in zip(MIXED, plain, strict=True):
        flawed_ids = [*each.token_ids[:9], 5, 5, *each.token_ids[9:], 5]
        guess = {"prediction": each.text[:20] + "??" + each.text[20:], "draft": Draft(flawed_ids)}
        jobs.append((prompt, replace(params, **{kind: guess[kind]})))
    assert everything(run(engine, jobs)) == everything(plain)
    assert_drafts_were_both_right_and_wrong(engine)


class Oracle(Drafter):
    """Hides the true continuation in a random tree, so that accepted nodes lie scattered."""

    max_nodes = 15

    def __init__(self, completions):
        self.texts = [
            each.prompt_token_ids + reply.token_ids for each in completions for reply in each.choices
        ]
        self.random = random.Random(0)

    def propose(self, choices, max_nodes):
        return [self.tree(choice.token_ids, max_nodes) for choice in choices]

    def tree(self, known, size):
        future = next((text[len(known) :] for text in self.texts if text[: len(known)] == known), [])
        token_ids, parents, tip = [], [], ROOT
        for node in range(size):
            if future and self.random.random() < 0.4:
                token_ids.append(future.pop(0))
                parents.append(tip)
                tip = node
            else:
                token_ids.append(self.random.randrange(2, 400))
                parents.append(self.random.randrange(ROOT, node))
        return DraftTree(token_ids, parents)


def with_oracle(monkeypatch, completions):
    monkeypatch.setattr("radixserve.engine.core.loading.create_drafter", lambda *_: Oracle(completions))


@pytest.mark.parametrize("kv_dtype", ["float16", "int8"])
@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_any_tree_gives_it_and_leaves_true_kv_in_the_cache(tmp_path, monkeypatch, model_type, kv_dtype):
    save_tiny_model(tmp_path, model_type, head_dim=24, sliding_window=9)
    expected = run(make_engine(tmp_path, kv_dtype=kv_dtype), MIXED)
    with_oracle(monkeypatch, expected)
    engine = speculating(tmp_path, "none", kv_dtype=kv_dtype, page_size=32)
    assert everything(run(engine, MIXED)) == everything(expected)
    assert engine.stats()["totals"]["accepted_draft_tokens"] > 150

    text = expected[0].prompt_token_ids + expected[0].token_ids
    cached, fresh = generate(engine, text, logprobs=1), generate(engine, text, "fresh", logprobs=1)
    assert cached.usage.cached_tokens == len(text) - 1
    assert cached.choices == fresh.choices


def test_trees_on_the_triton_kernels(tiny_model, monkeypatch, ordered_dots):
    jobs = [(random_prompt(12), SamplingParams(temperature=0, max_tokens=7, logprobs=1))]
    expected = run(make_engine(tiny_model, triton_platform(kv_dtype="int8")), jobs)
    with_oracle(monkeypatch, expected)
    engine = speculating(tiny_model, "none", lambda: triton_platform(max_batch_tokens=8, kv_dtype="int8"))
    assert everything(run(engine, jobs)) == everything(expected)
    assert_drafts_were_both_right_and_wrong(engine)


def test_the_earliest_ending_wins_inside_an_accepted_draft(tiny_model):
    engine, prompt = speculating(tiny_model, "none"), random_prompt(20)
    whole = generate(engine, prompt, max_tokens=14)
    stop = engine.tokenizer.decode(whole.token_ids[5:7])
    for ending in ({"max_tokens": 5}, {"stop": stop}, {"stop_token_ids": [whole.token_ids[4]]}):
        expected = generate(engine, prompt, logprobs=1, **ending)
        drafted = generate(engine, prompt, logprobs=1, draft=Draft(whole.token_ids), **ending)
        assert drafted.choices == expected.choices
        assert (
            drafted.usage.completion_tokens
            == 1 + drafted.usage.accepted_draft_tokens
            == len(expected.token_ids)
        )


def test_ngrams_come_from_cached_text_only_under_the_same_salt(tiny_model):
    engine, prompt = speculating(tiny_model, "ngram"), random_prompt(20)
    accepted = [generate(engine, prompt, salt).usage.accepted_draft_tokens for salt in "AAB"]
    assert accepted == [0, 11, 0]


def test_lookahead_verifies_ngrams_that_the_text_does_not_contain(real_model):
    options = {"lookahead_window": 5, "lookahead_ngram": 3, "lookahead_guesses": 5}
    engine = speculating(real_model, "lookahead", speculative=options)
    completion = generate(engine, "1, 2, 3, 4,", max_tokens=24)
    assert completion.text.startswith(" 5, 6, 7, 8, 9, 10")
    assert completion.usage.accepted_draft_tokens > 0


def test_a_draft_model_keeps_drafting_for_requests_that_had_to_queue_in_it(tiny_model):
    engine = speculating(tiny_model, "draft", speculative={"model": tiny_model}, max_batch_tokens=64)
    params = SamplingParams(temperature=0, max_tokens=120, ignore_eos=True)
    completions = run(engine, [(random_prompt(length, length), params) for length in (5, 300, 301, 302)])
    assert min(each.usage.accepted_draft_tokens for each in completions) > 60


def test_a_draft_model_with_another_tokenizer_is_refused(tiny_model, tmp_path):
    save_tiny_model(tmp_path, tokenizer=sentencepiece_tokenizer())
    with pytest.raises(StartupError, match="has another tokenizer"):
        speculating(tiny_model, "draft", speculative={"model": tmp_path})
