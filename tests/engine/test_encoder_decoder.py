import pytest
import torch

from radixserve.engine import RequestError, SamplingParams
from tests.engine.helpers import (
    generate,
    gpu_style_platform,
    make_engine,
    random_prompt,
    replies,
    run,
    triton_platform,
)
from tests.engine.models.encoders import ENCODER_DECODERS, save_model
from tests.handler.api.host import Host

PROMPTS = [random_prompt(length, length) for length in (150, 1, 32, 70)]
RULES = {"no_repeat_ngram_size": 2, "min_length": 6, "forced_bos_token_id": 0, "forced_eos_token_id": 2}


def save(folder, name, **options):
    return save_model(folder, name, "AutoModelForSeq2SeqLM", **options)


@torch.no_grad()
def assert_matches(engine, model, prompt, count):
    reply = generate(engine, prompt, max_tokens=count, ignore_eos=True, logprobs=0).choices[0]
    given = torch.tensor([[model.config.decoder_start_token_id, *reply.token_ids[:-1]]])
    logprobs = model(torch.tensor([prompt]), decoder_input_ids=given).logits[0].log_softmax(1)
    assert reply.token_ids == logprobs.argmax(1).tolist()
    assert [each.logprob for each in reply.logprobs] == pytest.approx(logprobs.amax(1).tolist(), abs=2e-4)


@pytest.mark.parametrize("name", ENCODER_DECODERS)
def test_families_match_transformers(tmp_path, name):
    model, engine = save(tmp_path, name), make_engine(tmp_path, kv_dtype="float32")
    for prompt in PROMPTS:
        assert_matches(engine, model, prompt, 70)


def test_the_triton_kernels_match_too(tmp_path):
    model = save(tmp_path, "t5", num_layers=1, num_decoder_layers=2)
    assert_matches(make_engine(tmp_path, triton_platform()), model, PROMPTS[2][:19], 3)


@pytest.mark.parametrize("beams", [1, 4])
def test_the_generation_config_is_followed(tmp_path, beams):
    model, engine = save(tmp_path, "bart", generation=RULES), make_engine(tmp_path, kv_dtype="float32")
    for prompt in PROMPTS:
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=20, num_beams=beams)[0, 1:].tolist()
        reply = generate(engine, prompt, max_tokens=20, use_beam_search=beams > 1, best_of=beams).choices[0]
        assert (reply.token_ids, reply.finish_reason) == (
            expected,
            "length" if len(expected) == 20 else "stop",
        )


@pytest.mark.parametrize("overlaps", [False, True])
def test_replies_are_the_same_alone_crowded_preempted_and_cached(tmp_path, overlaps):
    save(tmp_path, "t5 gated")
    params = SamplingParams(max_tokens=100, n=2, seed=1, ignore_eos=True, logprobs=1)
    jobs = [(prompt, params) for prompt in [*PROMPTS, PROMPTS[0][:70], *PROMPTS]]
    settings = {"max_model_len": 160, "kv_cache_tokens": 512}
    quiet = make_engine(tmp_path, gpu_style_platform() if overlaps else None, prefix_cache=False, **settings)
    crowded = make_engine(tmp_path, gpu_style_platform() if overlaps else None, **settings)
    assert replies(run(crowded, jobs)) == [replies(run(quiet, [job]))[0] for job in jobs]
    assert crowded.stats()["preemptions"] > 0
    generate(crowded, PROMPTS[0], max_tokens=1)
    crowded.runner.forward.model.encode = None  # as it must not run again
    assert generate(crowded, PROMPTS[0], max_tokens=1).usage.cached_tokens == 150
    with pytest.raises(RequestError, match=r"has 161 tokens.*160"):
        generate(crowded, [5] * 161)


def test_the_api_shows_the_encoders_prompt_and_limit(tmp_path):
    save(tmp_path, "t5")
    host = Host(make_engine(tmp_path, max_model_len=100))
    fields = {"prompt": PROMPTS[0], "max_tokens": 2, "truncate_prompt_tokens": -1, "return_token_ids": True}
    assert host.post("completions", **fields)["choices"][0]["prompt_token_ids"] == PROMPTS[0][-100:]
    assert host.post("tokenize", prompt="a")["max_model_len"] == 100
    status, body = host.call("v1/completions", {"prompt": "a", "guided_regex": "a"})
    assert (status, body["error"]["param"]) == (400, "guided_regex")
