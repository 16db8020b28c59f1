import logging

import pytest
from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP

from radixserve.engine import SamplingParams, StartupError
from radixserve.engine.models.checkpoint import model_files
from tests.engine.helpers import (
    assert_logits_match,
    generate,
    gpu_style_platform,
    load_reference,
    make_engine,
    random_prompt,
    run,
)
from tests.engine.models.checks import assert_chunked_and_cached_match, edit_config, exact_engine
from tests.tiny_models import save_tiny_model

MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {"ffn_dim": 112, "word_embed_proj_dim": 32},
    "olmo2": {},
    "cohere2": MIXED,
    "phimoe": {"num_local_experts": 4, "sliding_window": 20},  # its window shows only in its mask
    "llama": {"mlp_bias": True},
}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
EXPERTS = {"head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 1}
REFUSED = {
    "mamba": ({}, "recurrent or convolution layers"),
    "lfm2_moe": ({"layer_types": ["conv", "full_attention"], "num_dense_layers": 2}, "it has conv layers"),
    "bloom": ({}, "outside transformers' attention interface"),
    "falcon": ({"alibi": True}, "uses ALiBi"),
    "gpt_oss": (EXPERTS | {"mlp_bias": True}, "uses sinks"),
    "deepseek_v3": (
        {"num_key_value_heads": 4, "hidden_act": "gelu", **LATENT},
        r"heads differ in size \(24 and 16\)",
    ),
    "bert": ({}, "neither fully causal nor"),
}
OWN_CODE = """
from transformers import Olmo2Config, Olmo2ForCausalLM

class OwnConfig(Olmo2Config):
    model_type = "own"

class OwnForCausalLM(Olmo2ForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize(
    ("model_type", "backend"),
    [*((each, "cpu") for each in MODELS), ("gpt2", "triton"), ("phimoe", "triton")],
)
@pytest.mark.slow_in_interpreter(but=["phimoe"])
def test_logits_match_transformers(tmp_path, model_type, backend, caplog):
    with caplog.at_level(logging.INFO):
        engine = exact_engine(save_tiny_model(tmp_path, model_type, **MODELS[model_type]), backend)
    assert f"{model_type} runs on transformers' modelling code" in caplog.text
    assert_chunked_and_cached_match(engine, load_reference(tmp_path))


def test_real_gpt2_matches_transformers():
    model = "openai-community/gpt2"
    prompt = "The capital of France is Paris. The capital of Italy is"
    completion = assert_logits_match(exact_engine(model), load_reference(model), prompt, 2e-3)
    assert completion.text.startswith(" Rome")


@pytest.mark.parametrize("speculative", [{}, {"method": "lookahead", "adaptive": False}])
def test_a_batch_gives_what_each_request_gives_alone(tmp_path, speculative):
    save_tiny_model(tmp_path, "cohere2", **MIXED)
    alone = make_engine(tmp_path, kv_cache_tokens=512)
    together = make_engine(tmp_path, gpu_style_platform(), kv_cache_tokens=512, speculative=speculative)
    prompts = [random_prompt(length, seed=length) for length in (3, 30, 70)]
    completions = run(together, [(each, SamplingParams(temperature=0, max_tokens=12)) for each in prompts])
    assert [each.token_ids for each in completions] == [generate(alone, each).token_ids for each in prompts]
    assert together.runner.forward.graphs is None


@pytest.mark.parametrize("model_type", REFUSED)
def test_what_cannot_be_served_says_why(tmp_path, model_type):
    config, reason = REFUSED[model_type]
    with pytest.raises(StartupError, match=reason):
        make_engine(save_tiny_model(tmp_path, model_type, **config))


def test_a_model_that_mixes_tokens_outside_attention_is_refused(tmp_path, monkeypatch):
    forward = Olmo2MLP.forward
    monkeypatch.setattr(Olmo2MLP, "forward", lambda self, x: forward(self, x).cumsum(1))
    with pytest.raises(StartupError, match="logits are off by"):
        make_engine(save_tiny_model(tmp_path, "olmo2"))


def test_quantization_and_missing_tensors_are_refused(tmp_path):
    with pytest.raises(StartupError, match="setting quantization: needs the built-in decoder"):
        make_engine(save_tiny_model(tmp_path, "olmo2"), quantization="int8")
    edit_config(tmp_path, num_hidden_layers=3)
    with pytest.raises(StartupError, match=r"has no tensor model\.layers\.2"):
        make_engine(tmp_path)


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    folder, marker = tmp_path / "model", tmp_path / "ran"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    reference = load_reference(save_tiny_model(folder, "olmo2"))
    (folder / "own.py").write_text(f"{OWN_CODE}\nopen({str(marker)!r}, 'w').close()\n")
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_config(folder, model_type="own", auto_map=auto_map)
    with pytest.raises(StartupError, match="set trust_remote_code"):
        make_engine(folder)
    assert not marker.exists()
    assert set(model_files(folder, trust_remote_code=True)) - set(model_files(folder)) == {folder / "own.py"}
    assert_chunked_and_cached_match(exact_engine(folder, trust_remote_code=True), reference)
    assert marker.exists()
