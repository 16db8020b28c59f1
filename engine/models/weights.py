"""Read tensors from safetensors files, a few at a time."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from radixserve.engine.models.quantized import WeightFormat
from radixserve.engine.types.errors import StartupError

logger = logging.getLogger(__name__)

Shapes = Mapping[str, tuple[int, ...]]

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_KEPT_WIDE = (".gate.weight", ".router.weight", "_scale_inv", "_bias")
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
# Buffers that older code saved, scales for rounding activations, and heads beside the output head.
_UNUSED = re.compile(
    r"(inv_freq|cos_cached|sin_cached|position_ids|_extra_state|masked_bias|causal_mask|(attn|attention)\.bias)$"
    r"|\.activation_scale$"
    r"|^(model\.)?(mtp|mtp_layers|medusa_heads?|v_head|value_head|score)\."
)
_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")


class ShapeMismatch(StartupError):
    """A tensor isn't as large as the config says."""


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, shapes: Shapes) -> dict[str, Tensor]:
        """The named tensors, each checked to have its shape."""


class SafetensorsWeights:
    """The language model's tensors, under the names that it would have on its own.

    Files stay mapped only while their tensors live, so loading never holds a second copy of a model.
    """

    def __init__(
        self, paths: Sequence[Path], is_multimodal: bool, weight_format: WeightFormat | None = None
    ) -> None:
        stored = {name: path for path in paths for name in _open(path).keys()}  # noqa: SIM118
        bodies = (each for each in _BODY_PREFIXES for mark in _BODY_MARKS if each + mark in stored)
        body = next(bodies, "model.")
        self._format = weight_format
        self._places: dict[str, tuple[Path, str]] = {}
        self.has_towers = False
        for name, path in stored.items():
            if is_multimodal and TOWERS.match(name):
                self.has_towers = True
            elif name.removeprefix("language_model.").startswith("lm_head."):
                self._places[name.removeprefix("language_model.")] = path, name
            else:
                own = f"model.{name.removeprefix(body)}" if name.startswith(body) else name
                self._places[own] = path, name
        self.unread = set(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places or self._is_quantized(name)

    def read(self, shapes: Shapes) -> dict[str, Tensor]:
        read = partial(self._read_stored, cache(_open))
        return {
            name: self._format.widen(read, name, shape)
            if self._format and self._is_quantized(name)
            else read(name, shape, *_DTYPES.values())
            for name, shape in shapes.items()
        }

    def _is_quantized(self, name: str) -> bool:
        return self._format is not None and name + self._format.scale_suffix in self._places

    def _read_stored(
        self, open_file: Callable[[Path], Any], name: str, shape: tuple[int, ...], *dtypes: torch.dtype
    ) -> Tensor:
        if name not in self._places:
            raise StartupError(f"the checkpoint has no tensor {name}")
        self.unread.discard(name)
        path, stored_name = self._places[name]
        tensor: Tensor = open_file(path).get_tensor(stored_name)
        if tensor.shape != shape and not tensor.numel() == math.prod(shape) == 1:
            raise ShapeMismatch(f"{name} has shape {tuple(tensor.shape)}; the config needs {shape}")
        if tensor.dtype not in dtypes:
            allowed = " or ".join(str(each).removeprefix("torch.") for each in dtypes)
            raise StartupError(f"{name} is {tensor.dtype}; it must be {allowed}")
        return tensor.view(shape)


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
    tensors = (f.get_slice(n) for f in map(_open, paths) for n in f.keys() if not n.endswith(_KEPT_WIDE))  # noqa: SIM118
    names = {tensor.get_dtype() for tensor in tensors if len(tensor.get_shape()) in (2, 3)}
    dtypes = [_DTYPES[name] for name in names & _DTYPES.keys()]
    return reduce(torch.promote_types, dtypes) if dtypes else None


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise StartupError(f"can't read {path}: {error}") from error
