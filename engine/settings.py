"""The engine's settings: one object for model-config.yaml, `--set` and Python."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from radixserve.engine.errors import StartupError

PAGE_SIZES = (16, 32, 64, 128, 256)
_MINIMUMS = {"max_model_len": 2, "kv_cache_tokens": 1, "max_batch_tokens": 1, "max_running": 1}


@dataclass(frozen=True)
class Settings:
    """Each setting is described in docs/settings.md. None leaves the choice to the engine."""

    model: str
    device: str = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    kv_dtype: Literal["auto", "float32", "float16", "bfloat16", "int8"] = "auto"
    quantization: Literal["none", "int8", "int4"] = "none"
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    page_size: int = 16
    max_batch_tokens: int | None = None
    max_running: int = 256
    prefix_cache: bool = True
    deterministic: bool = False
    cuda_graphs: bool = True
    chat_template: str | None = None

    def __post_init__(self) -> None:
        if not self.model:
            raise StartupError("setting model: give a Hugging Face id or a folder")
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise StartupError(f"setting device: must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        if self.page_size not in PAGE_SIZES:
            raise StartupError(f"setting page_size: must be one of {PAGE_SIZES}, not {self.page_size}")
        for name, minimum in _MINIMUMS.items():
            if (value := getattr(self, name)) is not None and value < minimum:
                raise StartupError(f"setting {name}: must be at least {minimum}, not {value}")


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Build settings from what a user wrote. Strings convert to the setting's type; nulls are defaults."""
    known = [field.name for field in fields(Settings)]
    for name in values:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(known)}"
            raise StartupError(f"unknown setting {name!r}: {hint}")
    hints = get_type_hints(Settings)
    given = {name: _convert(name, value, hints[name]) for name, value in values.items() if value is not None}
    return Settings(**{"model": "", **given})


def _convert(name: str, value: Any, hint: Any) -> Any:
    import msgspec  # only text that users wrote needs it, and the engine runs without

    try:
        return msgspec.convert(value, hint, strict=False)
    except msgspec.ValidationError as error:
        choices = get_origin(hint) is Literal and f"must be one of {', '.join(get_args(hint))}"
        raise StartupError(f"setting {name}: {choices or error} (given {value!r})") from None
