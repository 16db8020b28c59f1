import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from radixserve.engine import LLM, RequestError, SamplingParams
from radixserve.engine.types.data import TokenData
from tests.engine.helpers import (
    drain,
    generate,
    gpu_style_platform,
    make_engine,
    random_prompt,
    run,
    submit,
)
from tests.tiny_models import save_tiny_model

PROMPT = random_prompt(50)
LONG = SamplingParams(max_tokens=30, temperature=0, ignore_eos=True)


@pytest.fixture
def engine(tiny_model):
    return make_engine(tiny_model, max_model_len=1200, max_batch_tokens=32)


def test_reuse_is_exact_to_the_token_and_kept_apart_by_salt(engine):
    assert [generate(engine, PROMPT, salt).usage.cached_tokens for salt in ("A", "A", "B", None)] == [
        0,
        49,
        0,
        0,
    ]
    assert generate(engine, [*PROMPT[:21], 0, 0]).usage.cached_tokens == 21


def test_a_prefix_is_shared_while_its_first_request_still_runs(engine):
    completions = dict([submit(engine, PROMPT, LONG)])
    for _ in range(4):
        engine.step()
    request_id, completions[request_id] = submit(engine, [*PROMPT, 0], LONG)
    drain(engine, completions)
    assert completions[request_id].usage.cached_tokens == 50


def test_choices_share_one_prefill_and_its_pages_but_not_their_noise(engine):
    params = SamplingParams(n=8, max_tokens=2, seed=1, temperature=2.0, ignore_eos=True)
    (completion,) = run(engine, [(random_prompt(1024), params)])
    assert engine.stats()["totals"]["computed_tokens"] == 1024 + 8
    assert engine.stats()["kv"]["cached_pages"] == 1024 // 16 + 8
    assert len({tuple(reply.token_ids) for reply in completion.choices}) == 8
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (1024, 16)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("num_steps", [0, 1, 2, 5], ids=["queued", "prefilling", "forking", "decoding"])
def test_cancelling_frees_every_page_and_spares_the_neighbour(tiny_model, num_steps, overlap):
    engine = make_engine(tiny_model, gpu_style_platform(32) if overlap else None, max_batch_tokens=32)
    request_id, _ = submit(engine, PROMPT, SamplingParams(n=3, ignore_eos=True))
    for _ in range(num_steps):
        engine.step()
    engine.cancel(request_id)
    assert (engine.stats()["running"], engine.stats()["waiting"], engine.has_work) == (0, 0, False)
    assert (
        run(engine, [(PROMPT, LONG)])[0].choices == run(make_engine(tiny_model), [(PROMPT, LONG)])[0].choices
    )


def test_max_tokens_is_cut_to_the_context_which_a_small_pool_limits(tiny_model):
    engine = make_engine(tiny_model, kv_cache_tokens=64)
    for _ in range(2):
        (reply,) = generate(engine, PROMPT, max_tokens=10**9, ignore_eos=True).choices
        assert (len(reply.token_ids), reply.finish_reason) == (14, "length")


def test_every_kind_of_eos_ends_a_reply_unless_ignored(tmp_path):
    save_tiny_model(tmp_path, eos_token_id=10)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [11], "top_k": 1}))
    engine = make_engine(tmp_path)
    for eos in (2, 10, 11):
        (reply,) = generate(engine, PROMPT, logit_bias={eos: 100}).choices
        assert (reply.token_ids, reply.text, reply.finish_reason) == ([eos], "", "stop")
        assert generate(engine, PROMPT, logit_bias={eos: 100}, ignore_eos=True).token_ids == [eos] * 12
    # The generation config's top_k applies unless the request has its own.
    assert generate(engine, PROMPT, temperature=2).token_ids == generate(engine, PROMPT).token_ids
    assert generate(engine, PROMPT, temperature=2, top_k=0).token_ids != generate(engine, PROMPT).token_ids


@pytest.mark.parametrize("params", [{"temperature": 1e-40}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}])
def test_extreme_settings_are_greedy(engine, params):
    assert (
        generate(engine, PROMPT, **{"temperature": 1, **params}).choices == generate(engine, PROMPT).choices
    )


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([], {}, "prompt: must not be empty"),
        ([5] * 1200, {}, "prompt: has 1200 tokens, but at most 1199 fit"),
        ([-1], {}, "prompt: token ids must be integers from 0 to 511, not -1"),
        ([512], {}, "prompt: token ids"),
        ([5], {"logit_bias": {512: 1}}, "logit_bias: token ids"),
        ([5], {"stop_token_ids": [-1]}, "stop_token_ids: token ids"),
        ([5], {"temperature": float("nan")}, "temperature: must be a number from 0 to 100"),
        ([5], {"max_tokens": 1.5}, "max_tokens: must be an integer of at least 0"),
        ([5], {"logit_bias": {5: None}}, "logit_bias: must be a number"),
        ([5], {"stop_token_ids": [5] * 1025}, "stop_token_ids: takes at most 1024"),
        ([5], {"grammar": {"type": "object"}}, "grammar: must be a Grammar"),
        ([5], {"n": 65}, "n: must be an integer from 1 to 64"),
        ([5], {"min_tokens": 3, "max_tokens": 2}, "min_tokens: must be at most"),
    ],
)
def test_a_bad_request_names_its_field(engine, prompt, params, message):
    with pytest.raises(RequestError, match=message):
        engine.prepare("bad", [TokenData(prompt)], SamplingParams(**params))


def test_none_means_the_default_for_every_field():
    assert SamplingParams(**dict.fromkeys(vars(SamplingParams()))) == SamplingParams()


def test_offline_generation_and_chat(real_model, capsys):
    llm, params = LLM(real_model), SamplingParams(temperature=0, max_tokens=12)
    (reply,) = llm.chat([{"role": "user", "content": "What is the capital of France?"}], params)
    assert "Paris" in reply.text
    assert "1/1" in capsys.readouterr().err
    by_text, by_ids = llm.generate(
        ["Once upon a time", np.array([6403, 1980, 253, 655])], params, progress=False
    )
    assert by_text.prompt_token_ids == by_ids.prompt_token_ids
    assert by_text.text == by_ids.text != ""
    assert llm.generate([], params, progress=False) == []


def test_the_engine_runs_without_the_libraries_that_only_some_features_need(tiny_model):
    program = f"""
import sys
import radixserve.engine.scheduler.scheduler
assert "torch" not in sys.modules
sys.modules.update(dict.fromkeys(["msgspec", "llguidance", "ts", "psutil", "PIL"]))
from radixserve.engine.core.engine import Engine
from radixserve.engine.types.settings import Settings
Engine(Settings({tiny_model!r}, device="cpu", kv_cache_tokens=256))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_our_kernels_folder_does_not_hide_the_package_that_transformers_imports():
    root = Path(__file__).parents[2]
    assert not (root / "kernels" / "__init__.py").exists()
    program = "import transformers.integrations.hub_kernels"
    subprocess.run([sys.executable, "-c", program], cwd=root, check=True)
