"""A head's config and tensors, and the checks that they fit."""

import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors.torch import load_file
from torch import Tensor

from radixserve.engine.models import hub
from radixserve.engine.models.checkpoint import read_json
from radixserve.engine.models.weights import Shapes
from radixserve.engine.types.errors import StartupError

# Heads from `train-drafter` name their format in their config. Published ones don't.
FORMAT_KEY, FORMAT_VERSION = "radixserve_format", 1

# In order of preference. A hub repository may hold the same weights in several forms.
_WEIGHT_PATTERNS = (
    "medusa_lm_head.safetensors",
    "medusa_lm_head.pt",
    "model*.safetensors",
    "pytorch_model*.bin",
)


class HeadCheckpoint:
    """`Weights` that are taken once, so that what is left shows a part that the loader would have ignored."""

    def __init__(self, name: str, method: str) -> None:
        self._name, self._method = name, method
        folder = _locate(name)
        self.config = read_json(folder / "config.json")
        if (version := self.config.get(FORMAT_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
            self.refuse(f"its {FORMAT_KEY} is {version!r}, and this release reads {FORMAT_VERSION}")
        if not (paths := _weight_files(folder)):
            self.refuse(f"it has none of {', '.join(_WEIGHT_PATTERNS)}")
        self.tensors = {name: tensor for path in paths for name, tensor in _read_tensors(path).items()}

    def refuse(self, reason: str) -> NoReturn:
        raise StartupError(f"setting speculative.model: can't use {self._name} for {self._method}: {reason}")

    def size(self, key: str, default: int | None = None, lowest: int = 1) -> int:
        """An integer field of the config."""
        value = default if self.config.get(key) is None else self.config[key]
        if value is None:
            self.refuse(f"its config.json has no {key}")
        if type(value) is not int or value < lowest:
            self.refuse(f"its {key} must be an integer of at least {lowest}, not {value!r}")
        return value

    def expect(self, key: str, expected: int) -> None:
        """A field that, if the config has it, must be the target's."""
        if (value := self.size(key, expected)) != expected:
            self.refuse(f"its {key} is {value}, and the target's is {expected}")

    def take(self, name: str, *shape: int, integers: bool = False) -> Tensor:
        if name not in self.tensors:
            self.refuse(f"it has no tensor {name}")
        tensor = self.tensors.pop(name)
        if tensor.shape != shape:
            self.refuse(f"{name} has shape {tuple(tensor.shape)}, and the target needs {shape}")
        floats = (torch.bfloat16, torch.float16, torch.float32)
        if tensor.dtype not in ((torch.int32, torch.int64) if integers else floats):
            self.refuse(f"{name} is {tensor.dtype}")
        return tensor

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def read(self, shapes: Shapes) -> dict[str, Tensor]:
        return {name: self.take(name, *shape) for name, shape in shapes.items()}

    def check_all_taken(self, unused: Collection[str] = ()) -> None:
        if left := [name for name in self.tensors if name.rpartition(".")[2] not in unused]:
            self.refuse(f"its tensor {left[0]} is no part of the format")


def _locate(name: str) -> Path:
    try:
        if folder := hub.local_folder(name):
            return folder
        if (folder := hub.cached_folder(name)) and _weight_files(folder):
            return folder
        repository = hub.Repository(name)
        for pattern in _WEIGHT_PATTERNS:
            if not _weight_files(repository.folder):
                repository.fetch([pattern.replace("*", "")], [pattern])
        return repository.folder
    except StartupError as error:
        raise StartupError(f"setting speculative.model: {error}") from error


def _weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHT_PATTERNS)), [])


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content: Any = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # unpickling may raise anything
        reason = f"it is damaged, or holds more than tensors ({type(error).__name__})"
        raise StartupError(f"setting speculative.model: can't read {path}: {reason}") from error
    if not isinstance(content, dict) or not all(isinstance(each, Tensor) for each in content.values()):
        raise StartupError(f"setting speculative.model: {path} must hold a dictionary of tensors")
    return {str(name): tensor.detach() for name, tensor in content.items()}
