import pytest
import yaml
from ts.utils.util import get_yaml_config

from radixserve.engine.types.errors import StartupError
from radixserve.handler.torchserve.model_config import build_model_config, read_settings
from tests.handler.servers import ROOT

CONFIG = build_model_config({"model": "owner/name"})
PARALLEL = build_model_config({"model": "owner/name", "tensor_parallel": 2})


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
        ({**CONFIG, "api_keys_file": "/keys"}, "indent it"),
        ({**CONFIG, "api_key_file": "/keys"}, "did you mean api_keys_file"),
        ({**CONFIG, "handler": {"model": "owner/name", "api_keys_file": None}}, "is blank"),
        ({**CONFIG, "radixserveFormat": 2}, "has format 2"),
        ({**CONFIG, "continuousBatching": None}, "continuousBatching: true"),
        ({**CONFIG, "maxWorkers": 2}, "maxWorkers: 1"),
        ({**CONFIG, "batchSize": 1}, "batchSize"),
        ({**CONFIG, "asyncCommunication": True}, "asyncCommunication"),
        ({**CONFIG, "handler": "model=x"}, "handler section"),
        ({**CONFIG, "handler": {}}, "holds no weights"),
        ({**CONFIG, "handler": {"model": "owner/name", "pagesize": 16}}, "did you mean page_size"),
        ({**CONFIG, "handler": None, "handlr": {"model": "owner/name"}}, "no weights.*did you mean handler"),
        ({**CONFIG, "maxWorkers": None, "max_workers": 1}, "maxWorkers: 1.*'max_workers' is ignored"),
        ({**CONFIG, "handler": {"model": "owner/name", "batchSize": 8}}, "batchSize at the top level"),
        ({**CONFIG, "handler": PARALLEL["handler"]}, "parallelType: tp.*nproc-per-node: 2"),
        ({**PARALLEL, "torchrun": {"nproc-per-node": "2"}}, "nproc-per-node: 2"),
        ({**PARALLEL, "torchrun": {"nproc-per-node": 4}}, "nproc-per-node: 2"),
        ({**PARALLEL, "parallelType": "pp"}, "parallelType: tp"),
        ({**PARALLEL, "parallelLevel": 4}, "parallelLevel"),
        ({**PARALLEL, "handler": CONFIG["handler"]}, "start 2 processes, but tensor_parallel is 1"),
        ({**PARALLEL, "handler": {**PARALLEL["handler"], "replicas": 2}}, "Ray starts the ranks"),
    ],
)
def test_a_configuration_that_cannot_work_is_refused(tmp_path, config, words):
    with pytest.raises(StartupError, match=words):
        read_settings(config, tmp_path)


def test_torchrun_starts_a_process_for_each_rank_unless_ray_does(tmp_path):
    config = build_model_config({"model": "owner/name", "tensor_parallel": "3"})
    assert config["parallelType"] == "tp"
    assert config["torchrun"] == {"nproc-per-node": 3, "rdzv-backend": "radixserve"}
    assert read_settings(config, tmp_path).tensor_parallel == 3
    for ray in ({"replicas": "2"}, {"prefill_replicas": "1"}, {"ray_address": "127.0.0.1:6379"}):
        config = build_model_config({"model": "owner/name", "tensor_parallel": "3", **ray})
        assert config.keys() == CONFIG.keys()
        assert read_settings(config, tmp_path).tensor_parallel == 3
    assert "torchrun" in build_model_config(
        {"tensor_parallel": "2", "prefill_replicas": "0", "replicas": "1"}
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"batchsize": 8}, "'batchsize' is ignored: did you mean batchSize?"),
        ({"startupTimout": 8}, "did you mean startupTimeout?"),
        ({"max_model_len": 8}, "max_model_len is ignored at the top level: indent it under `handler:`"),
        ({"speculative": {"method": "ngram"}}, "speculative is ignored at the top level"),
        ({"pagesize": 8}, "did you mean page_size, under `handler:`?"),
        ({**PARALLEL, "torchrun": {"nproc-per-node": 2}}, "torchrun listens on every interface"),
    ],
)
def test_a_slip_that_leaves_the_archive_working_gets_a_warning(tmp_path, caplog, changes, words):
    assert read_settings(CONFIG | changes, tmp_path).model == "owner/name"
    assert words in caplog.text


def test_keys_of_torchserve_and_of_the_user_get_none(tmp_path, caplog):
    others = {"deviceType": "cpu", "parallelType": "custom", "parallelLevel": 2, "owner": "search", 7: 1}
    assert read_settings(CONFIG | others, tmp_path).model == "owner/name"
    assert not caplog.text


def test_a_file_with_a_bom_crlf_and_blank_lines_reads_like_a_clean_one(tmp_path):
    path = tmp_path / "model-config.yaml"
    path.write_text(yaml.safe_dump(PARALLEL).replace("\n", "\n  \n"), "utf-8-sig", newline="\r\n")
    assert read_settings(get_yaml_config(path), tmp_path) == read_settings(PARALLEL, tmp_path)
