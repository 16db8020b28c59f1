import shutil
import subprocess
import zipfile

import pytest
import yaml

from radixserve.engine.types.errors import StartupError
from radixserve.handler.launch.archive import model_name, write_archive
from tests.handler.servers import BIN, ROOT, plain_archive, plain_torchserve, wait_for


def archive(model, store, *options):
    command = [BIN / "radixserve", "archive", model, "--export-path", store, *options]
    return subprocess.check_output(command, text=True).strip()


def contents(path):
    with zipfile.ZipFile(path) as packed:
        return set(packed.namelist()), yaml.safe_load(packed.read("model-config.yaml"))


@pytest.mark.parametrize(
    ("model", "name"),
    [("Qwen/Qwen2.5-0.5B", "Qwen2.5-0.5B"), ("/models/my model (é)/", "my-model"), ("/a/b..c/d/..", "b-c")],
)
def test_the_default_name_is_one_that_torchserve_takes(model, name):
    assert model_name(model, None) == name == model_name(model, name)


def test_an_archive_of_a_hub_id_names_it_and_replaces_an_older_one(real_model, tmp_path):
    archive(real_model, tmp_path)
    path = archive(real_model, tmp_path, "--set", "page_size=32")
    names, config = contents(path)
    assert list(map(str, tmp_path.iterdir())) == [path] == [f"{tmp_path}/SmolLM2-135M-Instruct.mar"]
    assert names == {"MAR-INF/MANIFEST.json", "model-config.yaml", "radixserve_handler.py"}
    assert (config["radixserveFormat"], config["handler"]) == (1, {"model": real_model, "page_size": "32"})


@pytest.mark.parametrize("version", ["", "all", "../2", "2.0/stats", "2..0"])
def test_a_version_is_numbers(tmp_path, version):
    with pytest.raises(StartupError, match="--version"):
        write_archive("name", {}, {}, tmp_path, version)


def test_an_archive_names_the_keys_file_and_never_holds_it(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny_model, tmp_path / "model"))
    keys = tmp_path / "model/keys.json"  # named like the files that a model needs
    keys.write_text("team:0123456789abcdef")
    names, config = contents(archive(".", tmp_path, "--set", "api_keys_file=keys.json"))
    assert ("config.json" in names, "keys.json" in names) == (True, False)
    assert config["handler"]["api_keys_file"] == str(keys)


def test_plain_torchserve_serves_archives_made_either_way(real_model, tiny_model, tmp_path):
    store = tmp_path / "model_store"
    source = shutil.copytree(tiny_model, tmp_path / "odd, [name]")
    assert (
        "model.safetensors"
        in contents(archive(source, store, "--name", "tiny", "--set", "max_model_len=99"))[0]
    )
    shutil.rmtree(source)

    example = (ROOT / "model_store/model-config.yaml").read_text() + "  kv_cache_tokens: 8192\n"
    (tmp_path / "model-config.yaml").write_text(example, "utf-8-sig", newline="\r\n")  # as Notepad saves it
    plain_archive("smollm", "model_store/radixserve_handler.py", tmp_path / "model-config.yaml", store)

    with plain_torchserve(tmp_path, "smollm.mar", "tiny.mar") as reach:
        assert reach("tiny").call("models")[1]["data"][0]["max_model_len"] == 99
        assert reach("smollm").call("models")[0] == 200
        with reach("smollm").client() as client:
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            stream = client.chat.completions.create(
                model="smollm", messages=messages, temperature=0, stream=True
            )
            assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        wait_for(lambda: reach("smollm").metrics()["radixserve_finished_requests_total"] == 1)
        assert 'radixserve_kv_total_pages{ModelName="tiny"' in reach("tiny").metrics_text()
    assert "Backend response time" not in (tmp_path / "log").read_text()
