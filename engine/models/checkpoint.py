"""Find a model's files, by hub id or folder. The command line uses this too, so it imports no torch."""

import json
from pathlib import Path
from typing import Any

from radixserve.engine.models.families import find_family
from radixserve.engine.types.errors import StartupError

_SUPPORT_FILES = ("*.json", "*.jinja", "*.model", "merges.txt")
_INDEX = "model.safetensors.index.json"


def locate(model: str) -> Path:
    """The folder of a supported model. A hub model is downloaded unless the local cache has all of it."""
    if Path(model).expanduser().is_dir():
        return _checked(Path(model).expanduser().resolve())
    if model.startswith(("/", ".", "~")):
        raise StartupError(f"model {model!r}: no such folder")

    from huggingface_hub import snapshot_download

    def download(*patterns: str, local_files_only: bool = False) -> Path:
        folder = snapshot_download(
            model, allow_patterns=list(patterns), ignore_patterns="*/*", local_files_only=local_files_only
        )
        return Path(folder)

    try:
        cached = _checked(download(*_SUPPORT_FILES, "model*.safetensors", local_files_only=True))
        if (cached / "tokenizer.json").exists():
            return cached
    except (OSError, ValueError):
        pass
    try:
        config = read_json(download(*_SUPPORT_FILES) / "config.json")
        # Before gigabytes of weights. A model's own code is only stored here, and runs only if trusted.
        has_code = find_family(config) is None and "auto_map" in config
        return _checked(download("model*.safetensors", *(["*.py"] if has_code else [])))
    except StartupError:
        raise
    except Exception as error:  # the hub's errors share no base class
        reason = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
        raise StartupError(f"model {model!r} is not a folder and can't be downloaded: {reason}") from error


def model_files(folder: Path, trust_remote_code: bool = False) -> list[Path]:
    """Every file that the engine reads from a model's folder."""
    patterns = (*_SUPPORT_FILES, "*.py") if trust_remote_code else _SUPPORT_FILES
    support = {path for pattern in patterns for path in folder.glob(pattern)}
    return sorted(support) + weight_files(folder)


def weight_files(folder: Path) -> list[Path]:
    names = {"model.safetensors"}
    if (folder / _INDEX).exists():
        names = set(read_json(folder / _INDEX).get("weight_map", {}).values()) or names
    paths = [folder / name for name in sorted(names)]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise StartupError(f"{folder} lacks {missing[0]}: the weights must be in safetensors format")
    return paths


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"can't read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def _checked(folder: Path) -> Path:
    find_family(read_json(folder / "config.json"))
    weight_files(folder)
    return folder
