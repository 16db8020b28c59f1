from unittest import mock

from radixserve.engine import LLM, SamplingParams
from radixserve.engine.requests import builder


def test_the_prompts_of_one_call_share_the_work_on_its_salt_and_prediction_but_not_a_seed(tiny_model):
    llm = LLM(tiny_model, device="cpu", kv_cache_tokens=1024)
    params = SamplingParams(max_tokens=8, temperature=5, ignore_eos=True, prediction="The quick brown fox")
    with (
        mock.patch.object(builder, "salt_of", wraps=builder.salt_of) as salt_of,
        mock.patch.object(builder, "NgramIndex", wraps=builder.NgramIndex) as index,
    ):
        completions = llm.generate([[5]] * 4, params, cache_salt="salt", progress=False)
    assert (salt_of.call_count, index.call_count) == (1, 1)
    assert len({tuple(each.token_ids) for each in completions}) == 4
