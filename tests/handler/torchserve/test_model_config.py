import pytest
import yaml

from radixserve.engine.errors import StartupError
from radixserve.handler.torchserve.model_config import build_model_config, read_settings
from tests.handler.servers import ROOT

CONFIG = build_model_config({"model": "owner/name"})


def test_the_example_is_what_the_archive_command_writes(real_model):
    example = yaml.safe_load((ROOT / "model_store/model-config.yaml").read_text())
    assert example == build_model_config({"model": real_model})


def test_the_model_is_looked_for_in_the_archive_first(tmp_path):
    assert read_settings(CONFIG, tmp_path).model == "owner/name"
    for folder in (tmp_path, tmp_path / "weights"):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").touch()
    assert read_settings(CONFIG, tmp_path).model == "owner/name"
    assert read_settings({**CONFIG, "handler": None}, tmp_path).model == str(tmp_path)
    assert read_settings(build_model_config({"model": "weights"}), tmp_path).model == str(
        tmp_path / "weights"
    )


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (None, "--config-file"),
        ({**CONFIG, "radixserveFormat": 2}, "has format 2"),
        ({**CONFIG, "continuousBatching": None}, "continuousBatching: true"),
        ({**CONFIG, "maxWorkers": 2}, "maxWorkers: 1"),
        ({**CONFIG, "batchSize": 1}, "batchSize"),
        ({**CONFIG, "asyncCommunication": True}, "asyncCommunication"),
        ({**CONFIG, "handler": "model=x"}, "handler section"),
        ({**CONFIG, "handler": {}}, "holds no weights"),
        ({**CONFIG, "handler": {"model": "owner/name", "pagesize": 16}}, "did you mean page_size"),
    ],
)
def test_a_configuration_that_cannot_work_is_refused(tmp_path, config, words):
    with pytest.raises(StartupError, match=words):
        read_settings(config, tmp_path)
