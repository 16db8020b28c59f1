"""Copies between the host and the device that don't make the host wait."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # A copy from pageable memory would wait for all the work queued before it.
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def upload_indices(values: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return upload(np.array(values, np.int32), device)


class Download:
    """Tensors on their way to the host. Reading waits for them alone, not for work queued later."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors: Sequence[Tensor] = tensors
        self._arrived: torch.Event | None = None
        if tensors and tensors[0].is_cuda:
            self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            self._arrived = torch.Event(device=tensors[0].device)
            self._arrived.record(torch.accelerator.current_stream(tensors[0].device))

    def read(self) -> list[Any]:
        return [tensor.tolist() for tensor in self._wait()]

    def read_arrays(self) -> list[NDArray[Any]]:
        return [tensor.numpy() for tensor in self._wait()]

    def _wait(self) -> Sequence[Tensor]:
        if self._arrived:
            self._arrived.synchronize()
        return self._tensors
