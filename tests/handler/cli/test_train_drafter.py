import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from radixserve.engine.types.errors import StartupError
from radixserve.handler.cli.train_drafter import train_drafter
from tests.engine.training.helpers import counting_clock, predictable_model


@pytest.fixture
def command(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # the command would leave it set
    app = typer.Typer()
    app.command()(train_drafter)

    def invoke(*arguments):
        given = [predictable_model(tmp_path_factory), "--method", "eagle", *arguments]
        with counting_clock():
            return CliRunner().invoke(app, list(map(str, given)), catch_exceptions=False)

    return invoke


def test_it_trains_on_the_built_in_prompts_and_reports(command, tmp_path):
    result = command("--out", tmp_path / "my head", "--minutes", 2.5)
    assert "Generating replies" in result.stderr
    assert "first guess right" in result.stderr
    assert "held-out prompts" in result.stdout
    assert f"--set 'speculative.model={tmp_path}/my head'" in result.stdout
    assert (tmp_path / "my head" / "model.safetensors").exists()


def test_it_trains_on_a_file(command, tmp_path):
    data = tmp_path / "prompts.jsonl"
    data.write_text(
        '{"prompt": "a fox", "id": 1}\n{"messages": [{"role": "user", "content": "Hi"}]}\n"a dog"\n'
    )
    result = command("--out", tmp_path / "head", "--minutes", 1, "--data", data)
    assert "not used: ['id']" in result.stderr
    assert (tmp_path / "head" / "config.json").exists()


def test_bad_arguments_are_named(command, tmp_path):
    data = tmp_path / "prompts.jsonl"
    data.write_text('"fine"\n{"prompt": }\n')
    with pytest.raises(StartupError, match=r"--data: .*line 2"):
        command("--out", tmp_path, "--data", data)
    with pytest.raises(StartupError, match=r"can't use .*prompts.jsonl"):
        command("--out", data)
    for minutes in ("0", "nan", "inf"):
        with pytest.raises(StartupError, match="--minutes must be a positive number"):
            command("--out", tmp_path, "--minutes", minutes)


def test_importing_the_command_imports_no_torch():
    code = "import sys, radixserve.handler.cli.train_drafter; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
