"""Read tensors from safetensors files, a few at a time."""

import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from radixserve.engine.types.errors import StartupError

logger = logging.getLogger(__name__)

Shapes = Mapping[str, tuple[int, ...]]

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_ROUTER = ".gate.weight"
# Where checkpoints keep the language model's body: multimodal ones of various ages, and bare ones.
_BODY_PREFIXES = (
    "model.",
    "language_model.model.",
    "model.language_model.",
    "language_model.",
    "model.text_model.",
    "",
)
_BODY_PARTS = ("embed_tokens.", "layers.", "norm.")
# Buffers that older code saved, and heads that read the final state beside the output head.
_UNUSED = re.compile(
    r"(inv_freq|cos_cached|sin_cached|position_ids|_extra_state|masked_bias|causal_mask|(attn|attention)\.bias)$"
    r"|^(model\.)?(mtp|mtp_layers|medusa_heads?|v_head|value_head|score)\."
)
_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, shapes: Shapes) -> dict[str, Tensor]:
        """The named tensors, each checked to have its shape."""


class SafetensorsWeights:
    """The language model's tensors, under the names that it would have on its own.

    Files stay mapped only while their tensors live, so loading never holds a second copy of a model.
    """

    def __init__(self, paths: Sequence[Path], is_multimodal: bool) -> None:
        stored = {name: path for path in paths for name in _open(path).keys()}  # noqa: SIM118
        body = next((each for each in _BODY_PREFIXES if f"{each}norm.weight" in stored), "model.")
        self._places: dict[str, tuple[Path, str]] = {}
        for name, path in stored.items():
            if name.removeprefix("language_model.").startswith("lm_head."):
                self._places[name.removeprefix("language_model.")] = path, name
            elif name.startswith(body) and (not is_multimodal or name[len(body) :].startswith(_BODY_PARTS)):
                self._places[f"model.{name.removeprefix(body)}"] = path, name
            elif not is_multimodal:
                self._places[name] = path, name
        self.unread = set(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, shapes: Shapes) -> dict[str, Tensor]:
        if missing := [name for name in shapes if name not in self]:
            raise StartupError(f"the checkpoint has no tensor {missing[0]}")
        self.unread -= shapes.keys()
        places = {name: self._places[name] for name in shapes}
        files = {path: _open(path) for path in {path for path, _ in places.values()}}
        tensors = {name: files[path].get_tensor(stored) for name, (path, stored) in places.items()}
        for name, tensor in tensors.items():
            if tensor.shape != shapes[name]:
                raise StartupError(f"{name} has shape {tuple(tensor.shape)}; the config needs {shapes[name]}")
            if tensor.dtype not in _DTYPES.values():
                raise StartupError(f"{name} is {tensor.dtype}; weights must be bfloat16, float16 or float32")
        return tensors


def refuse_unread(names: Iterable[str], config: Any) -> None:
    """A tensor that the config has no place for shows a model that isn't what its config calls it."""
    unread = sorted(name for name in names if not _UNUSED.search(name))
    num_layers = getattr(config, "num_hidden_layers", math.inf)
    later = [name for name in unread if (layer := _LAYER.search(name)) and int(layer[1]) >= num_layers]
    if extra := sorted(set(unread) - set(later)):
        listed = ", ".join(extra[:3]) + (f" and {len(extra) - 3} more" if len(extra) > 3 else "")
        raise StartupError(
            f"unsupported model: it has tensors that {config.model_type} has no use for: {listed}"
        )
    if later:  # for multi-token prediction, or cut off by the config
        logger.warning(
            "Only the config's %d layers are run, and not %s or those after it", num_layers, later[0]
        )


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
