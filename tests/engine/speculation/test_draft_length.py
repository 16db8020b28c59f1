"""The controller against simulated machines, in simulated time."""

import random

import pytest

from radixserve.engine.speculation.draft_length import AcceptanceRates, DraftLengthController


def step_seconds(num_tokens):
    """Bound by memory for a few tokens, and by arithmetic after that."""
    return max(8 + 0.3 * num_tokens, 2 + 1.4 * num_tokens)


def speedups(num_choices, acceptances, seconds_per_node=0.0, steps=1500):
    """Speed over plain decoding, for each phase of `acceptances`."""
    controller, generator, results = DraftLengthController(), random.Random(0), []
    rates = [AcceptanceRates(15) for _ in range(num_choices)]
    for acceptance in acceptances:
        seconds = tokens = 0
        for _ in range(steps):
            size = controller.choose(num_choices, rates, 1, 15)
            forward = step_seconds(num_choices * (1 + size)) * generator.uniform(1, 1.2)
            controller.record_draft(size, num_choices, size * seconds_per_node)
            controller.record_forward(num_choices * (1 + size), forward)
            seconds += forward / 1.1 + size * seconds_per_node
            for each in rates:
                accepted = next((rank for rank in range(size) if generator.random() > acceptance), size)
                each.record(size, range(accepted))
                tokens += 1 + accepted
        results.append(tokens / seconds / (num_choices / step_seconds(num_choices)))
    return results


@pytest.mark.parametrize(
    ("num_choices", "acceptance", "seconds_per_node"), [(16, 0.3, 0), (16, 0.7, 2), (1, 0.0, 2), (1, 0.7, 12)]
)
def test_drafting_that_does_not_pay_costs_under_5_percent(num_choices, acceptance, seconds_per_node):
    assert speedups(num_choices, [acceptance], seconds_per_node)[0] > 0.95


def test_drafting_grows_when_it_pays_and_comes_back_after_a_bad_stretch():
    good, bad, good_again = speedups(1, [0.95, 0.0, 0.95], seconds_per_node=0.2)
    assert min(good, good_again) > 3.5
    assert bad > 0.9
