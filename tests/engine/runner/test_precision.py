"""What `dtype=auto` and `kv_dtype=auto` choose on CPU."""

import importlib

import pytest
import torch

from radixserve.engine.models.config import ModelConfig
from radixserve.engine.runner.platform import choose_platform
from radixserve.engine.runner.precision import FOLDER_MARKER
from radixserve.engine.types.settings import parse_settings
from radixserve.kernels.cpu import compiler
from tests.engine.helpers import generate, make_engine, random_prompt
from tests.engine.models.recent import HYBRIDS
from tests.tiny_models import save_tiny_model

INT16, FLOAT32 = ("int16", "int16"), ("float32", "float16")


@pytest.fixture
def pretend(monkeypatch):
    """Only the choice sees this processor. Kernels are still compiled for the real one."""

    def pretend(name, *features):
        monkeypatch.setattr(compiler, "CPU_NAME", name)
        monkeypatch.setattr(compiler, "CPU_FEATURES", {"avx2", "fma", "f16c", *features})

    importlib.import_module("radixserve.kernels.cpu.backend")  # which must read the real features
    return pretend


def choice(model, **settings):
    platform = choose_platform(
        parse_settings({"model": model, "device": "cpu", **settings}), ModelConfig.read(model)
    )
    return platform.backend.precision, platform.kv_dtype


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        (("znver3",), INT16),
        (("icelake-server", "avx512f", "avx512vnni"), INT16),
        (("znver2",), FLOAT32),
        (("skylake-avx512", "avx512f"), FLOAT32),
    ],
)
def test_the_processor_decides(tmp_path, pretend, processor, expected):
    pretend(*processor)
    assert choice(save_tiny_model(tmp_path, hidden_size=256)) == expected


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        ({"hidden_size": 128}, {}, FLOAT32),
        ({"hidden_size": 1088}, {}, FLOAT32),
        ({"dtype": torch.float32}, {}, FLOAT32),
        ({}, {"dtype": "float32"}, FLOAT32),
        ({}, {"quantization": "int8"}, FLOAT32),
        ({"model_type": "lfm2", **HYBRIDS["lfm2"]}, {}, FLOAT32),
        ({}, {"kv_dtype": "float16"}, FLOAT32),
        ({}, {"dtype": "int16", "kv_dtype": "int8"}, ("int16", "int8")),
    ],
)
def test_the_model_and_the_settings_come_first(tmp_path, pretend, config, settings, expected):
    pretend("znver3")
    assert choice(save_tiny_model(tmp_path, **{"hidden_size": 256} | config), **settings) == expected


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        ({}, {}, ("int8", "int16")),
        ({}, {"quantization": "int4"}, INT16),
        ({}, {"dtype": "int16"}, INT16),
        ({"hidden_size": 128}, {}, FLOAT32),
        ({"model_type": "lfm2", **HYBRIDS["lfm2"]}, {}, INT16),
    ],
)
def test_vnni_multiplies_int8_weights_in_int8(tmp_path, pretend, config, settings, expected):
    pretend("icelake-server", "avx512f", "avx512vnni")
    model = save_tiny_model(tmp_path, **{"hidden_size": 256} | config)
    assert choice(model, **{"quantization": "int8"} | settings) == expected


def test_float32_kv_keeps_float32_products_on_any_processor(tmp_path, pretend):
    pretend("icelake-server", "avx512f", "avx512vnni")
    assert choice(save_tiny_model(tmp_path, hidden_size=256), kv_dtype="float32") == ("float32", "float32")


@pytest.mark.parametrize(("is_released", "expected"), [(False, INT16), (True, FLOAT32)])
def test_the_default_restores_a_disk_cache_of_any_release(tmp_path, pretend, is_released, expected):
    pretend("znver3")
    model, offload = save_tiny_model(tmp_path / "model", hidden_size=256), {"disk_path": str(tmp_path / "kv")}

    def serve(dtype):
        engine = make_engine(model, dtype=dtype, offload=offload)
        completion = generate(engine, random_prompt(50))
        engine.connector.flush()
        return completion

    first = serve("float32" if is_released else "auto")
    if is_released:
        (marker,) = tmp_path.glob(f"kv/v1/*/{FOLDER_MARKER}")
        marker.unlink()
    assert choice(model, offload=offload) == expected
    again = serve("auto")
    assert (again.usage.cached_tokens, again.token_ids) == (48, first.token_ids)
