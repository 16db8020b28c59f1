"""Packs a model for TorchServe, with the real torch-model-archiver."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from radixserve.engine.types.errors import StartupError
from radixserve.handler.torchserve.model_config import build_model_config

MODEL_VERSION = "1.0"
PACKAGE_FILES = Path(__file__).with_name("files")

_NAME = re.compile(r"[A-Za-z0-9](?:[\w-]|\.(?!\.)){0,199}", re.ASCII)
_VERSION = re.compile(r"\d{1,9}(\.\d{1,9}){0,3}", re.ASCII)


def model_name(model: str, chosen: str | None) -> str:
    """The name in the URL: the chosen one, or else the last part of the id or folder."""
    if chosen is None:
        last_part = Path(os.path.normpath(Path(model).absolute())).name.removesuffix(".gguf")
        return re.sub(r"[^\w.-]+|\.{2,}", "-", last_part, flags=re.ASCII).strip("._-")[:200] or "model"
    if not _NAME.fullmatch(chosen):
        raise StartupError(
            f"--name, or the NAME of NAME=MODEL, must be a letter or digit, then also _, - or single dots, "
            f"not {chosen!r}"
        )
    return chosen


def write_archive(
    name: str,
    settings: Mapping[str, Any],
    files: Mapping[str, Path],
    export_path: Path,
    version: str | None = None,
) -> Path:
    """Write NAME.mar, or NAME-VERSION.mar, replacing an older one. `files` go in under their keys."""
    if version is not None and not _VERSION.fullmatch(version):
        raise StartupError(f"--version must be numbers parted by dots, such as 2.0, not {version!r}")
    path = export_path / (f"{name}-{version}.mar" if version else f"{name}.mar")
    try:
        export_path.mkdir(parents=True, exist_ok=True)
        # Beside the result, since the archiver copies the weights and /tmp may be small.
        with tempfile.TemporaryDirectory(dir=export_path, prefix=".archiving-") as scratch:
            return _pack(name, version or MODEL_VERSION, settings, files, Path(scratch).absolute()).replace(
                path
            )
    except OSError as error:
        raise StartupError(f"can't write the archive to {export_path}: {error.strerror}") from None


def _pack(
    name: str, version: str, settings: Mapping[str, Any], files: Mapping[str, Path], scratch: Path
) -> Path:
    for folder in ("extra", "temporary"):
        (scratch / folder).mkdir()
    for inner_path, source in files.items():
        link = scratch / "extra" / inner_path
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source.absolute())
    (scratch / "model-config.yaml").write_text(yaml.safe_dump(build_model_config(settings), sort_keys=False))
    # Relative paths, because the archiver reads commas and wildcards in --extra-files.
    arguments = [
        f"--model-name={name}",
        f"--version={version}",
        f"--handler={PACKAGE_FILES / 'radixserve_handler.py'}",
        "--config-file=model-config.yaml",
        "--extra-files=extra",
        "--archive-format=zip-store",  # weights hardly compress
        "--export-path=.",
    ]
    _run_archiver(arguments, scratch)
    return scratch / f"{name}.mar"


def _run_archiver(arguments: Sequence[str], scratch: Path) -> None:
    result = subprocess.run(
        [sys.executable, "-m", "model_archiver.model_packaging", *arguments],
        cwd=scratch,
        env={**os.environ, "TMPDIR": str(scratch / "temporary")},  # it deletes $TMPDIR/NAME first
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        last_line = result.stderr.strip().rpartition("\n")[2]
        raise StartupError(f"torch-model-archiver failed: {last_line}")
