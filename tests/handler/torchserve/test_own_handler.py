"""An operator's own handler file, which reaches ours through a library of theirs and so doesn't name it."""

import yaml

from radixserve.handler.torchserve.model_config import build_model_config
from tests.handler.servers import plain_archive, plain_torchserve


def test_a_handler_that_the_fixes_dont_recognize_serves_without_them(tiny_model, tmp_path, monkeypatch):
    (store := tmp_path / "model_store").mkdir()
    (library := tmp_path / "library").mkdir()
    (library / "company.py").write_text("from radixserve.handler.torchserve.adapter import Handler\n")
    monkeypatch.setenv("PYTHONPATH", str(library))
    (handler := tmp_path / "own.py").write_text("import company\n\nclass Own(company.Handler):\n    pass\n")
    config = tmp_path / "model-config.yaml"
    config.write_text(yaml.safe_dump(build_model_config({"model": tiny_model, "kv_cache_tokens": 4096})))
    plain_archive("tiny", handler, config, store)
    with plain_torchserve(tmp_path, "tiny.mar") as reach:
        status, reply = reach("tiny").call(
            "completions", {"prompt": "a", "max_tokens": 3, "ignore_eos": True}
        )
    assert (status, reply["usage"]["completion_tokens"]) == (200, 3)
    assert "TorchServe runs without radixserve's fixes" in (tmp_path / "log").read_text()
