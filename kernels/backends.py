"""Choose the kernel back end for a device."""

from typing import cast

import torch

from radixserve.kernels.interface import Backend, Precision


def create_backend(
    device: torch.device, dtype: torch.dtype, deterministic: bool, num_processes: int = 1, rank: int = 0
) -> Backend:
    """Each back end is imported only when chosen: Triton doesn't exist on every platform.

    On CPU, `dtype` is that of the products' inputs alone. `num_processes` such back ends divide the cores,
    and this is number `rank` of them.
    """
    if device.type == "cpu":
        from radixserve.kernels.cpu.backend import CpuBackend
        from radixserve.kernels.cpu.threads import rank_pool

        pool = rank_pool(rank, num_processes) if num_processes > 1 else None
        return CpuBackend(pool, cast(Precision, str(dtype).removeprefix("torch.")))

    from radixserve.kernels.triton.backend import TritonBackend

    return TritonBackend(device, dtype, deterministic)
