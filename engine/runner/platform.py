"""How the engine runs on a given device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch

from radixserve.engine.models.config import ModelConfig
from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.runner.graphs import Capture, cuda_capture
from radixserve.engine.runner.memory_profile import measure_step_bytes
from radixserve.engine.runner.precision import choose_cpu_precision
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.backends import create_backend
from radixserve.kernels.formats.quantize import BYTES_PER_WEIGHT
from radixserve.kernels.interface import Backend, GreedyLogits, KVDtype, Matrix, Quantization


@dataclass(frozen=True)
class Platform:
    backend: Backend
    kv_dtype: KVDtype
    max_batch_tokens: int
    overlap: bool = False  # read a step's tokens only after the next step has been launched
    self_check: bool = False  # compare the kernels and a graph replay with a reference at start
    capture: Capture | None = None  # records a forward pass for replay; None runs every step eagerly
    # Gives the memory of the worst step of so many tokens and such a context, to size the KV pools beside.
    measure_step: Callable[[ForwardPass, int, int], int] | None = None
    # Screens an output head with a smaller copy of it.
    make_greedy_logits: Callable[[Matrix], GreedyLogits | None] | None = None

    def bytes_per_weight(self, stored: torch.dtype, quantization: Quantization | None = None) -> float:
        """Of a matrix of the built-in models that is stored unquantized."""
        if self.backend.device.type != "cpu":
            return BYTES_PER_WEIGHT[quantization] if quantization else self.backend.dtype.itemsize
        from radixserve.kernels.cpu.packing import bytes_per_weight

        return bytes_per_weight(stored, self.backend.precision, quantization)


def choose_platform(
    settings: Settings, config: ModelConfig | None, local_rank: int = 0, local_size: int = 1
) -> Platform:
    """The `local_size` ranks on this machine take consecutive GPUs, or equal shares of its cores.

    Without a `config`, the choice is that for a typical model.
    """
    device = _choose_device(settings.device, local_rank, local_size)
    for name in ("kv_dtype", "quantization"):
        if getattr(settings, name) == "fp8" and not _has_fp8(device):
            raise StartupError(
                f"setting {name}: fp8 needs a GPU of compute capability 8.9 or later; try int8"
            )
    if device.type == "cpu":
        from radixserve.kernels.cpu.compiler import missing_features

        if missing := missing_features():
            raise StartupError(
                f"this processor lacks {', '.join(missing).upper()}, which the CPU kernels need"
            )
        precision = choose_cpu_precision(settings, config, local_size)
        backend: Any = create_backend(
            device, getattr(torch, precision), True, num_processes=local_size, rank=local_rank
        )
        kv_dtype: KVDtype = "int16" if precision in ("int16", "int8") else "float16"
        if config and config.is_encoder_only:
            kv_dtype = "float32"
        return Platform(
            backend=backend,
            kv_dtype=kv_dtype if settings.kv_dtype == "auto" else settings.kv_dtype,
            max_batch_tokens=settings.max_batch_tokens or 512,
            capture=backend.capture if settings.tensor_parallel == 1 else None,
            make_greedy_logits=backend.make_greedy_logits if settings.tensor_parallel == 1 else None,
        )

    if settings.dtype in ("int16", "int8"):
        raise StartupError(
            f"setting dtype: must be float32, float16 or bfloat16 on a GPU, not {settings.dtype}"
        )
    torch.cuda.set_device(device)
    checkpoint_dtype = config.dtype if config else torch.bfloat16
    dtype = checkpoint_dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    dtype_name = cast(KVDtype, str(dtype).removeprefix("torch."))
    return Platform(
        backend=create_backend(device, dtype, settings.deterministic),
        kv_dtype=dtype_name if settings.kv_dtype == "auto" else settings.kv_dtype,
        max_batch_tokens=settings.max_batch_tokens or 4096,
        overlap=True,
        self_check=True,
        capture=cuda_capture() if settings.cuda_graphs else None,
        measure_step=measure_step_bytes,
    )


def _has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _choose_device(name: str, local_rank: int, local_size: int) -> torch.device:
    num_gpus = 0 if name == "cpu" else torch.cuda.device_count()
    if name in ("cpu", "auto") and not num_gpus:
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= num_gpus:
        raise StartupError(f"setting device: {name} was asked for, but torch sees {num_gpus} GPUs")
    if index + local_size > num_gpus:
        raise StartupError(
            f"setting tensor_parallel: needs {local_size} GPUs from cuda:{index}, but torch sees {num_gpus}"
        )
    index += local_rank
    if torch.cuda.get_device_capability(index) < (8, 0):
        gpu = torch.cuda.get_device_name(index)
        raise StartupError(f"setting device: {gpu} is older than compute capability 8.0; set device=cpu")
    return torch.device("cuda", index)
