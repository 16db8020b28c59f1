"""An archive's model-config.yaml: what we write into it, and what a worker needs from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from radixserve.engine.errors import StartupError
from radixserve.engine.settings import Settings, flatten_keys, parse_settings

FORMAT_KEY = "radixserveFormat"
FORMAT_VERSION = 1
# A worker logs this before the reason that it can't start, and `radixserve serve` looks for it.
STARTUP_FAILURE = "radixserve cannot start: "

# Settings whose files may travel in the archive, and the names that `radixserve archive` gives them there.
ARCHIVED_PATHS = {"speculative.model": "drafter", "pinning.warm_prompts": "warm-prompts.jsonl"}

_FRONT_END = {
    "minWorkers": 1,
    "maxWorkers": 1,
    "continuousBatching": True,
    "batchSize": 1024,
    "maxBatchDelay": 1,
    "responseTimeout": 120,
    "startupTimeout": 1800,
}
# With any other value, streams freeze or clients hang.
_REQUIRED = {"continuousBatching": True, "minWorkers": 1, "maxWorkers": 1}
_FORBIDDEN = ("asyncCommunication", "clientTimeoutInMills", "sequenceBatching")


def build_model_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {FORMAT_KEY: FORMAT_VERSION, **_FRONT_END, "handler": dict(settings)}


def read_settings(config: Mapping[str, Any] | None, model_dir: Path) -> Settings:
    """Check the archive's configuration. Relative paths start from `model_dir`, the unpacked archive."""
    if not config:
        raise StartupError("the archive has no model-config.yaml: give torch-model-archiver --config-file")
    if str(version := config.get(FORMAT_KEY, FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise StartupError(
            f"the archive has format {version!r}, and this radixserve reads format {FORMAT_VERSION}: "
            "upgrade radixserve, or archive the model again"
        )
    for key, value in _REQUIRED.items():
        if config.get(key) != value:
            raise StartupError(f"model-config.yaml must have `{key}: {str(value).lower()}`")
    for key in _FORBIDDEN:
        if config.get(key):
            raise StartupError(f"model-config.yaml must not set {key}: it makes clients hang")
    if not isinstance(batch_size := config.get("batchSize"), int) or batch_size < 2:
        raise StartupError("model-config.yaml must set batchSize, the most requests at once, to 2 or more")
    values = config.get("handler") or {}
    if not isinstance(values, Mapping):
        raise StartupError("the handler section of model-config.yaml must hold `setting: value` lines")
    model = str(values.get("model") or ".")
    if (model_dir / model / "config.json").is_file():
        model = str(model_dir / model)
    elif model == ".":
        raise StartupError("the archive holds no weights: add them, or set `model` in the handler section")
    values = dict(flatten_keys(values))
    for key in ARCHIVED_PATHS:
        if values.get(key) and (inside := model_dir / str(values[key])).exists():
            values[key] = str(inside)
    return parse_settings({**values, "model": model})
