"""What the `dtype` setting means on CPU: the precision to which the inputs of products are rounded."""

import logging
from pathlib import Path

import torch

from radixserve.engine.models.config import ModelConfig
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import Precision

logger = logging.getLogger(__name__)

# An empty file in each of the disk cache's folders, but for those that release 0.1.0 created.
FOLDER_MARKER = "after-0.1.0"
_NARROWEST = 256  # in a narrower model products take so little of a step that rounding gains nothing
_WIDEST_AS_ACCURATE = 1024  # of the models measured


def choose_cpu_precision(settings: Settings, config: ModelConfig | None, local_size: int) -> Precision:
    if settings.dtype == "float16":
        raise StartupError("setting dtype: must be float32, bfloat16, int16 or int8 on CPU, not float16")
    if settings.dtype == "int8" and settings.quantization != "int8":
        raise StartupError(f"setting dtype: int8 needs quantization=int8, not {settings.quantization}")
    if settings.dtype not in ("auto", "float32") and config and not config.family:
        raise StartupError(
            f"setting dtype: {settings.dtype} on CPU needs the built-in decoder, "
            f"but {config.pretrained.model_type} runs on transformers' modelling code"
        )
    if settings.dtype != "auto":
        return settings.dtype
    # Other machines may have other processors, and every rank and replica must choose alike.
    spans_machines = settings.ray_address is not None or local_size < settings.tensor_parallel
    if spans_machines or not _int16_pays(settings, config):
        return "float32"
    # int8's accuracy has been measured only on decoders of attention layers.
    precision: Precision = "int8" if settings.quantization == "int8" and _only_attends(config) else "int16"
    if settings.offload.disk_path and (folder := _released_cache(Path(settings.offload.disk_path))):
        logger.warning(
            "dtype is float32, to restore the KV that release 0.1.0 left in %s. For faster products, "
            "delete that folder while the server is stopped, or set dtype=%s",
            folder,
            precision,
        )
        return "float32"
    return precision


def _int16_pays(settings: Settings, config: ModelConfig | None) -> bool:
    from radixserve.kernels.cpu.compiler import CPU_FEATURES, CPU_NAME

    if settings.kv_dtype == "float32":  # which asks for more accuracy than int16 has
        return False
    if config and (
        not config.family or config.dtype == torch.float32 or config.pretrained.hidden_size < _NARROWEST
    ):
        return False
    if "avx512vnni" in CPU_FEATURES:
        return True
    # Otherwise the gain depends on the core's integer multipliers, and only Zen 3's have been timed.
    return CPU_NAME == "znver3" and settings.quantization == "none" and _is_as_accurate(settings, config)


def _is_as_accurate(settings: Settings, config: ModelConfig | None) -> bool:
    """As float32. What int16 KV gains over float16 must make up for the rounding of the products."""
    return (
        config is not None
        and settings.kv_dtype == "auto"
        and _only_attends(config)
        and config.pretrained.hidden_size <= _WIDEST_AS_ACCURATE
    )


def _only_attends(config: ModelConfig | None) -> bool:
    return config is None or not (config.is_hybrid or config.has_encoder)


def _released_cache(disk_path: Path) -> Path | None:
    """Which model a folder belongs to is known only after loading, so any model's counts."""
    for folder in sorted(disk_path.expanduser().glob("v1/*")):
        if any(folder.glob("*.kv")) and not any(folder.glob(FOLDER_MARKER)):
            return folder
    return None
