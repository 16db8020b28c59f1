import json
from pydoc_data.topics import topics

import pytest
import torch

from radixserve.engine import StartupError
from tests.conftest import INTERPRETED
from tests.engine.helpers import (
    assert_logits_match,
    generate,
    load_reference,
    make_engine,
    random_prompt,
    record_logits,
    reference_logits,
    triton_platform,
)
from tests.tiny_models import save_tiny_model

TINY_TOLERANCE = 1e-4
REAL_TOLERANCE = 1e-3
SCALED = {"rope_theta": 10_000.0, "factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "tied": {"tie_word_embeddings": True},
    "sharded-float16": {"max_shard_size": "40KB", "dtype": torch.float16},
    "float32-with-biases": {"dtype": torch.float32, "attention_bias": True},
    "odd-shapes": {"hidden_size": 72, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 80},
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 4.0}},
    "yarn-rope": {"rope_parameters": {"rope_type": "yarn", **SCALED}, "max_position_embeddings": 128},
    "llama3-rope": {
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
    },
}


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow_in_interpreter(but=["odd-shapes", "with-biases"])
def test_tiny_logits_match_transformers(tmp_path, variant, backend):
    save_tiny_model(tmp_path, **VARIANTS[variant])
    platform = triton_platform(max_batch_tokens=24) if backend == "triton" else None
    engine = make_engine(tmp_path, platform, kv_dtype="float32", max_batch_tokens=24)
    assert_logits_match(engine, load_reference(tmp_path), random_prompt(41), TINY_TOLERANCE, num_new=2)


@pytest.fixture
def divergence(real_model):
    def divergence(**settings):
        engine = make_engine(real_model, kv_cache_tokens=1024, **settings)
        rows = record_logits(engine)
        completion = generate(
            engine, " ".join(topics["execmodel"].split())[:2000], max_tokens=1, prompt_logprobs=0
        )
        expected = reference_logits(reference, completion.prompt_token_ids[:-1]).log_softmax(1)
        ours = torch.stack(rows[: len(expected)]).log_softmax(1)
        return torch.kl_div(ours, expected, log_target=True).sum(1).mean()

    reference = load_reference(real_model)
    return divergence


def test_int16_is_closer_to_transformers_than_float32_with_its_float16_kv(divergence):
    assert divergence(dtype="int16") < divergence(dtype="float32") < 1e-6


def test_int8_activations_add_less_error_than_int8_weights_have(divergence):
    assert (
        divergence(dtype="int8", quantization="int8")
        < 2 * divergence(dtype="int16", quantization="int8")
        < 0.004
    )


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.slow_in_interpreter
def test_real_logits_match_transformers(real_model, backend, monkeypatch):
    # The warm-up would take the interpreter as long again as the test.
    monkeypatch.setattr("radixserve.engine.core.engine_core.EngineCore.probe", lambda self: None)
    platform = triton_platform(deterministic=False) if backend == "triton" else None
    engine = make_engine(real_model, platform, dtype="float32", kv_dtype="float32", kv_cache_tokens=256)
    prompt = "The capital of France is Paris, and the capital of Italy is"
    num_new = 1 if backend == "triton" and INTERPRETED else 2  # the tiny models cover its decode steps
    completion = assert_logits_match(engine, load_reference(real_model), prompt, REAL_TOLERANCE, num_new)
    assert completion.text.startswith(" Rome")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert", "architectures": ["BertModel"]}, "unsupported model"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "its quant_method is 'bitsandbytes'"),
        ({"intermediate_size": 96}, r"gate_proj.weight has shape \(112, 64\); the config needs \(96, 64\)"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
    ],
)
def test_a_model_that_cannot_be_served_says_why(tmp_path, change, message):
    config = save_tiny_model(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(StartupError, match=message):
        make_engine(tmp_path)


def test_missing_or_truncated_files_are_named(tmp_path):
    with pytest.raises(StartupError, match="no such folder"):
        make_engine(tmp_path / "absent")
    weights = save_tiny_model(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"can't read .*model.safetensors"):
        make_engine(tmp_path)
    weights.unlink()
    with pytest.raises(StartupError, match=r"lacks model\.safetensors"):
        make_engine(tmp_path)
