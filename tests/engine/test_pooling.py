import numpy as np
import pytest
import torch

from radixserve.engine import LLM, RequestError, SamplingParams, StartupError
from tests.engine.helpers import gpu_style_platform, make_engine, random_prompt, triton_platform
from tests.engine.models.encoders import ENCODERS, add_modules, save_model

TEXTS = [random_prompt(length, length) for length in (150, 1, 17, 70, 64)]
CLASSIFIER = "AutoModelForSequenceClassification"


def start(folder, platform=None, **settings):
    llm = LLM(folder, device="cpu", kv_dtype="float32", **settings)
    if platform:
        llm._engine = make_engine(folder, platform, **settings)
    return llm


@torch.no_grad()
def states(model, token_ids):
    return model(torch.tensor([token_ids])).last_hidden_state[0]


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders_match_transformers_and_ignore_their_batch(tmp_path, name):
    model, llm = save_model(tmp_path, name), start(tmp_path, max_batch_tokens=100)
    texts = [*TEXTS, [5, 1, 7]]  # with a padding token, which takes no position in some families
    together = llm.embed(texts)
    np.testing.assert_allclose(together, [states(model, each).mean(0) for each in texts], atol=2e-5)
    assert together.tolist() == [llm.embed(each)[0].tolist() for each in texts]


@pytest.mark.parametrize(
    ("name", "platform"),
    [("mpnet", triton_platform), ("modernbert", triton_platform), ("bert", gpu_style_platform)],
)
@pytest.mark.slow_in_interpreter(but=["modernbert"])
def test_encoders_on_the_gpu_path(tmp_path, name, platform):
    model, texts = save_model(tmp_path, name, CLASSIFIER, num_hidden_layers=2), TEXTS[2:4] * 2
    found = [list(each.values()) for each in start(tmp_path, platform()).classify(texts)]
    expected = [model(torch.tensor([each])).logits[0].softmax(0).tolist() for each in texts]
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize("name", [*ENCODERS, "qwen3"])
def test_rerankers_give_transformers_scores_for_pairs(tmp_path, name):
    model, llm = save_model(tmp_path, name, CLASSIFIER, num_labels=1), start(tmp_path)
    tokenizer, documents = llm._engine.tokenizer.pretrained, ["The lazy dog.", "A quick fox. " * 60]
    scores = llm.rerank("Who jumps?", documents, truncate_prompt_tokens=40)
    pairs = [
        tokenizer("Who jumps?", each, truncation=True, max_length=40, return_tensors="pt")
        for each in documents
    ]
    assert scores == pytest.approx([model(**each).logits.sigmoid().item() for each in pairs], abs=1e-5)


def test_sentence_transformers_files_are_followed(tmp_path):
    model, dense = save_model(tmp_path, "bert"), torch.nn.Linear(144, 10)
    pooling = {"pooling_mode": ["max", "mean_sqrt_len_tokens"], "include_prompt": False}
    add_modules(tmp_path, pooling, dense, prompts={"query": "query:"}, default_prompt_name="query")
    llm = start(tmp_path)
    encode = llm._engine.tokenizer.encode
    own = states(model, encode("query: the fox"))[len(encode("query:")) - 1 :]
    vector = dense(torch.cat([own.amax(0), own.sum(0) / len(own) ** 0.5])).tanh().detach()
    np.testing.assert_allclose(llm.embed(" the fox")[0], vector / vector.norm(), atol=1e-5)
    np.testing.assert_allclose(
        llm.embed(" the fox", dimensions=4)[0], vector[:4] / vector[:4].norm(), atol=1e-5
    )
    for options, field in (({"dimensions": 11}, "dimensions"), ({"prompt_name": "other"}, "prompt_name")):
        with pytest.raises(RequestError, match=field):
            llm.embed("a", **options)


@pytest.mark.parametrize(
    ("mode", "pool"), [("lasttoken", lambda x: x[-1]), ("mean_tokens", lambda x: x.mean(0))]
)
def test_a_decoder_embeds_and_still_generates(tmp_path, mode, pool):
    model = save_model(tmp_path, "qwen3", "AutoModelForCausalLM")
    add_modules(tmp_path, {f"pooling_mode_{mode}": True}, normalize=False)
    llm = start(tmp_path, max_batch_tokens=48)
    first = llm.embed(TEXTS)
    np.testing.assert_allclose(first, [pool(states(model.model, each)) for each in TEXTS], atol=2e-5)
    assert llm.embed(TEXTS).tolist() == first.tolist()
    assert (llm._engine.stats()["totals"]["cached_tokens"] > 200) == (mode == "lasttoken")
    assert llm.generate(TEXTS[0], SamplingParams(max_tokens=3, ignore_eos=True))[0].usage.cached_tokens == 149


def test_refusals(tmp_path):
    save_model(tmp_path, "bert", "AutoModelForMaskedLM")
    llm = start(tmp_path)
    with pytest.raises(RequestError, match=r"length is 200 tokens.*row 1 of 2"):
        llm.embed(["short", "long " * 300])
    with pytest.raises(RequestError, match="can't generate: it can embed"):
        llm.generate("a")
    with pytest.raises(StartupError, match=r"speculative\.method: needs a causal"):
        start(tmp_path, speculative={"method": "ngram"})
    add_modules(tmp_path, {"pooling_mode": "attention"})
    with pytest.raises(StartupError, match="pooling mode is 'attention'"):
        start(tmp_path)


def test_an_encoder_starts_with_the_offload_settings_of_the_models_beside_it(tmp_path):
    save_model(tmp_path, "bert", "AutoModelForMaskedLM")
    assert len(start(tmp_path, offload={"host_bytes": 10**7}).embed("a")) == 1
