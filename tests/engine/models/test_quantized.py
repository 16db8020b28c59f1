import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from radixserve.engine import StartupError
from radixserve.engine.models.quantized.rounding import rounded
from radixserve.kernels.testing.reference import dequantized
from tests.engine.helpers import assert_logits_match, generate, load_reference, make_engine, random_prompt
from tests.engine.models.checks import edit_config, exact_engine
from tests.engine.models.encoders import save_model
from tests.engine.models.quantized_folders import SIZES, awq, compress, fp8, gptq
from tests.engine.models.recent import RECENT, save_recent_model
from tests.engine.models.test_families import FAMILIES
from tests.tiny_models import save_tiny_model

WRITERS = {
    "AWQ": awq,
    "GPTQ": gptq,
    "GPTQ in order of activation": partial(gptq, desc_act=True, sym=True),
    "GPTQ of 3 bits": partial(gptq, bits=3),
    "GPTQ of 8 bits by channel, version 2": partial(gptq, bits=8, group_size=-1, checkpoint_format="gptq_v2"),
    "FP8 by block": partial(fp8, block=[128, 128]),
    "FP8 by matrix": fp8,
    **{name: partial(compress, preset=name, group_size=64) for name in ("W4A16", "W4A16_ASYM")},
    **{name: partial(compress, preset=name) for name in ("W8A8", "FP8", "FP8_DYNAMIC", "NVFP4", "MXFP4A16")},
    "FP8_BLOCK": partial(compress, preset="FP8_BLOCK", block_structure=[32, 64]),
}
TOLERANCE = 5e-3  # of logits of 5 or so, since activations are rounded to 16 bits


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("original"), "qwen2", **SIZES)


