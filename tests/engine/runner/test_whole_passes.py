import pytest

from radixserve.engine import SamplingParams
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
