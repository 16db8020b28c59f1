"""Read tensors from safetensors files, a few at a time."""

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from radixserve.engine.types.errors import StartupError

Shapes = Mapping[str, tuple[int, ...]]

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_ROUTER = ".gate.weight"
# Where multimodal checkpoints of various ages keep what a plain one has under "model.".
_BODY_PREFIXES = ("language_model.model.", "model.language_model.", "language_model.", "model.text_model.")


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
            if tensor.dtype not in _DTYPES.values():
                raise StartupError(f"{name} is {tensor.dtype}; weights must be bfloat16, float16 or float32")
        return tensors


class LanguageWeights:
    """The language model of a multimodal checkpoint, under the names that it would have on its own."""

    def __init__(self, whole: Weights) -> None:
        self._whole = whole
        self._body = next(
            (each for each in _BODY_PREFIXES if f"{each}embed_tokens.weight" in whole), "model."
        )
        self._head = "language_model." if "language_model.lm_head.weight" in whole else ""

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._whole

    def read(self, shapes: Shapes) -> dict[str, Tensor]:
        tensors = self._whole.read({self._stored_name(name): shape for name, shape in shapes.items()})
        return {name: tensors[self._stored_name(name)] for name in shapes}

    def _stored_name(self, name: str) -> str:
        return self._body + name.removeprefix("model.") if name.startswith("model.") else self._head + name


def stored_dtype(paths: Sequence[Path]) -> torch.dtype | None:
    """The narrowest type that holds every matrix exactly. Norms, biases and routers may stay wider."""
    tensors = (f.get_slice(n) for f in map(_open, paths) for n in f.keys() if not n.endswith(_ROUTER))  # noqa: SIM118
    names = {tensor.get_dtype() for tensor in tensors if len(tensor.get_shape()) in (2, 3)}
    dtypes = [_DTYPES[name] for name in names & _DTYPES.keys()]
    return reduce(torch.promote_types, dtypes) if dtypes else None


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise StartupError(f"can't read {path}: {error}") from error
