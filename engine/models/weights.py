"""Read a checkpoint's tensors, a few at a time."""

import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from radixserve.engine.models.quantized.layouts import QuantizedFolder, Shape
from radixserve.engine.models.quantized.rounding import can_round, choose_bits, rounded
from radixserve.engine.models.tensor_files import FLOAT_TYPES, open_tensors, read_headers
from radixserve.engine.types.errors import StartupError
from radixserve.kernels.formats.rows import as_floats

logger = logging.getLogger(__name__)

Shapes = Mapping[str, tuple[int, ...]]

_KEPT_WIDE = (".gate.weight", ".router.weight", "_scale_inv", "_scale", ".scales", "_bias")
# Where checkpoints keep the language model's body: multimodal ones of various ages, and bare ones.
_BODY_PREFIXES = (
    "model.",
    "language_model.model.",
    "model.language_model.",
    "language_model.",
    "model.text_model.",
    "backbone.",
    "",
)
_BODY_MARKS = ("embed_tokens.weight", "norm.weight", "norm_f.weight")
# What a multimodal checkpoint holds for images, video and sound.
TOWERS = re.compile(
    r"(model\.)?(visual|vision_\w+|audio_tower|embed_vision|embed_audio|connector|multi_modal_projector"
    r"|image_newline)\b"
)
# Buffers that older code saved, scales for rounding activations and KV, and heads beside the output head.
_UNUSED = re.compile(
    r"(inv_freq|cos_cached|sin_cached|position_ids|_extra_state|masked_bias|causal_mask|(attn|attention)\.bias)$"
    r"|\.(activation_scale|(input|output)_(global_scale|scale|scale_ub|zero_point)|[qkv]_(scale|zero_point)|kv_scale)$"
    r"|^(model\.)?(mtp|mtp_layers|medusa_heads?|v_head|value_head|score)\."
)
_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")


class ShapeMismatch(StartupError):
    """A tensor isn't as large as the config says."""


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, shapes: Shapes) -> dict[str, Tensor]:
        """The named tensors, each checked to have its shape."""


class Checkpoint:
    """`Weights` whose matrices may be more than tensors."""

    unread: set[str]
    has_vision_tower = False  # of floats, which is all that transformers' code can run here

    def __contains__(self, name: str) -> bool:
        raise NotImplementedError

    def read(self, shapes: Shapes) -> dict[str, Tensor]:
        return {name: as_floats(each) for name, each in self.read_matrices(shapes).items()}

    def read_matrices(self, shapes: Shapes, transposed: bool = False) -> dict[str, Any]:
        """Tensors or `MatrixRows`. A shape ends in outputs and inputs, even if it is stored `transposed`."""
        raise NotImplementedError


def is_of_vision(name: str) -> bool:
    """Whether a tensor is of the one tower that we run."""
    return bool(TOWERS.match(name)) and "audio" not in name


def read_matrices(weights: Weights, shapes: Shapes, transposed: bool = False) -> dict[str, Any]:
    if isinstance(weights, Checkpoint):
        return weights.read_matrices(shapes, transposed)
    if not transposed:
        return weights.read(shapes)
    return {name: each.mT for name, each in weights.read({n: _swapped(s) for n, s in shapes.items()}).items()}


class RoundedWeights(Checkpoint):
    """Gives matrices of floats as `int4_k`."""

    def __init__(self, weights: Weights, config: Any) -> None:
        self._weights, self._sizes = weights, (config.num_hidden_layers, config.hidden_size)
        self.unread = weights.unread if isinstance(weights, Checkpoint) else set()

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def read(self, shapes: Shapes) -> dict[str, Tensor]:
        return self._weights.read(shapes)

    def read_matrices(self, shapes: Shapes, transposed: bool = False) -> dict[str, Any]:
        matrices = read_matrices(self._weights, shapes, transposed)
        for name, each in matrices.items():
            if isinstance(each, Tensor) and can_round(each.shape):
                matrices[name] = rounded(each, choose_bits(name, *self._sizes))
        return matrices


