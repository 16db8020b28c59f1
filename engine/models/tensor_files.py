"""Files of named tensors: safetensors, or a pickle that holds nothing else."""

import math
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from radixserve.engine.types.errors import StartupError

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_TYPE_NAMES = {dtype: name for name, dtype in FLOAT_TYPES.items()}


class Header(NamedTuple):
    name: str
    shape: list[int]
    dtype: str  # as safetensors names it

    @property
    def nbytes(self) -> int:
        bits = "".join(filter(str.isdigit, self.dtype.partition("_")[0]))
        return math.prod(self.shape) * int(bits or 8) // 8


class _Pickle(dict[str, Tensor]):
    get_tensor = dict.__getitem__


def open_tensors(path: Path) -> Any:
    """Something with `keys` and `get_tensor`. The file stays mapped while it or a tensor lives."""
    try:
        if path.suffix != ".bin":
            return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise StartupError(f"can't read {path}: {error}") from error
    return _Pickle(read_pickle(path, path, mmap=zipfile.is_zipfile(path)))


def read_pickle(source: Any, path: Path, mmap: bool = False) -> dict[str, Tensor]:
    try:
        tensors = torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # a damaged pickle may raise anything
        raise StartupError(f"can't read {path}: it is damaged, or holds more than tensors") from error
    if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
        raise StartupError(f"can't read {path}: it must hold only tensors, by name")
    return {name: tensor.detach() for name, tensor in tensors.items()}


def read_headers(path: Path) -> list[Header]:
    file = open_tensors(path)
    if isinstance(file, _Pickle):
        return [
            Header(name, list(each.shape), _TYPE_NAMES.get(each.dtype, "I64")) for name, each in file.items()
        ]
    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return [Header(name, each.get_shape(), each.get_dtype()) for name, each in slices.items()]
