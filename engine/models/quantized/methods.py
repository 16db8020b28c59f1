"""Which kinds of `quantization_config` are served. The command line reads this, so it imports no torch."""

from collections.abc import Mapping
from typing import Any

from radixserve.engine.types.errors import StartupError

_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)
_GPTQ_FORMATS = ("gptq", "gptq_v2")
# For each method, the keys that change how it is stored, with the values that we read.
_FOLLOWED: dict[str, dict[str, tuple[Any, ...]]] = {
    "awq": {"version": ("gemm",), "format": ("gemm",), "bits": (4,), "zero_point": (True,)},
    "gptq": {
        **dict.fromkeys(("checkpoint_format", "format"), _GPTQ_FORMATS),
        **dict.fromkeys(("is_marlin_format", "rotation", "adapter"), ()),
        "bits": (2, 3, 4, 8),
        "pack_dtype": ("int32",),
    },
    "compressed-tensors": {"format": _COMPRESSED_FORMATS, "transform_config": ()},
    "fp8": {},
    "fbgemm_fp8": {},
    "mxfp4": {},
}


def check_method(stored_as: Any) -> None:
    """Refuse a `quantization_config` that we can't read, by the name of what we lack."""
    method = stored_as.get("quant_method") if isinstance(stored_as, dict) else None
    if not isinstance(method, str) or method not in _FOLLOWED:
        raise StartupError(
            f"unsupported model: its quant_method is {method!r}, and not {', '.join(_FOLLOWED)}"
        )
    for key, allowed in _FOLLOWED[method].items():
        _check(method, stored_as, key, allowed)
    groups = stored_as.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        _check(method, group, "format", _COMPRESSED_FORMATS)
    _check(method, stored_as.get("sparsity_config"), "format", ("dense",))


def _check(method: str, values: Any, key: str, allowed: tuple[Any, ...]) -> None:
    value = values.get(key) if isinstance(values, Mapping) else None
    is_off = value is None or not (value or allowed)
    if not is_off and (value.lower() if isinstance(value, str) else value) not in allowed:
        options = f"only {' or '.join(map(repr, allowed))} is read" if allowed else "that isn't followed"
        raise StartupError(f"unsupported model: its {method} {key} is {value!r:.80}, and {options}")
