import math
import time
from types import SimpleNamespace

import pytest

from radixserve.engine import SamplingParams
from radixserve.engine.runner import runner
from tests.engine.helpers import drain, make_engine, random_prompt, replies, submit


@pytest.mark.parametrize("count", [1, 3, 17])
@pytest.mark.parametrize("params", [{"temperature": 0}, {"seed": 3, "top_k": 20, "top_p": 0.9}])
def test_they_draw_the_tokens_that_separate_passes_do(tiny_model, count, params):
    def complete(engine):
        completions = dict(
            submit(engine, random_prompt(9 + n, n), SamplingParams(max_tokens=30 + 7 * n, **params))
            for n in range(count)
        )
        drain(engine, completions, seconds=10)
        return replies(completions.values())

    whole, separate = make_engine(tiny_model), make_engine(tiny_model)
    separate.runner._whole_passes = None
    whole.runner.forward.decode = None  # so that only whole passes can decode
    assert complete(whole) == complete(separate)


@pytest.mark.parametrize("params", [{}, {"logprobs": 1}], ids=["whole", "separate"])
def test_a_step_stops_with_the_pass_that_uses_up_its_time(tiny_model, monkeypatch, params):
    engine = make_engine(tiny_model)
    submit(engine, random_prompt(9), SamplingParams(max_tokens=60, ignore_eos=True, **params))

    def count_tokens(seconds):
        return sum(len(delta.token_ids) for output in engine.step(seconds) for delta in output.choices)

    assert [count_tokens(math.inf) for _ in range(3)] == [1, 1, 16]
    started = time.perf_counter()
    ends = iter([started + 400, started + 800, started + 1200])
    monkeypatch.setattr(runner, "time", SimpleNamespace(perf_counter=ends.__next__))
    assert count_tokens(1000) == 3
