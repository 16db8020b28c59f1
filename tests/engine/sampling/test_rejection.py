import random
from collections import Counter

import pytest
import torch

from radixserve.engine import Draft, RequestError, SamplingParams
from radixserve.kernels.testing.reference import sampling_distribution
from tests.engine.helpers import generate, make_engine, random_prompt, record_logits, run

PROMPT = random_prompt(6)
FILTERS = {"temperature": 1.3, "top_k": 8, "top_p": 0.9, "min_p": 0.05}


@pytest.fixture(scope="module")
def engine(tiny_model):
    return make_engine(tiny_model, speculative={"adaptive": False})


def target_after(engine, token_ids):
    rows = record_logits(engine)
    generate(engine, token_ids, max_tokens=1)
    return sampling_distribution(rows[0], **FILTERS)


def assert_drawn_from(samples, distribution):
    counts, kept = Counter(samples), distribution.nonzero().flatten().tolist()
    assert counts.keys() <= set(kept)
    expected = distribution[kept] * len(samples)
    statistic = ((torch.tensor([counts[token_id] for token_id in kept]) - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((len(kept) - 1) / 2), statistic / 2) > 1e-3


def test_rejection_sampling_keeps_the_targets_distribution(engine):
    first = target_after(engine, PROMPT)
    likeliest, runner_up = first.topk(2).indices.tolist()
    second = target_after(engine, [*PROMPT, likeliest])
    # Far from the target, and with a token that the filters rule out.
    proposals = [{likeliest: 0.6, runner_up: 0.1, 0: 0.3}, {int(second.topk(3).indices[2]): 0.8, 0: 0.2}]
    generator, jobs = random.Random(0), []
    for seed in range(4000):
        token_ids = [generator.choices(list(each), list(each.values()))[0] for each in proposals]
        draft = Draft([*token_ids, 0], [*proposals, {0: 1.0}])
        jobs.append(
            (PROMPT, SamplingParams(max_tokens=3, seed=seed, draft=draft, ignore_eos=True, **FILTERS))
        )
    replies = [completion.token_ids for completion in run(engine, jobs)]
    assert_drawn_from([reply[0] for reply in replies], first)
    assert_drawn_from([reply[1] for reply in replies if reply[0] == likeliest], second)

    accepted = sum(
        reply[0] == params.draft.token_ids[0] for reply, (_, params) in zip(replies, jobs, strict=True)
    )
    overlap = sum(min(float(first[token_id]), share) for token_id, share in proposals[0].items())
    assert accepted / len(jobs) == pytest.approx(overlap, abs=0.03)


def test_a_threshold_forces_only_its_own_requests_draft(engine):
    def params(**draft):
        return SamplingParams(temperature=0, max_tokens=4, draft=Draft([5, 6, 7, 8], **draft))

    jobs = [params(acceptance_threshold=1e-9), params(), params(acceptance_threshold=0.99)]
    lossy, exact, strict = run(engine, [(PROMPT, each) for each in jobs])
    assert lossy.token_ids == [5, 6, 7, 8]
    assert exact.token_ids == strict.token_ids == generate(engine, PROMPT, max_tokens=4).token_ids


@pytest.mark.parametrize(
    ("draft", "message"),
    [
        ({"token_ids": [999]}, "draft.token_ids: token ids"),
        ({"token_ids": [1], "distributions": []}, "one for each token"),
        ({"token_ids": [1], "distributions": [{2: 1.0}]}, "no probability to the drafted token 1"),
        ({"token_ids": [1], "distributions": [{1: 0.5}]}, "must sum to 1"),
        ({"token_ids": [1], "distributions": [{1: 0.5, -1: 0.5}]}, "draft.distributions: token ids"),
        ({"token_ids": [1], "acceptance_threshold": 0}, "draft.acceptance_threshold"),
    ],
)
def test_a_bad_draft_names_its_field(engine, draft, message):
    with pytest.raises(RequestError, match=message):
        generate(engine, PROMPT, draft=Draft(**draft))