class FolderWeights(Checkpoint):
    """The language model's tensors, under the names that it would have on its own.

    Safetensors stay mapped only while their tensors live, so loading never holds a second copy of a model.
    """

    def __init__(
        self, paths: Sequence[Path], is_multimodal: bool, quantized: QuantizedFolder | None = None
    ) -> None:
        self._pickles = {path: open_tensors(path) for path in paths if path.suffix == ".bin"}  # slow to open
        files = {path: self._pickles.get(path) or open_tensors(path) for path in paths}
        stored = {name: path for path, file in files.items() for name in file.keys()}  # noqa: SIM118
        bodies = (each for each in _BODY_PREFIXES for mark in _BODY_MARKS if each + mark in stored)
        body = next(bodies, "model.")
        self._quantized = quantized
        self._places: dict[str, tuple[Path, str]] = {}
        for name, path in stored.items():
            if is_multimodal and TOWERS.match(name):
                continue
            if name.removeprefix("language_model.").startswith("lm_head."):
                self._places[name.removeprefix("language_model.")] = path, name
            else:
                own = f"model.{name.removeprefix(body)}" if name.startswith(body) else name
                self._places[own] = path, name
        of_vision = [name for name in stored if is_multimodal and is_of_vision(name)]
        self.has_vision_tower = bool(of_vision) and not any(map(QuantizedFolder.is_mark, of_vision))
        self.unread = set(self._places)
        # AutoGPTQ gives every matrix a bias, of zeros where the model has none.
        read = _OpenFiles(self._places, files, set())
        for name in [
            name.removesuffix("qweight") + "bias" for name in self._places if name.endswith(".qweight")
        ]:
            if name in self._places and not read(name, None, *FLOAT_TYPES.values()).any():
                self.unread.discard(name)

    def __contains__(self, name: str) -> bool:
        return name in self._places or bool(self._quantized and self._quantized.holds(self._places, name))

    def read_matrices(self, shapes: Shapes, transposed: bool = False) -> dict[str, Any]:
        stored = _OpenFiles(self._places, dict(self._pickles), self.unread)

        def read(name: str, shape: tuple[int, ...]) -> Any:
            if self._quantized and len(shape) > 1 and self._quantized.holds(stored, name):
                return self._quantized.read(stored, name, shape, transposed)
            tensor = stored(name, _swapped(shape) if transposed else shape, *FLOAT_TYPES.values())
            return tensor.mT if transposed else tensor

        return {name: read(name, shape) for name, shape in shapes.items()}


class _OpenFiles:
    def __init__(
        self, places: Mapping[str, tuple[Path, str]], files: dict[Path, Any], unread: set[str]
    ) -> None:
        self._places, self._files, self._unread = places, files, unread

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __call__(self, name: str, shape: Shape | None, *dtypes: torch.dtype) -> Tensor:
        if name not in self._places:
            raise StartupError(f"the checkpoint has no tensor {name}")
        self._unread.discard(name)
        path, stored_name = self._places[name]
        if path not in self._files:
            self._files[path] = open_tensors(path)
        tensor: Tensor = self._files[path].get_tensor(stored_name)
        if tensor.dtype not in dtypes:
            allowed = " or ".join(str(each).removeprefix("torch.") for each in dtypes)
            raise StartupError(f"{name} is {tensor.dtype}; it must be {allowed}")
        if shape is None:
            return tensor
        if tensor.numel() == 1 and set(shape) <= {1}:
            return tensor.view([1] * len(shape))
        check_shape(name, tensor.shape, shape)
        return tensor


def check_shape(name: str, found: Sequence[int], shape: Shape) -> None:
    if len(found) != len(shape) or any(
        size not in (None, own) for own, size in zip(found, shape, strict=True)
    ):
        raise ShapeMismatch(
            f"{name} has shape {tuple(found)}; the config needs {shape}".replace("None", "any")
        )


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], shape[-1], shape[-2]


def predicts_later_tokens(name: str, config: Any) -> bool:
    """Whether a tensor is an MTP head's, or at any rate past the config's last layer."""
    layer = _LAYER.search(name)
    return name.startswith("mtp.") or bool(
        layer and int(layer[1]) >= getattr(config, "num_hidden_layers", math.inf)
    )


def refuse_unread(names: Iterable[str], config: Any) -> None:
    """A tensor that the config has no place for shows a model that isn't what its config calls it."""
    unread = sorted(name for name in names if not _UNUSED.search(name))
    later = [name for name in unread if predicts_later_tokens(name, config)]
    if extra := sorted(set(unread) - set(later)):
        listed = ", ".join(extra[:3]) + (f" and {len(extra) - 3} more" if len(extra) > 3 else "")
        raise StartupError(
            f"unsupported model: it has tensors that {config.model_type} has no use for: {listed}"
        )
    if later and not getattr(config, "num_nextn_predict_layers", 0):  # or they are for multi-token prediction
        logger.warning(
            "Only the config's %d layers are run, and not %s or those after it",
            config.num_hidden_layers,
            later[0],
        )


def stored_dtype(paths: Sequence[Path]) -> torch.dtype | None:
    """The narrowest type that holds every matrix exactly. Norms, biases and routers may stay wider."""
    headers = (
        header for path in paths for header in read_headers(path) if not header.name.endswith(_KEPT_WIDE)
    )
    names = {header.dtype for header in headers if len(header.shape) in (2, 3)}
    dtypes = [FLOAT_TYPES[name] for name in names & FLOAT_TYPES.keys()]
    return reduce(torch.promote_types, dtypes) if dtypes else None
