import re
from pathlib import Path

import pytest

from radixserve.engine import StartupError
from radixserve.engine.types.settings import SETTING_TYPES, Settings, SpeculativeSettings, parse_settings
from tests.engine.helpers import make_engine


def test_text_nested_and_dotted_values_give_the_same_settings():
    expected = Settings("m", page_size=32, speculative=SpeculativeSettings("ngram", adaptive=False))
    dotted = {"page_size": "32", "speculative.method": "ngram", "speculative.adaptive": "false"}
    nested = {"page_size": 32, "speculative": {"method": "ngram", "adaptive": False}}
    for values in (dotted, nested):
        assert parse_settings({"model": "m", "dtype": None, "offload": None, **values}) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": None}, "setting model: give a Hugging Face id or a folder"),
        ({"page_sise": 16}, "did you mean page_size"),
        ({"speculative": {"metod": "ngram"}}, "did you mean speculative.method"),
        ({"speculative": "ngram"}, "did you mean speculative"),
        ({"page_size": 10}, "setting page_size: must be one of"),
        ({"max_batch_tokens": "many"}, "setting max_batch_tokens: Expected `int"),
        ({"max_batch_tokens": 0}, "must be at least 1, not 0"),
        ({"quantization": "int3"}, "must be one of none, int8, int4"),
        ({"speculative.method": "eagle"}, "speculative.method=eagle needs one"),
    ],
)
def test_a_bad_setting_is_named(values, message):
    with pytest.raises(StartupError, match=message):
        parse_settings({"model": "m", **values})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda:99"}, "setting device: cuda:99 was asked for"),
        ({"dtype": "float16"}, "must be float32, bfloat16, int16 or int8 on CPU"),
        ({"dtype": "int8"}, "int8 needs quantization=int8, not none"),
        ({"dtype": "int8", "quantization": "int4"}, "int8 needs quantization=int8, not int4"),
        ({"max_model_len": 5000}, "the model's limit is 2048"),
        ({"max_model_len": 100, "kv_cache_tokens": 64}, "the KV cache holds only 64 tokens"),
    ],
)
def test_a_setting_that_the_machine_or_the_model_rules_out_is_named(tiny_model, settings, message):
    with pytest.raises(StartupError, match=message):
        make_engine(tiny_model, **settings)


def test_the_manual_lists_exactly_the_settings():
    manual = (Path(__file__).parents[3] / "docs" / "settings.md").read_text()
    assert set(re.findall(r"^\| `([a-z_.]+)` \|", manual, re.MULTILINE)) == set(SETTING_TYPES)


def test_an_old_processor_is_refused_by_name(tiny_model, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("radixserve.kernels.cpu.compiler.CPU_FEATURES", {"fma", "f16c"})
    with pytest.raises(StartupError, match="lacks AVX2"):
        make_engine(tiny_model)
