"""Read a PEFT adapter's folder, and refuse one that would need more than a low-rank product."""

import hashlib
import io
import json
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from radixserve.engine.models.adapted import Updates
from radixserve.engine.models.checkpoint import ADAPTER_CONFIG, adapter_files
from radixserve.engine.models.tensor_files import read_pickle
from radixserve.engine.models.weights import TOWERS
from radixserve.engine.types.errors import StartupError

MAX_FILE_BYTES = 2**32
# Any other key must be off. The tensors' names show which modules are adapted, and how.
_KNOWN_KEYS = frozenset(
    {"peft_type", "r", "lora_alpha", "alpha_pattern", "rank_pattern", "use_rslora", "alora_invocation_tokens"}
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "bias"}
    | {"base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"}
    | {
        "lora_dropout",
        "init_lora_weights",
        "eva_config",
        "loftq_config",
        "ensure_weight_tying",
        "runtime_config",
    }
    | {"megatron_core", "qalora_group_size", "merge_weights"}
)
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of the ways to initialise one
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_IN_LAYERS = re.compile(r"(?:\w+\.)*?(layers\.\d+\..+)")


class AdapterError(StartupError):
    """Its message names no path, as clients see it."""


@dataclass(frozen=True)
class AdapterContent:
    digest: bytes  # of its files
    invocation: tuple[int, ...]  # of an activated LoRA
    updates: Updates


def read_adapter(folder: Path, shapes: Mapping[str, tuple[int, ...]], max_rank: int) -> AdapterContent:
    """`shapes` are those of the matrices that can be adapted. The digest is of the bytes that are used."""
    config_path, weights_path = adapter_files(folder)
    text, data = _read(config_path), _read(weights_path)
    try:
        config = json.loads(text)
        _check_config(config)
        invocation = tuple(map(operator.index, config.get("alora_invocation_tokens") or ()))
        updates = dict(
            _update(module, pair, config, shapes, max_rank)
            for module, pair in _pairs(data, weights_path).items()
        )
    except AdapterError:  # which is a ValueError too
        raise
    except (ValueError, ArithmeticError, TypeError, AttributeError, RecursionError, re.error) as error:
        raise AdapterError(f"its {ADAPTER_CONFIG} is damaged: {error!s:.200}") from error
    return AdapterContent(hashlib.sha256(hashlib.sha256(data).digest() + text).digest(), invocation, updates)


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise AdapterError(f"its {path.name} is larger than {MAX_FILE_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise AdapterError(f"its {path.name} can't be read: {error.strerror}") from error


def _check_config(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise AdapterError(f"its peft_type is {kind!r:.40}, and only LORA is served")
    if not isinstance(config.get("use_rslora") or False, bool):
        raise TypeError("use_rslora must be true or false")
    if unknown := sorted(key for key, value in config.items() if value and key not in _KNOWN_KEYS):
        raise AdapterError(
            f"its {unknown[0]:.40} changes more than a low-rank product: merge it into the weights"
        )
    if (start := config.get("init_lora_weights", True)) not in _KEEP_THE_BASE:
        raise AdapterError(
            f"its init_lora_weights is {start!r:.40}, so it was trained on changed base weights"
        )


def _pairs(data: bytes, path: Path) -> dict[str, dict[str, Tensor]]:
    try:
        tensors = (
            read_pickle(io.BytesIO(data), path) if path.suffix == ".bin" else safetensors.torch.load(data)
        )
    except (StartupError, safetensors.SafetensorError) as error:
        raise AdapterError(f"its {path.name} is cut short, or damaged") from error
    pairs: dict[str, dict[str, Tensor]] = {}
    for name, tensor in sorted(tensors.items()):
        if not (match := _TENSOR.fullmatch(name)):
            raise AdapterError(f"its tensor {name:.200} is no part of a layer's low-rank product")
        pairs.setdefault(match[1], {})[match[2]] = tensor
    # Modules chosen by name are often found in a tower too, where training on text leaves them at zero.
    pairs = {
        module: pair
        for module, pair in pairs.items()
        if not TOWERS.match(module) or "B" not in pair or pair["B"].count_nonzero()
    }
    if not pairs:
        raise AdapterError(f"its {path.name} holds no tensor for the language model")
    return pairs


def _update(
    module: str,
    pair: dict[str, Tensor],
    config: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    max_rank: int,
) -> tuple[str, tuple[Tensor, Tensor]]:
    match = None if TOWERS.match(module) else _IN_LAYERS.fullmatch(module)
    if not match or (name := f"model.{match[1]}.weight") not in shapes:
        raise AdapterError(f"it changes {module:.200}, which is none of the matrices that can be adapted")
    (outputs, inputs), rank = shapes[name], _for_module(module, config, "rank_pattern", "r")
    found, expected = (
        {key: tuple(each.shape) for key, each in pair.items()},
        {"A": (rank, inputs), "B": (outputs, rank)},
    )
    if found != expected:
        raise AdapterError(f"its {module} has shapes {found}, and this model and its config need {expected}")
    if not 1 <= rank <= max_rank:
        raise AdapterError(f"its rank is {rank}, and the setting lora.max_rank is {max_rank}")
    scale = _for_module(module, config, "alpha_pattern", "lora_alpha") / rank ** (
        0.5 if config.get("use_rslora") else 1
    )
    down, up = pair["A"].float(), pair["B"].float() * scale
    if not (pair["A"].is_floating_point() and torch.isfinite(down.sum() + up.sum())):
        raise AdapterError(f"its {module} holds values that aren't finite floats")
    return name, (down, up)


def _for_module(module: str, config: Mapping[str, Any], patterns: str, default: str) -> Any:
    """As in PEFT, the first pattern that matches the end of the module's name wins."""
    own = (
        value
        for key, value in (config.get(patterns) or {}).items()
        if re.fullmatch(rf"(.*\.)?({key})", module)
    )
    return next(own, config.get(default, 8))
