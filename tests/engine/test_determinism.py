"""A reply depends on its prompt, settings and seed, and on nothing else: not even in a logprob's last bit."""

import pytest

from radixserve.engine import Grammar, SamplingParams
from tests.engine.helpers import gpu_style_platform, make_engine, random_prompt, replies, run, triton_platform

SHARED = random_prompt(37)
OPTIONS = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "n": 3},
    {"temperature": 1.2, "min_p": 0.05, "stop": ["e "], "prompt_logprobs": 2},
    {"temperature": 1.0, "logit_bias": {2: 4.0}},
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"temperature": 1.0, "grammar": Grammar("regex", r"(The quick brown [a-z]{3} ){3}"), "logprobs": None},
]
JOBS = [
    (
        SHARED + random_prompt(3 + 9 * i, seed=i + 1),
        SamplingParams(**{"logprobs": 3, **options}, max_tokens=40, seed=i),
    )
    for i, options in enumerate(OPTIONS)
]


def everything(completions):
    return [(completion.choices, completion.prompt_logprobs) for completion in completions]


@pytest.fixture(scope="module")
def alone(tiny_model):
    engine = make_engine(tiny_model, prefix_cache=False)
    return everything(run(engine, [job])[0] for job in JOBS)


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_batch_tokens": 1}, {"max_batch_tokens": 13}, {"page_size": 64}, {"max_running": 2}],
    ids=str,
)
def test_in_a_crowd_however_chunked_and_then_from_the_cache(tiny_model, alone, settings):
    engine = make_engine(tiny_model, **settings)
    assert everything(run(engine, JOBS)) == alone
    again = run(engine, JOBS)
    assert everything(again) == alone
    assert again[0].usage.cached_tokens == len(JOBS[0][0]) - 1


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_after_preemption(tiny_model, alone, prefix_cache):
    engine = make_engine(tiny_model, kv_cache_tokens=160, max_batch_tokens=32, prefix_cache=prefix_cache)
    assert everything(run(engine, JOBS)) == alone
    assert engine.stats()["preemptions"] > 0


@pytest.mark.parametrize("num_jobs", [5, len(JOBS)], ids=["overlapped", "with-steps-that-wait"])
@pytest.mark.parametrize("kv_cache_tokens", [160, 4096])
def test_with_padding_graphs_and_tokens_read_late(tiny_model, alone, kv_cache_tokens, num_jobs):
    engine = make_engine(tiny_model, gpu_style_platform(), kv_cache_tokens=kv_cache_tokens)
    assert everything(run(engine, JOBS[:num_jobs])) == alone[:num_jobs]
    assert len(engine.runner.forward.graphs) > 1


def test_on_the_triton_kernels(tiny_model, ordered_dots):
    jobs = [([*SHARED[:20], 5 + i], SamplingParams(max_tokens=3, seed=i, logprobs=1)) for i in range(2)]
    engine = make_engine(tiny_model, triton_platform(), prefix_cache=False)
    expected = [run(engine, [job])[0].choices for job in jobs]
    platform = triton_platform(max_batch_tokens=13, overlap=True, capture=lambda forward: forward)
    assert replies(run(make_engine(tiny_model, platform), jobs)) == expected


def test_on_the_real_model(real_model):
    text = "A radix tree stores each shared prefix once, which makes it a good index for a cache of prompts. "
    jobs = [(text + f"Point {i}:", SamplingParams(max_tokens=20, seed=i, logprobs=1)) for i in range(4)]
    roomy = make_engine(real_model, prefix_cache=False)
    expected = [run(roomy, [job])[0].choices for job in jobs]
    cramped = make_engine(real_model, kv_cache_tokens=96, max_batch_tokens=11)
    assert replies(run(cramped, jobs)) == expected
    assert cramped.stats()["preemptions"] > 0
