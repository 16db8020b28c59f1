"""The models that take images. The command line reads this too, so it imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class VisionArchitecture:
    """The names of transformers' parts for one kind of model."""

    processor: str
    model: str  # a class with `get_image_features`
    language_model: str  # its attribute that is left out, as our decoder does that work
    # Image processor options for `detail: "low"`. A model that has them cuts images into tiles.
    single_tile_options: Mapping[str, Any] = field(default_factory=dict)


_NO_SPLITTING = {"do_image_splitting": False}

VISION_ARCHITECTURES = {
    "idefics3": VisionArchitecture("Idefics3Processor", "Idefics3Model", "text_model", _NO_SPLITTING),
    # Its own processor lays images out just as this one does, but can't load without video libraries.
    "smolvlm": VisionArchitecture("Idefics3Processor", "SmolVLMModel", "text_model", _NO_SPLITTING),
    "llava": VisionArchitecture("LlavaProcessor", "LlavaModel", "language_model"),
}
_LLAVA_TOWERS = ("clip_vision_model", "siglip_vision_model")


def find_vision(config: Mapping[str, Any]) -> VisionArchitecture | None:
    """For a config.json, or None if we run no tower of its."""
    tower = (config.get("vision_config") or {}).get("model_type", _LLAVA_TOWERS[0])
    if config["model_type"] == "llava" and tower not in _LLAVA_TOWERS:
        return None
    return VISION_ARCHITECTURES.get(config["model_type"])
