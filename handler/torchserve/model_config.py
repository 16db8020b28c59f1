"""An archive's model-config.yaml: what we write into it, and what a worker needs from it."""

import difflib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from radixserve.engine.models.checkpoint import holds_model
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import SETTING_TYPES, Settings, flatten_keys, parse_settings

logger = logging.getLogger(__name__)

FORMAT_KEY = "radixserveFormat"
FORMAT_VERSION = 1
# A worker logs this before the reason that it can't start, and `radixserve serve` looks for it.
STARTUP_FAILURE = "radixserve cannot start: "
RENDEZVOUS_BACKEND = "radixserve"

# Settings whose files may travel in the archive, and the names that `radixserve archive` gives them there.
ARCHIVED_PATHS = {
    "speculative.model": "drafter",
    "pinning.warm_prompts": "warm-prompts.jsonl",
    "lora.path": "adapters",
}

_FRONT_END = {
    "minWorkers": 1,
    "maxWorkers": 1,
    "continuousBatching": True,
    "batchSize": 1024,
    "maxBatchDelay": 1,
    "responseTimeout": 120,
    "startupTimeout": 1800,
    # By default TorchServe gives up on a worker after five minutes, and stays up without one. This is
    # 23 days: it counts milliseconds in 32 bits.
    "maxRetryTimeoutInSec": 2_000_000,
}
# With any other value, streams freeze or clients hang.
_REQUIRED = {"continuousBatching": True, "minWorkers": 1, "maxWorkers": 1}
_FORBIDDEN = ("asyncCommunication", "clientTimeoutInMills", "sequenceBatching")
# Every top-level key that TorchServe or the handler reads.
_KEYS = (
    *(FORMAT_KEY, "handler", *_FRONT_END, *_FORBIDDEN),
    *("deviceType", "deviceIds", "parallelType", "parallelLevel", "torchrun", "useVenv"),
    *("jobQueueSize", "useJobTicket", "maxNumSequence"),
    *("sequenceMaxIdleMSec", "sequenceTimeoutMSec", "maxSequenceJobQueueSize"),
)
_LAUNCH_SETTINGS = ("tensor_parallel", "replicas", "prefill_replicas", "ray_address")


def build_model_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    launch = parse_settings({"model": ".", **{key: settings.get(key) for key in _LAUNCH_SETTINGS}})
    config: dict[str, Any] = {FORMAT_KEY: FORMAT_VERSION, **_FRONT_END}
    if (count := _count_processes(launch)) > 1:
        config["parallelType"] = "tp"
        config["torchrun"] = {"nproc-per-node": count, "rdzv-backend": RENDEZVOUS_BACKEND}
    return {**config, "handler": dict(settings)}


def read_settings(config: Mapping[str, Any] | None, model_dir: Path) -> Settings:
    """Check the archive's configuration. Relative paths start from `model_dir`, the unpacked archive."""
    if not config:
        raise StartupError("the archive has no model-config.yaml: give torch-model-archiver --config-file")
    # TorchServe lets a file have keys of its own, so one that looks like a slip is no reason to refuse it.
    slips = [slip for key in config if key not in _KEYS and (slip := _describe_slip(str(key)))]
    try:
        settings = _read_checked(config, model_dir)
    except StartupError as error:
        raise StartupError("; ".join([str(error), *slips])) from None
    for slip in slips:
        if "api_keys_file" in slip:  # the server would be open to all
            raise StartupError(f"model-config.yaml: {slip}")
        logger.warning("model-config.yaml: %s", slip)
    return settings


def _read_checked(config: Mapping[str, Any], model_dir: Path) -> Settings:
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
    if misplaced := [key for key in values if key in _KEYS]:
        raise StartupError(
            f"model-config.yaml must have {misplaced[0]} at the top level, not under `handler:`"
        )
    if "api_keys_file" in values and not values["api_keys_file"]:
        raise StartupError("setting api_keys_file: is blank; give a path, or remove the line")
    model = str(values.get("model") or ".")
    if holds_model(model_dir / model):
        model = str(model_dir / model)
    elif model == ".":
        raise StartupError("the archive holds no weights: add them, or set `model` in the handler section")
    values = dict(flatten_keys(values))
    for key in ARCHIVED_PATHS:
        if values.get(key) and (inside := model_dir / str(values[key])).exists():
            values[key] = str(inside)
    settings = parse_settings({**values, "model": model})
    _check_processes(config, settings)
    return settings


def _describe_slip(key: str) -> str | None:
    names = {name.lower(): name for name in (*_KEYS, *SETTING_TYPES)}
    names |= {group: group for group in (name.partition(".")[0] for name in SETTING_TYPES)}
    if not (close := difflib.get_close_matches(key.lower(), names, n=1, cutoff=0.8)):
        return None
    meant = names[close[0]]
    if meant == key:
        return f"{key} is ignored at the top level: indent it under `handler:`"
    return f"{key!r} is ignored: did you mean {meant}{'' if meant in _KEYS else ', under `handler:`'}?"


def _count_processes(settings: Settings) -> int:
    return 1 if settings.uses_ray else settings.tensor_parallel


def _check_processes(config: Mapping[str, Any], settings: Settings) -> None:
    """TorchServe must start one process for each rank."""
    kind = str(config.get("parallelType")).lower()
    torchrun = config["torchrun"] if isinstance(config.get("torchrun"), Mapping) else {}
    started = torchrun.get("nproc-per-node", 1) if kind in ("tp", "pp", "pptp") else 1
    count = _count_processes(settings)
    if count == 1:
        if isinstance(started, int) and started > 1:
            reason = "Ray starts the ranks" if settings.uses_ray else "tensor_parallel is 1"
            raise StartupError(f"model-config.yaml has torchrun start {started} processes, but {reason}")
        return
    agrees = config.get("parallelLevel", count) == count and torchrun.get("nnodes", 1) == 1
    if kind != "tp" or started != count or not agrees:
        raise StartupError(
            f"with tensor_parallel={count}, model-config.yaml must have `parallelType: tp` and "
            f"`torchrun: {{nproc-per-node: {count}, rdzv-backend: {RENDEZVOUS_BACKEND}}}`, "
            "and no other parallelLevel or nnodes"
        )
    if torchrun.get("rdzv-backend") != RENDEZVOUS_BACKEND:
        logger.warning(
            "torchrun listens on every interface: give it `rdzv-backend: %s` in model-config.yaml",
            RENDEZVOUS_BACKEND,
        )
