"""What `pip install` gives a user serves, with no checkout in reach."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.handler.servers import ROOT, serving


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def build_wheel(folder):
    """From a copy and by way of a source distribution, so that no stale build output gets in."""
    source = folder / "source"
    for name in ("engine", "handler", "kernels"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source, cwd=folder)
    shutil.rmtree(source)
    return next(folder.glob("*.whl"))


def test_a_wheel_holds_every_file_and_serves_outside_the_checkout(tiny_model, tmp_path):
    environment = tmp_path / "venv"
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        build_wheel(tmp_path),
        cwd=tmp_path,
    )
    # This lends our dependencies, but not the editable install: that is itself a .pth file.
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    location = run(python, "-I", "-c", "import radixserve.handler as h; print(h.__file__)", cwd=tmp_path)
    assert Path(location.strip()).is_relative_to(packages)
    modules = [path for name in ("engine", "handler", "kernels") for path in (ROOT / name).rglob("*.py")]
    assert [path for path in modules if not (packages / "radixserve" / path.relative_to(ROOT)).exists()] == []

    with serving(tiny_model, tmp_path, command=[environment / "bin/radixserve"], env=env) as server:
        status, reply = server.call("completions", {"prompt": "the fox", "max_tokens": 5, "ignore_eos": True})
    assert (status, reply["usage"]["completion_tokens"]) == (200, 5)
    assert server.process.returncode == 0
