import logging

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from radixserve.engine import RequestError, SamplingParams
from radixserve.engine.models.decoder import Decoder
from radixserve.engine.multimodal.source import ModelSource
from radixserve.engine.types.settings import Settings
from radixserve.kernels.triton.backend import TritonBackend
from tests.engine.helpers import assert_logits_match, load_reference, make_engine, random_prompt, submit
from tests.engine.models.checks import TOLERANCE, assert_chunked_and_cached_match, edit_config, exact_engine
from tests.tiny_models import save_tiny_model, save_tiny_vision_model

MIXED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, **MIXED}
GRANITE = {
    "embedding_multiplier": 3.0,
    "logits_scaling": 4.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 40}
EXPERT_FAMILIES = {
    "mixtral": {"num_local_experts": 5, "sliding_window": 12},
    "qwen3_moe": {"num_experts": 6, "head_dim": 32, "mlp_only_layers": [1], **EXPERTS},
    "granitemoe": {"num_local_experts": 6, "num_experts_per_tok": 4, "tie_word_embeddings": True, **GRANITE},
    "glm4_moe": {
        "n_routed_experts": 9,
        "n_group": 3,
        "topk_group": 2,
        "n_shared_experts": 2,
        "routed_scaling_factor": 1.5,
        "use_qk_norm": True,
        "attention_bias": True,
        "head_dim": 24,
        **EXPERTS,
    },
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 12},
    "qwen2": {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True, "dtype": torch.float16},
    "phi3": {"sliding_window": 12, "partial_rotary_factor": 0.75, "dtype": torch.float32},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **GEMMA},
    "gemma3_text": GEMMA,
    "granite": {"attention_bias": True, **GRANITE},
    **EXPERT_FAMILIES,
}
LONGROPE = {
    "rope_theta": 10_000.0,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 64,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 2.5],
        "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
    },
}
LLAMA3_SCALING = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Published configs predate `rope_parameters` and `layer_types`, and say the same things in these words.
PUBLISHED = {
    "llama-2": ("llama", {"num_key_value_heads": 4}, {"rope_scaling": None, "pretraining_tp": 1}),
    "llama-3.1": (
        "llama",
        {},
        {
            "rope_theta": 500_000.0,
            "eos_token_id": [2, 7],
            "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 64, **LLAMA3_SCALING},
        },
    ),
    "mistral-0.3": ("mistral", {}, {"rope_theta": 1e6, "sliding_window": None}),
    "qwen-2.5": ("qwen2", {}, {"rope_theta": 1e6, "sliding_window": 12, "max_window_layers": 1}),
    "qwen-2.5-yarn": (
        "qwen2",
        {},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}},
    ),
    "phi-3-longrope": ("phi3", {}, {"sliding_window": 262_144, **LONGROPE}),
    "gemma-2": ("gemma2", GEMMA, {"hidden_act": "gelu_pytorch_tanh", "cache_implementation": "hybrid"}),
    "gemma-3": (
        "gemma3_text",
        GEMMA,
        {
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e3,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "sliding_window_pattern": 2,
            "attn_logit_softcapping": 2.0,  # which Gemma 3 doesn't apply
        },
    ),
}


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow_in_interpreter(but=["gemma2", "qwen3_moe"])
def test_logits_match_transformers(tmp_path, family, backend):
    engine = exact_engine(save_tiny_model(tmp_path, family, **FAMILIES[family]), backend)
    assert isinstance(engine.runner.forward.model, Decoder)
    assert_chunked_and_cached_match(engine, load_reference(tmp_path))


@pytest.mark.parametrize("name", PUBLISHED)
def test_configs_as_published_match_transformers(tmp_path, name):
    family, shape, published = PUBLISHED[name]
    edit_config(save_tiny_model(tmp_path, family, **shape), ("rope_parameters", "layer_types"), **published)
    assert_chunked_and_cached_match(exact_engine(tmp_path), load_reference(tmp_path))


def test_longrope_keeps_to_its_short_context_unless_asked(tmp_path):
    edit_config(save_tiny_model(tmp_path, "phi3"), ["rope_parameters"], **LONGROPE)
    assert exact_engine(tmp_path).max_model_len == 64
    engine = exact_engine(tmp_path, max_model_len=256)
    assert_logits_match(engine, load_reference(tmp_path), random_prompt(80), TOLERANCE)


def test_multimodal_gemma3_serves_its_text_model(tmp_path):
    engine = exact_engine(save_tiny_vision_model(tmp_path, "gemma3", **GEMMA | {"model_type": "gemma3_text"}))
    reference = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    assert_chunked_and_cached_match(engine, reference)
    with pytest.raises(RequestError, match="text only"):
        engine.tokenizer.render_chat([{"role": "user", "content": [{"type": "image", "image": b""}]}])


def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(tmp_path):
    reference = load_reference(save_tiny_model(tmp_path))
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_chunked_and_cached_match(exact_engine(tmp_path), reference)


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_long_generation_holds_few_windowed_pages(tmp_path, family):
    engine = make_engine(save_tiny_model(tmp_path, family, **FAMILIES[family]), kv_cache_tokens=2048)
    submit(engine, random_prompt(8), SamplingParams(max_tokens=600, ignore_eos=True))
    most_held = {}
    while engine.has_work:
        engine.step()
        for pool in engine.stats()["kv"]["pools"]:
            held = pool["total_pages"] - pool["free_pages"]
            most_held[pool["window"]] = max(held, most_held.get(pool["window"], 0))
    assert most_held[12] <= 8  # the window and the margin for rollbacks, and the prompt's page
    assert most_held.get(None) == (38 if family == "gemma3_text" else None)


def test_the_dtype_follows_the_tensors_and_rounding_is_never_silent(tmp_path, caplog):
    edit_config(save_tiny_model(tmp_path, dtype=torch.float16), dtype="bfloat16")
    assert ModelSource(Settings(str(tmp_path))).config.dtype == torch.float16

    tensors = load_file(tmp_path / "model.safetensors")
    for name, expected in (("model.norm.weight", torch.float16), ("lm_head.weight", torch.float32)):
        tensors[name] = tensors[name].bfloat16()
        save_file(tensors, tmp_path / "other.safetensors")
        (tmp_path / "other.safetensors").replace(tmp_path / "model.safetensors")
        assert ModelSource(Settings(str(tmp_path))).config.dtype == expected

    with caplog.at_level(logging.WARNING):
        ModelSource(Settings(str(tmp_path))).load(TritonBackend(torch.device("cpu"), torch.float16, False))
    assert "rounds torch.float32 weights to torch.float16" in caplog.text
