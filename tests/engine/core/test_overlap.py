"""In a GPU's control flow the host reads a step only when the next is under way, and never else waits."""

import pytest

from radixserve.engine import Grammar, SamplingParams
from tests.engine.device_stand_in import watch_device
from tests.engine.helpers import drain, gpu_style_platform, make_engine, random_prompt, replies, run, submit
from tests.engine.test_determinism import JOBS, everything

GREEDY = [{"temperature": 0}]
MIXED = [
    {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "min_tokens": 5},
    {"grammar": Grammar("regex", "[a-z ]{200}")},
    {"logprobs": 2, "logit_bias": {9: 1.0}},
    {"top_k": 5, "bad_words": ["the fox"]},
]


@pytest.mark.parametrize(("options", "count"), [(GREEDY, 1), (GREEDY, 70), (MIXED, 4), (MIXED[:1], 70)])
def test_every_step_overlaps_and_none_synchronises(tiny_model, options, count):
    jobs = [
        (
            random_prompt(3, i),
            SamplingParams(max_tokens=20, seed=i, ignore_eos=True, **options[i % len(options)]),
        )
        for i in range(count)
    ]
    engine = make_engine(tiny_model, gpu_style_platform(256))
    completions = dict(submit(engine, *job) for job in jobs)
    with watch_device() as log:
        drain(engine, completions, seconds=10)
    assert log.syncs == []
    assert all(log.overlapped[:-1])
    assert len(log.overlapped) > 5
    assert replies(completions.values()) == replies(run(make_engine(tiny_model), jobs))


@pytest.mark.parametrize("platform", [lambda: None, gpu_style_platform], ids=["cpu", "gpu"])
def test_several_passes_in_a_step_change_no_reply(tiny_model, platform):
    jobs, engine, num_calls = JOBS[:6] * 6, make_engine(tiny_model, platform()), []
    step, engine.step = engine.step, lambda seconds: num_calls.append(1) or step(seconds)
    completions = dict(submit(engine, *job) for job in jobs)
    drain(engine, completions, seconds=10)
    assert everything(completions.values()) == everything(run(make_engine(tiny_model), jobs))
    assert len(num_calls) < engine.stats()["totals"]["steps"]
