"""transformers' vision tower and projector, without the language model that comes with them."""

from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from radixserve.engine.models.families.vision import VISION_ARCHITECTURES
from radixserve.engine.models.pretrained import load_pretrained


class VisionTower:
    def __init__(self, folder: Path, config: Any, device: torch.device, dtype: torch.dtype) -> None:
        architecture = VISION_ARCHITECTURES[config.model_type]
        model_class = _without(getattr(transformers, architecture.model), architecture.left_out)
        self.device = device
        self._model, _ = load_pretrained(model_class, folder, device, dtype, config=_unquantized(config))
        self._takes = architecture.takes
        self.weight_bytes = sum(parameter.nbytes for parameter in self._model.parameters())
        # On the engine's stream, steps would queue behind an image.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @torch.inference_mode()
    def embed(self, tile: Tensor) -> Tensor:
        """A row, in host memory, for each placeholder. A tile goes alone, so no neighbour can change it."""
        with (
            torch.cuda.stream(self._stream) if self._stream else nullcontext(),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),  # or float32 patches are cut to tf32
        ):
            return self._features(tile.to(self.device, self._model.dtype)[None]).cpu()

    def _features(self, pixels: Tensor) -> Tensor:
        arguments = [pixels[None] if self._takes == "tiles" else pixels]
        if self._takes == "patches":
            arguments = [pixels.flatten(0, 2), torch.tensor([pixels.shape[:3]], device=self.device)]
        elif self._takes == "placed patches":
            places = torch.ones(pixels.shape[1:3], device=self.device).nonzero().flip(1)  # as x and y
            arguments = [pixels.flatten(1, 2), places[None]]
        elif self._takes == "any size":
            arguments.append(torch.tensor([pixels.shape[2:]], device=self.device))
        output = self._model.get_image_features(*arguments)
        # Qwen3-VL has further features, which are added to the outputs of the first layers.
        later = getattr(output, "deepstack_features", None) or ()
        later = [each if isinstance(each, Tensor) else each[0] for each in later]
        return torch.cat([output.pooler_output[0].flatten(0, -2), *later], 1)


def _without(model_class: Any, attributes: tuple[str, ...]) -> Any:
    """transformers builds a model without memory and then loads what it has, so these cost nothing."""

    def initialize(self: Any, config: Any) -> None:
        model_class.__init__(self, config)
        for attribute in attributes:
            delattr(self, attribute)

    members = {
        "__init__": initialize,
        "__module__": model_class.__module__,  # transformers renames old tensors only for its own classes
        "_keys_to_ignore_on_load_unexpected": [*attributes, "lm_head"],
    }
    return type(model_class.__name__, (model_class,), members)


def _unquantized(config: Any) -> Any:
    """Only the language model is quantized, and transformers would want its makers' libraries for that."""
    config = deepcopy(config)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    return config
