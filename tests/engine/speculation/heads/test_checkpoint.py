from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from radixserve.engine.speculation.heads.loading import load_head
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings, SpeculativeSettings
from tests.engine.helpers import make_engine
from tests.engine.speculation.heads import formats
from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="module")
def target(tiny_model):
    return make_engine(tiny_model).runner.forward.model


@pytest.fixture(scope="module")
def deep_target(tmp_path_factory):
    return make_engine(
        save_tiny_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)
    ).runner.forward.model


def load(target, method, model, **options):
    settings = Settings("target", speculative=SpeculativeSettings(method, str(model), **options))
    return load_head(SimpleNamespace(settings=settings, context_length=64), target, None)


@pytest.mark.parametrize(
    ("kind", "fields", "replaced", "message"),
    [
        (
            "medusa",
            {},
            {"1.1.weight": torch.zeros(500, 64)},
            r"1.1.weight has shape \(500, 64\).*\(512, 64\)",
        ),
        ("medusa", {}, {"0.0.linear.weight": torch.zeros(96, 96)}, r"\(96, 96\).*needs \(64, 64\)"),
        ("medusa", {"medusa_num_layers": 2}, {}, "no tensor 0.1.linear.weight"),
        ("medusa", {"medusa_num_layers": "1"}, {}, "medusa_num_layers must be an integer"),
        ("medusa", {"medusa_choices": [[0], [1, 0]]}, {}, r"has \[1, 0\], but not \[1\]"),
        ("medusa", {"medusa_choices": [[0] * 4]}, {}, "drafts 3 tokens ahead"),
        ("medusa", {"medusa_choices": "mc_sim_7b_63"}, {}, "must list paths"),
        ("medusa", {"draft_token_ids": [1, 512]}, {}, "token ids below 512"),
        ("medusa", {"radixserve_format": 2}, {}, "radixserve_format is 2, and this release reads 1"),
        ("redrafter", {"hidden_size": 4096}, {}, "hidden_size is 4096, and the target's is 64"),
        ("redrafter", {"exit_dim": None}, {}, "has no exit_dim"),
        ("redrafter", {"rnn": False}, {}, "tensor rnn_u.* is no part of the format"),
        ("eagle1", {"vocab_size": 32000}, {}, "vocab_size is 32000, and the target's is 512"),
        (
            "eagle1",
            {},
            {"layers.1.mlp.up_proj.weight": torch.zeros(1)},
            "layers.1.mlp.up_proj.weight is no part",
        ),
        ("eagle1", {}, {"fc.weight": torch.zeros(64, 128, dtype=torch.int8)}, "fc.weight is torch.int8"),
        ("eagle1", {"hidden_act": "gelu"}, {}, "hidden_act is 'gelu'"),
        ("eagle1", {"num_key_value_heads": 3}, {}, "not a multiple"),
        ("eagle3", {"target_hidden_size": 128}, {}, "target_hidden_size is 128"),
        ("eagle3", {}, {"d2t": torch.full((256,), 300)}, "d2t leads outside"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, {}, "the target has 2 layers"),
    ],
)
def test_a_mismatch_is_named(target, tmp_path, kind, fields, replaced, message):
    config, tensors = getattr(formats, kind)()
    with pytest.raises(StartupError, match=message):
        load(target, kind.rstrip("13"), formats.save(tmp_path, config | fields, tensors | replaced))


@pytest.mark.parametrize(
    ("kind", "method"), [("medusa", "eagle"), ("eagle3", "redrafter"), ("eagle1", "medusa")]
)
def test_another_methods_head_is_refused(target, tmp_path, kind, method):
    with pytest.raises(StartupError, match=f"for {method}: its? .*has no"):
        load(target, method, formats.save(tmp_path, *getattr(formats, kind)()))


def test_missing_and_damaged_files(target, tmp_path):
    with pytest.raises(StartupError, match="no such folder"):
        load(target, "eagle", tmp_path / "absent")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(StartupError, match="has none of"):
        load(target, "eagle", tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs")
    with pytest.raises(StartupError, match="damaged"):
        load(target, "eagle", tmp_path)


def test_a_pickle_may_hold_only_tensors(target, tmp_path):
    with pytest.raises(StartupError, match="holds more than tensors"):
        load(target, "eagle", formats.save(tmp_path, {}, {"fc.weight": Path()}, "pytorch_model.bin"))


def test_a_target_on_other_modelling_code_is_refused(tmp_path):
    with pytest.raises(StartupError, match="engine's own decoder"):
        load(object(), "medusa", tmp_path)


@pytest.mark.parametrize("lists_files", [True, False])
def test_a_hub_id_downloads_one_form_of_the_weights(target, mock_hub, lists_files):
    mock_hub.lists_files, folder = lists_files, mock_hub.add("owner/heads")
    for file_name in ("medusa_lm_head.pt", "pytorch_model.bin"):
        formats.save(folder, *formats.medusa(), file_name)
    assert load(target, "medusa", "owner/heads", max_nodes=5).max_nodes == 5
    assert set(mock_hub.downloads) == {"config.json", "medusa_lm_head.pt"}
    with pytest.raises(StartupError, match=r"setting speculative\.model: .*spelling.*HF_TOKEN"):
        load(target, "medusa", "owner/haeds")


@pytest.mark.parametrize(
    ("is_nested", "listed", "tapped"),
    [
        (True, [0, 0, 0], (1,)),
        (True, [1, 3, 4], (2, 4, 5)),  # outputs, as SpecForge writes them
        (True, [2, 4, 5], (2, 4, 5)),
        (True, [3, 5, 8], (3, 5, 8)),
        (False, [1, 3, 4], (1, 3, 4)),
    ],
)
def test_eagle3_taps_the_layers_that_it_names(deep_target, tmp_path, is_nested, listed, tapped):
    fields = {"eagle_aux_hidden_state_layer_ids": listed}
    config, tensors = formats.eagle3(**({"eagle_config": fields} if is_nested else fields))
    assert load(deep_target, "eagle", formats.save(tmp_path, config, tensors)).tapped_layers == tapped
