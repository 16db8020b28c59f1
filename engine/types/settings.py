"""The engine's settings: one object for model-config.yaml, `--set` and Python."""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from operator import attrgetter
from os import PathLike
from typing import Any, Literal, get_args, get_origin, get_type_hints

from radixserve.engine.types.errors import StartupError

PAGE_SIZES = (16, 32, 64, 128, 256)
_RANGES = {
    "max_model_len": (2, None),
    "kv_cache_tokens": (1, None),
    "max_batch_tokens": (1, None),
    "max_running": (1, None),
    "speculative.max_nodes": (1, 63),
    "speculative.lookahead_window": (1, 32),
    "speculative.lookahead_ngram": (2, 8),
    "speculative.lookahead_guesses": (1, 32),
    "offload.host_bytes": (0, None),
    "offload.disk_bytes": (1, None),
    "pinning.share": (0, 1),
    "colocated_models": (1, None),
    "tensor_parallel": (1, None),
    "replicas": (1, None),
    "prefill_replicas": (0, None),
    "queue.size": (0, None),
    "queue.tenant_size": (0, None),
    "lora.max_loaded": (1, 256),
    "lora.max_rank": (1, 512),
    "max_reply_bytes": (1024, None),
    "max_head_screen_bytes": (0, None),
}
_METHODS_WITH_WEIGHTS = ("draft", "medusa", "redrafter", "eagle")


@dataclass(frozen=True)
class SpeculativeSettings:
    method: Literal["none", "draft", "ngram", "lookahead", "medusa", "redrafter", "eagle", "mtp"] = "none"
    model: str | None = None
    adaptive: bool = True
    max_nodes: int | None = None
    lookahead_window: int = 2
    lookahead_ngram: int = 3
    lookahead_guesses: int = 2


@dataclass(frozen=True)
class OffloadSettings:
    host_bytes: int = 0
    disk_path: str | None = None
    disk_bytes: int = 16 * 2**30


@dataclass(frozen=True)
class PinningSettings:
    share: float = 0.25
    warm_prompts: str | None = None


@dataclass(frozen=True)
class QueueSettings:
    size: int = 512
    tenant_size: int | None = None


@dataclass(frozen=True)
class LoraSettings:
    path: str | None = None
    strict: bool = False
    max_loaded: int = 8
    max_rank: int = 64


@dataclass(frozen=True)
class Settings:
    """Each setting is described in docs/settings.md. None leaves the choice to the engine."""

    model: str
    device: str = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16", "int16", "int8"] = "auto"
    kv_dtype: Literal["auto", "float32", "float16", "bfloat16", "int8", "fp8"] = "auto"
    quantization: Literal["none", "int8", "int4", "int4_k", "fp8"] = "none"
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    colocated_models: int = 1
    page_size: int = 16
    max_batch_tokens: int | None = None
    max_running: int = 256
    prefix_cache: bool = True
    deterministic: bool = False
    cuda_graphs: bool = True
    chat_template: str | None = None
    trust_remote_code: bool = False
    image_hosts: tuple[str, ...] = ()
    tensor_parallel: int = 1
    replicas: int = 1
    prefill_replicas: int = 0
    ray_address: str | None = None
    api_keys_file: str | None = None
    max_reply_bytes: int = 256 * 2**20
    queue: QueueSettings = QueueSettings()
    speculative: SpeculativeSettings = SpeculativeSettings()
    offload: OffloadSettings = OffloadSettings()
    pinning: PinningSettings = PinningSettings()
    revision: str | None = None
    lora: LoraSettings = LoraSettings()
    max_head_screen_bytes: int = 128 * 2**20

    @property
    def uses_ray(self) -> bool:
        """Whether the engines, and so their ranks, are Ray actors."""
        return self.replicas > 1 or self.prefill_replicas > 0 or self.ray_address is not None

    def __post_init__(self) -> None:
        if not self.model:
            raise StartupError("setting model: give a Hugging Face id or a folder")
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise StartupError(f"setting device: must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        if self.ray_address is not None and not re.fullmatch(r"[^/\s]+:\d+", self.ray_address):
            raise StartupError(f"setting ray_address: must be HOST:PORT, not {self.ray_address!r}")
        if self.uses_ray and self.device.startswith("cuda:"):
            raise StartupError("setting device: Ray assigns the replicas' GPUs, so give cuda or auto")
        if self.page_size not in PAGE_SIZES:
            raise StartupError(f"setting page_size: must be one of {PAGE_SIZES}, not {self.page_size}")
        for name, (lowest, highest) in _RANGES.items():
            value = attrgetter(name)(self)
            if value is not None and not (lowest <= value and (highest is None or value <= highest)):
                bounds = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
                raise StartupError(f"setting {name}: must be {bounds}, not {value}")
        method = self.speculative.method
        if (method in _METHODS_WITH_WEIGHTS) != bool(self.speculative.model):
            need = "takes no model" if self.speculative.model else "needs one"
            raise StartupError(f"setting speculative.model: speculative.method={method} {need}")
        if not self.prefix_cache and (
            self.offload.host_bytes or self.offload.disk_path or self.pinning.warm_prompts
        ):
            raise StartupError("setting prefix_cache: offload and pinning need it on")
        if self.lora.strict and not self.lora.path:
            raise StartupError("setting lora.strict: needs lora.path")
        if not self.prefix_cache and self.prefill_replicas:
            raise StartupError("setting prefix_cache: prefill_replicas needs it on")


def flatten_keys(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


_GROUPS: dict[str, Any] = {
    name: hint for name, hint in get_type_hints(Settings).items() if is_dataclass(hint)
}
SETTING_TYPES = dict(
    flatten_keys(get_type_hints(Settings) | {name: get_type_hints(g) for name, g in _GROUPS.items()})
)


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Build settings from what a user wrote, nested or with dotted keys.

    Strings convert to the setting's type, and a null leaves the default.
    """
    given: dict[str, dict[str, Any]] = {"": {"model": ""}, **{name: {} for name in _GROUPS}}
    for name, value in flatten_keys(values):
        if name not in SETTING_TYPES and not (name in _GROUPS and value is None):
            close = difflib.get_close_matches(name, SETTING_TYPES, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(SETTING_TYPES)}"
            raise StartupError(f"unknown setting {name!r}: {advice}")
        if value is not None:
            group, _, key = name.rpartition(".")
            given[group][key] = _convert(name, value, SETTING_TYPES[name])
    nested: dict[str, Any] = {name: group(**given[name]) for name, group in _GROUPS.items()}
    return Settings(**given[""], **nested)


def _convert(name: str, value: Any, hint: Any) -> Any:
    import msgspec  # only text that users wrote needs it, and the engine runs without

    if isinstance(value, PathLike):
        value = str(value)
    if isinstance(value, str) and get_origin(hint) is tuple:
        value = value.replace(",", " ").split()
    try:
        return msgspec.convert(value, hint, strict=False)
    except msgspec.ValidationError as error:
        choices = get_origin(hint) is Literal and f"must be one of {', '.join(get_args(hint))}"
        raise StartupError(f"setting {name}: {choices or error} (given {value!r})") from None
