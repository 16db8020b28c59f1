import pytest
import torch

from radixserve.engine import RequestError, SamplingParams
from tests.engine.helpers import (
    generate,
    gpu_style_platform,
    load_reference,
    make_engine,
    random_prompt,
    replies,
    run,
)
from tests.engine.models.recent import save_recent_model

ENDINGS = list(range(0, 400, 9))  # so many that beams end at various lengths


def beams(**params):
    return SamplingParams(**{"use_beam_search": True, "best_of": 4, "max_tokens": 24, "n": 3} | params)


@pytest.mark.parametrize(("length_penalty", "repetition_penalty"), [(1.0, 1.0), (2.0, 1.3), (-0.5, 1.0)])
def test_beams_are_those_of_transformers(tiny_model, length_penalty, repetition_penalty):
    engine, reference = make_engine(tiny_model, kv_dtype="float32"), load_reference(tiny_model)
    penalties = {"length_penalty": length_penalty, "repetition_penalty": repetition_penalty}
    for seed in range(4):
        prompt = random_prompt(20, seed)
        (found,) = run(engine, [(prompt, beams(ignore_eos=True, stop_token_ids=ENDINGS, **penalties))])
        options = {"num_beams": 4, "num_return_sequences": 3, "eos_token_id": ENDINGS, "pad_token_id": 0}
        rows = reference.generate(
            torch.tensor([prompt]), max_new_tokens=24, do_sample=False, **options, **penalties
        )
        for reply, row in zip(found.choices, rows[:, 20:].tolist(), strict=True):
            assert reply.token_ids == row[: len(reply.token_ids)]
            assert reply.finish_reason == ("stop" if reply.token_ids[-1] in ENDINGS else "length")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("plain", {"kv_cache_tokens": 256}),
        ("plain", {"max_running": 3, "prefix_cache": False}),
        ("overlap", {"max_running": 6}),
        ("hybrid", {"kv_cache_tokens": 512, "speculative": {"method": "ngram", "adaptive": False}}),
    ],
)
def test_beams_beside_others_and_short_of_room_change_nothing(tiny_model, tmp_path, kind, settings):
    model = save_recent_model(tmp_path, "qwen3_5_moe_text") if kind == "hybrid" else tiny_model
    kinds = beams(frequency_penalty=0.5), SamplingParams(max_tokens=40, seed=0), beams(best_of=7)
    jobs = [(random_prompt(30 + 9 * index, index), params) for index, params in enumerate(kinds * 2)]
    platforms = [gpu_style_platform() if kind == "overlap" else None for _ in range(2)]
    quiet, crowded = make_engine(model, platforms[0]), make_engine(model, platforms[1], **settings)
    assert replies(run(crowded, jobs)) == [replies(run(quiet, [job]))[0] for job in jobs]
    crowded.scheduler.cache.check_integrity()
    kv = crowded.stats()["kv"]
    assert kv["free_pages"] + kv["cached_pages"] == kv["total_pages"]


def test_beams_share_a_step_and_compute_nothing_twice(tiny_model):
    engine = make_engine(tiny_model)
    generate(engine, random_prompt(50), use_beam_search=True, best_of=4, max_tokens=10, ignore_eos=True)
    totals = engine.stats()["totals"]
    assert (totals["steps"], totals["computed_tokens"]) == (10, 50 + 4 * 9)


@pytest.mark.parametrize(
    "params",
    [
        {"n": 5},
        {"temperature": 0.7},
        {"stop": "a"},
        {"logprobs": 0},
        {"best_of": 33},
        {"thinking_token_budget": 0},
    ],
)
def test_refusals(params):
    with pytest.raises(RequestError, match=next(iter(params))):
        beams(**params)