def quantize(original, folder, writer):
    """transformers' model with the values that the folder then has."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    reference = load_reference(original)
    assert not reference.load_state_dict(writer(original, folder), strict=False).unexpected_keys
    return reference


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "cpu") for name in WRITERS), ("GPTQ in order of activation", "triton")]
)
def test_a_folder_gives_the_logits_of_its_values_in_about_its_size(original, tmp_path, name, backend):
    reference, engine = (
        quantize(original, tmp_path, WRITERS[name]),
        exact_engine(tmp_path, backend, dtype="float32"),
    )
    assert_logits_match(engine, reference, random_prompt(30), TOLERANCE, num_new=2)
    assert engine.stats()["weight_bytes"] < 1.05 * (tmp_path / "model.safetensors").stat().st_size


def test_autogptqs_biases_of_zeros_are_passed_over_and_its_scales_set_no_type(tmp_path):
    original = save_tiny_model(tmp_path / "original", **SIZES | {"dtype": torch.bfloat16})
    reference, path = quantize(original, tmp_path / "gptq", gptq), tmp_path / "gptq" / "model.safetensors"
    tensors = load_file(path)
    biases = {
        name.replace("scales", "bias"): torch.zeros(each.shape[1])
        for name, each in tensors.items()
        if "scales" in name
    }
    save_file(tensors | biases, path)
    engine = exact_engine(path.parent, dtype="float32")
    assert_logits_match(engine, reference, random_prompt(30), TOLERANCE, num_new=1)
    assert engine.runner.forward.model.config.dtype == torch.bfloat16
    save_file(tensors | {name: each + 1 for name, each in biases.items()}, path)
    with pytest.raises(StartupError, match=r"no use for: .*gate_proj\.bias"):
        make_engine(path.parent)


def test_the_setting_rounds_only_what_is_stored_as_floats(original, tmp_path):
    quantize(original, tmp_path, awq)
    engines = (make_engine(tmp_path, quantization=each) for each in ("int8", "int4"))  # whose tables are int8
    first, second = (generate(engine, random_prompt(20), logprobs=1).choices for engine in engines)
    assert first == second


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"quant_method": "hqq"}, "its quant_method is 'hqq'"),
        ({"quant_method": "awq", "version": "gemv"}, "its awq version is 'gemv'"),
        ({"quant_method": "awq", "zero_point": False}, "its awq zero_point is False"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "its gptq checkpoint_format is 'marlin'"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "format is 'marlin-24'"),
        (
            {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"u": {}}}},
            "transform_config",
        ),
        (
            {"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}},
            "'sparse-bitmask'",
        ),
    ],
)
def test_a_kind_that_we_lack_is_refused_by_name(original, tmp_path, config, reason):
    edit_config(shutil.copytree(original, tmp_path / "model"), quantization_config=config)
    with pytest.raises(StartupError, match=reason):
        make_engine(tmp_path / "model")


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("qzeros", lambda each: each[:1]),
        ("qweight", lambda each: each[:-1]),
        ("g_idx", lambda each: each * 5),
    ],
)
def test_tensors_that_do_not_fit_each_other_are_named(original, tmp_path, key, damage):
    quantize(original, tmp_path, gptq)
    tensors, module = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.down_proj"
    save_file(
        tensors | {f"{module}.{key}": damage(tensors[f"{module}.{key}"])}, tmp_path / "model.safetensors"
    )
    with pytest.raises(StartupError, match=module):
        make_engine(tmp_path)


@pytest.mark.parametrize(("family", "kind"), [("bert", "AutoModel"), ("t5", "AutoModelForSeq2SeqLM")])
def test_int4_k_rounds_models_with_encoders(tmp_path, family, kind):
    save_model(tmp_path, family, kind, hidden_size=96)
    sizes = [make_engine(tmp_path, quantization=each).stats()["weight_bytes"] for each in ("int4_k", "none")]
    assert sizes[0] < sizes[1]


def test_int4_k_has_less_error_than_int4_and_takes_any_group():
    weight = torch.randn(64, 608) * torch.logspace(-4, 1, 64)[:, None]
    weight[0], weight[1, :32] = 0, 0.25
    error, plain_error = (
        ((each - weight).norm(dim=1) / weight.norm(dim=1))[1:]
        for each in (rounded(weight, 4).float(), dequantized(weight, "int4"))
    )
    assert error.mean() < 0.9 * plain_error.mean()
    assert error.max() < 0.09
    assert not rounded(weight, 4).float()[0].any()


@pytest.mark.parametrize("name", [*FAMILIES, *RECENT])
def test_int4_k_rounds_every_family(tmp_path, name):
    model = (
        save_recent_model(tmp_path, name)
        if name in RECENT
        else save_tiny_model(tmp_path, name, **FAMILIES[name])
    )
    engines = [make_engine(model, quantization=each, kv_cache_tokens=256) for each in ("none", "int4_k")]
    exact, rough = (
        torch.tensor(
            [
                each.logprob
                for each in generate(
                    engine, random_prompt(60), max_tokens=1, prompt_logprobs=0
                ).prompt_logprobs[1:]
            ]
        )
        for engine in engines
    )
    assert (exact - rough).abs().mean() < 0.4 * exact.std()
    assert (
        name == "granitemoehybrid" or engines[1].stats()["weight_bytes"] < engines[0].stats()["weight_bytes"]
    )


@pytest.mark.parametrize("family", ["llama", "olmo2"])
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickled_checkpoint_loads(tmp_path, family, is_zip):
    expected = generate(make_engine(save_tiny_model(tmp_path, family)), random_prompt(9), logprobs=1).choices
    tensors = load_file(tmp_path / "model.safetensors")
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    (tmp_path / "model.safetensors").unlink()
    assert generate(make_engine(tmp_path), random_prompt(9), logprobs=1).choices == expected


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_that_is_cut_short_or_holds_code_is_refused(tmp_path):
    (save_tiny_model(tmp_path) / "model.safetensors").unlink()
    torch.save({"lm_head.weight": _Trap(tmp_path / "ran")}, path := tmp_path / "pytorch_model.bin")
    for content in (path.read_bytes(), path.read_bytes()[:100]):
        path.write_bytes(content)
        with pytest.raises(StartupError, match=r"pytorch_model\.bin: it is damaged, or holds more"):
            make_engine(tmp_path)
    assert not (tmp_path / "ran").exists()
