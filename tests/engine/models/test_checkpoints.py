"""A checkpoint that transformers loads, loads here, and nothing in it that changes a result is ignored."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from radixserve.engine import StartupError
from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.weights import FolderWeights
from tests.engine.helpers import assert_logits_match, load_reference, make_engine, random_prompt
from tests.engine.models.checks import TOLERANCE, assert_chunked_and_cached_match, edit_config, exact_engine
from tests.engine.models.test_families import FAMILIES, MIXED
from tests.tiny_models import save_tiny_model, save_tiny_vision_model


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: each.clone() for name, each in load_file(path).items()}), path, {"format": "pt"})


def add_tensors(folder, *names):
    edit_tensors(folder, lambda tensors: tensors | {name: torch.ones(64) for name in names})


def assert_matches_transformers(folder):
    assert_chunked_and_cached_match(exact_engine(folder), load_reference(folder))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.1.self_attn.inner_attn_ln.weight"),  # BitNet's
        ("llama", "model.layers.0.self_attn.q_norm.weight"),
        ("llama", "model.layers.0.mlp.up_proj.weight_scale"),
        ("llama", "model.layers.0.mlp.up_proj.bias"),
        ("llama", "model.norm.bias"),
        ("llama", "lm_head.bias"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.5.w1.weight"),
        ("olmo2", "model.layers.1.mlp.ffn_layernorm.weight"),  # on transformers' code
    ],
)
def test_a_tensor_that_the_model_has_no_use_for_is_refused_by_name(tmp_path, family, name):
    add_tensors(save_tiny_model(tmp_path, family, **FAMILIES.get(family, {})), name)
    with pytest.raises(StartupError, match=f"tensors that {family} has no use for: {name}$"):
        make_engine(tmp_path)


def test_so_is_one_in_the_language_model_of_a_vision_model(tmp_path):
    add_tensors(save_tiny_vision_model(tmp_path, "idefics3"), "model.text_model.layers.0.mlp.gain")
    with pytest.raises(StartupError, match=r"no use for: model\.layers\.0\.mlp\.gain$"):
        make_engine(tmp_path)


@pytest.mark.parametrize("family", ["llama", "glm4_moe", "olmo2"])
def test_leftovers_that_change_nothing_still_load(tmp_path, family, caplog):
    save_tiny_model(tmp_path, family, **FAMILIES.get(family, {}))
    buffers = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.rotary_emb.inv_freq"]
    add_tensors(tmp_path, *buffers, "mtp.fc.weight", "model.layers.2.eh_proj.weight", "v_head.summary.weight")
    (tmp_path / "adapter_model.safetensors").touch()
    assert_matches_transformers(tmp_path)
    warned = "Only the config's 2 layers are run, and not model.layers.2.eh_proj.weight" in caplog.text
    assert warned == (family != "glm4_moe")  # whose config declares that layer, for multi-token prediction
    assert "is not applied: merge it" in caplog.text


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: [name.replace("model.embed_tokens", "lm_head")],
        lambda name: {name, name.replace("model.embed_tokens", "lm_head")},
        lambda name: [name.removeprefix("model.")],
    ],
    ids=["only as the head", "twice", "in a bare model"],
)
def test_tied_weights_however_they_are_stored(tmp_path, rename):
    save_tiny_model(tmp_path, tie_word_embeddings=True)
    edit_tensors(
        tmp_path, lambda tensors: {new: t.clone() for name, t in tensors.items() for new in rename(name)}
    )
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("shards_remain", [True, False])
def test_a_single_file_wins_over_the_index_of_an_earlier_save(tmp_path, shards_remain):
    earlier = save_tiny_model(tmp_path / "earlier", max_shard_size="60KB", seed=1)
    folder = save_tiny_model(tmp_path / "model")
    for path in earlier.glob("model*" if shards_remain else "*.index.json"):
        path.rename(folder / path.name)
    assert_matches_transformers(folder)


@pytest.mark.parametrize("index", [{}, {"weight_map": ["a"]}, {"weight_map": {"a": 1}}], ids=str)
def test_an_index_that_names_no_files_is_refused(tmp_path, index):
    (save_tiny_model(tmp_path, max_shard_size="60KB") / "model.safetensors.index.json").write_text(
        json.dumps(index)
    )
    with pytest.raises(StartupError, match=r"index\.json must have a weight_map"):
        make_engine(tmp_path)


@pytest.mark.parametrize(
    ("family", "foreign"),
    [
        ("llama", {"partial_rotary_factor": 0.5}),
        ("qwen3", {"partial_rotary_factor": 0.5}),
        ("mistral", {"query_pre_attn_scalar": 4, "final_logit_softcapping": 1.0}),
        ("llama", {"hidden_activation": "gelu_pytorch_tanh", "residual_multiplier": 0.5}),
        ("phi3", MIXED),
        ("mixtral", MIXED),
    ],
    ids=str,
)
def test_another_familys_config_keys_mean_what_they_do_to_transformers(tmp_path, family, foreign):
    edit_config(save_tiny_model(tmp_path, family, **FAMILIES[family]), **foreign)
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "olmo2"])
@pytest.mark.parametrize("stated_length", [32, 40, 128])
def test_yarn_gives_its_longer_context_whatever_length_the_config_states(tmp_path, family, stated_length):
    save_tiny_model(tmp_path, family, max_position_embeddings=stated_length, **FAMILIES.get(family, {}))
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    edit_config(tmp_path, ["rope_parameters"], rope_theta=1e4, rope_scaling=yarn)
    engine = exact_engine(tmp_path)
    assert engine.max_model_len == 128
    assert_logits_match(engine, load_reference(tmp_path), random_prompt(100), TOLERANCE, num_new=1)
    with pytest.raises(StartupError, match="limit is 128, not 129"):
        ModelConfig.read(tmp_path).context_length(129)


def test_linear_scaling_allows_its_longer_context_when_asked(tmp_path):
    linear = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
    save_tiny_model(tmp_path, max_position_embeddings=32, rope_parameters=linear)
    assert exact_engine(tmp_path).max_model_len == 32
    engine = exact_engine(tmp_path, max_model_len=128)
    assert_logits_match(engine, load_reference(tmp_path), random_prompt(100), TOLERANCE, num_new=1)


@pytest.mark.parametrize(
    "overrides", [{"intermediate_size": 32}, {"skip": ["mlp"]}, {"rms_norm_eps": 0.1}], ids=str
)
def test_a_config_that_differs_by_layer_is_refused_by_name(tmp_path, overrides):
    edit_config(save_tiny_model(tmp_path), per_layer_config={"1": overrides})
    with pytest.raises(
        StartupError, match=f"per_layer_config sets {next(iter(overrides))} for single layers"
    ):
        make_engine(tmp_path)


@pytest.mark.parametrize("overrides", [{}, {"1": {"intermediate_size": 112, "skip": []}}], ids=len)
def test_one_whose_layers_turn_out_alike_is_served(tmp_path, overrides):
    edit_config(save_tiny_model(tmp_path), per_layer_config=overrides)
    assert_matches_transformers(tmp_path)


def test_the_vocabularys_tables_are_read_before_any_layer_takes_memory(tmp_path, monkeypatch):
    names, read = [], FolderWeights.read_matrices
    monkeypatch.setattr(
        FolderWeights,
        "read_matrices",
        lambda self, shapes, *rest: names.extend(shapes) or read(self, shapes, *rest),
    )
    make_engine(save_tiny_model(tmp_path, "llama", tie_word_embeddings=False))
    assert names[:2] == ["model.embed_tokens.weight", "lm_head.weight"]
