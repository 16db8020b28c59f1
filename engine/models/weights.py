"""Read tensors from safetensors files, a few at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from radixserve.engine.errors import StartupError

Shapes = Mapping[str, tuple[int, ...]]


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, shapes: Shapes) -> dict[str, Tensor]:
        """The named tensors, each checked to have its shape."""


class SafetensorsWeights:
    """Files stay mapped only while their tensors live, so loading never holds a second copy of a model."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = {name: path for path in paths for name in _open(path).keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def read(self, shapes: Shapes) -> dict[str, Tensor]:
        if missing := [name for name in shapes if name not in self]:
            raise StartupError(f"the checkpoint has no tensor {missing[0]}")
        files = {path: _open(path) for path in {self._paths[name] for name in shapes}}
        tensors = {name: files[self._paths[name]].get_tensor(name) for name in shapes}
        for name, tensor in tensors.items():
            if tensor.shape != shapes[name]:
                raise StartupError(f"{name} has shape {tuple(tensor.shape)}; the config needs {shapes[name]}")
            if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
                raise StartupError(f"{name} is {tensor.dtype}; weights must be bfloat16, float16 or float32")
        return tensors


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise StartupError(f"can't read {path}: {error}") from error
