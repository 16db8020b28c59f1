import pytest
from safetensors.torch import load_file, save_file

from radixserve.engine import StartupError
from radixserve.engine.runner.platform import choose_platform
from radixserve.engine.types.settings import Settings
from radixserve.handler.cli.model_size import ModelSize
from tests.engine.helpers import assert_logits_match, load_reference, make_engine, random_prompt
from tests.engine.models.checks import TOLERANCE, edit_config, exact_engine
from tests.engine.models.recent import ATTENTION, RECENT, save_recent_model
from tests.engine.models.test_experts import assert_always_the_same

ONE_OF_EACH_LAYER = ["qwen3_5_moe_text", "nemotron_h", "lfm2", "gpt_oss", "gemma4_text", "deepseek_v3"]


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((each, "cpu") for each in RECENT), *((each, "triton") for each in ONE_OF_EACH_LAYER)],
)
def test_logits_match_transformers_past_the_window_and_across_chunks(tmp_path, name, backend):
    engine, reference = exact_engine(save_recent_model(tmp_path, name), backend), load_reference(tmp_path)
    first = assert_logits_match(engine, reference, random_prompt(41), TOLERANCE, num_new=2)
    if backend == "cpu":
        prompt = [*first.prompt_token_ids, *first.token_ids, 3, 4, 5]
        assert assert_logits_match(engine, reference, prompt, TOLERANCE).usage.cached_tokens == 42


@pytest.mark.parametrize("name", list(ATTENTION)[:4])
def test_a_reply_depends_on_nothing_else(tmp_path, name):
    assert_always_the_same(save_recent_model(tmp_path / "model", name), tmp_path, "int4")


@pytest.mark.parametrize("name", RECENT)
def test_doctor_sizes_what_the_engine_takes(tmp_path, name):
    settings = Settings(str(save_recent_model(tmp_path, name)), device="cpu", kv_cache_tokens=512)
    engine, size = make_engine(tmp_path, kv_cache_tokens=512), ModelSize(settings)
    platform, store = choose_platform(settings, size.config), engine.runner.forward.kv_store
    kv_bytes = sum(pool.pages.nbytes for pool in store.kv_pools) + (
        store.states.drafts.nbytes if store.states else 0
    )
    assert size.kv_layout(platform).num_bytes(512) == kv_bytes
    assert size.weight_bytes(platform) == pytest.approx(engine.stats()["weight_bytes"], rel=0.03)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("nemotron_h", {"moe_latent_size": 16}),
        ("qwen3_next", {"hidden_act": "gelu"}),
        ("gpt_oss", {"swiglu_limit": 5.0}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
    ],
)
def test_a_config_value_that_is_not_followed_is_named(tmp_path, name, change):
    edit_config(save_recent_model(tmp_path, name), **change)
    with pytest.raises(StartupError, match=f"its {next(iter(change))} is"):
        make_engine(tmp_path)


def test_a_tensor_that_is_not_understood_is_named(tmp_path):
    tensors = load_file(path := save_recent_model(tmp_path, "nemotron_h") / "model.safetensors")
    save_file(tensors | {"backbone.layers.0.mixer.E": tensors["backbone.layers.0.mixer.D"].clone()}, path)
    with pytest.raises(StartupError, match=r"layers\.0\.mixer\.E"):
        make_engine(tmp_path)
