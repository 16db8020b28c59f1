"""Choose the kernel back end for a device."""

from typing import Any

import torch

from radixserve.kernels.interface import Backend


def create_backend(device: torch.device, dtype: torch.dtype, deterministic: bool) -> Backend[Any, Any]:
    """Each back end is imported only when chosen: Triton doesn't exist on every platform."""
    if device.type == "cpu":
        from radixserve.kernels.cpu.backend import CpuBackend

        return CpuBackend()

    from radixserve.kernels.triton.backend import TritonBackend

    return TritonBackend(device, dtype, deterministic)
