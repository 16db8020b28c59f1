"""The families with experts. Their logits are compared with transformers' in test_families.py."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from radixserve.engine import SamplingParams, StartupError
from radixserve.engine.models.loading import read_config
from radixserve.engine.types.settings import Settings
from tests.engine.helpers import (
    gpu_style_platform,
    load_reference,
    make_engine,
    random_prompt,
    run,
    triton_platform,
)
from tests.engine.models.checks import assert_chunked_and_cached_match, edit_config, exact_engine
from tests.engine.models.test_families import EXPERT_FAMILIES
from tests.engine.speculation.heads import formats
from tests.engine.test_determinism import JOBS, everything
from tests.tiny_models import save_tiny_model

SHORT_JOBS = [(prompt, SamplingParams(**vars(params) | {"max_tokens": 12})) for prompt, params in JOBS[:4]]
# Of one layer with experts, as the checkpoints on the hub have them.
PUBLISHED_NAMES = {
    "mixtral": ["block_sparse_moe.gate.weight", *(f"block_sparse_moe.experts.4.w{n}.weight" for n in "123")],
    "qwen3_moe": ["mlp.gate.weight", "mlp.experts.5.gate_proj.weight", "mlp.experts.5.down_proj.weight"],
    "granitemoe": [
        f"block_sparse_moe.{name}.weight" for name in ("router.layer", "input_linear", "output_linear")
    ],
    "glm4_moe": [
        "mlp.gate.e_score_correction_bias",
        "mlp.experts.8.up_proj.weight",
        "mlp.shared_experts.up_proj.weight",
    ],
}


@pytest.fixture(scope="module", params=EXPERT_FAMILIES)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param, numbered=False)
    return save_tiny_model(folder, request.param, **EXPERT_FAMILIES[request.param])


def test_the_tiny_checkpoints_have_the_published_names(model):
    names = {name.split(".", 3)[-1] for name in load_file(model / "model.safetensors")}
    assert names >= set(PUBLISHED_NAMES[model.name])


def test_a_checkpoint_saved_as_transformers_holds_it_in_memory(model, tmp_path):
    reference = load_reference(model)
    save_tiny_model(tmp_path, model.name, **EXPERT_FAMILIES[model.name])
    reference.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert_chunked_and_cached_match(exact_engine(tmp_path), reference)


@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_a_reply_is_the_same_alone_in_a_crowd_chunked_cached_padded_and_drafted(
    model, tmp_path, quantization
):
    assert_always_the_same(model, tmp_path, quantization)


def test_dense_granites_reply_is_too(tmp_path):
    multipliers = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
    model = save_tiny_model(tmp_path / "granite", "granite", logits_scaling=2.0, **multipliers)
    assert_always_the_same(model, tmp_path, "none")


def assert_always_the_same(model, tmp_path, quantization):
    def start(*platform, **settings):
        return make_engine(model, *platform, quantization=quantization, kv_cache_tokens=1024, **settings)

    engine = start(prefix_cache=False)
    alone = everything(run(engine, [job])[0] for job in SHORT_JOBS)
    engine = start(max_batch_tokens=13)
    assert everything(run(engine, SHORT_JOBS)) == alone
    cached = run(engine, SHORT_JOBS)
    assert everything(cached) == alone
    assert cached[0].usage.cached_tokens == len(SHORT_JOBS[0][0]) - 1

    engine = start(gpu_style_platform())
    assert everything(run(engine, SHORT_JOBS)) == alone
    assert len(engine.runner.forward.graphs) > 0

    head = {"method": "eagle", "model": formats.save(tmp_path, *formats.eagle3())}
    for speculative in (head, {"method": "draft", "model": str(model)}):
        drafted = run(start(speculative={**speculative, "adaptive": False}), SHORT_JOBS)
        assert everything(drafted) == alone
    assert drafted[0].usage.accepted_draft_tokens > 0


def test_on_the_triton_kernels_padding_and_a_crowd_change_nothing(tmp_path, ordered_dots):
    save_tiny_model(tmp_path, "granitemoe", num_hidden_layers=1, **EXPERT_FAMILIES["granitemoe"])
    jobs = [(random_prompt(3 + i, i), SamplingParams(max_tokens=2, seed=i, logprobs=1)) for i in range(3)]
    engine = make_engine(tmp_path, triton_platform(), prefix_cache=False)
    alone = everything(run(engine, [job])[0] for job in jobs)
    engine = make_engine(tmp_path, triton_platform(overlap=True, capture=lambda forward: forward))
    assert everything(run(engine, jobs)) == alone


def test_a_float32_router_does_not_widen_the_model(tmp_path):
    tensors = load_file(
        path := save_tiny_model(tmp_path, "glm4_moe", **EXPERT_FAMILIES["glm4_moe"]) / "model.safetensors"
    )
    save_file(
        {name: each.float() if ".gate." in name else each.clone() for name, each in tensors.items()}, path
    )
    assert read_config(tmp_path, Settings(str(tmp_path))).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_experts_per_tok": 7}, "choose 7 of 6 experts"),
        ({"num_experts_per_tok": 0}, "choose 0 of 6 experts"),
        ({"n_group": 2}, "keeps 2 of 2 groups of its 9 experts"),
        ({"topk_group": 4}, "keeps 4 of 3 groups"),
        ({"n_routed_experts": 12}, r"no tensor model\.layers\.1\.mlp\.experts\.9\.gate_proj"),
    ],
)
def test_a_config_that_cannot_be_followed_says_why(tmp_path, change, message):
    edit_config(save_tiny_model(tmp_path, "glm4_moe", **EXPERT_FAMILIES["glm4_moe"]), **change)
    with pytest.raises(StartupError, match=message):
        make_engine(tmp_path)
