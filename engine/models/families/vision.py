"""The models that take images. The command line reads this too, so it imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class VisionArchitecture:
    """The names of transformers' parts for one kind of model."""

    processor: str
    model: str  # a class with `get_image_features`
    left_out: tuple[str, ...] = ("language_model",)  # its attributes that we don't run
    # What the tower takes: a picture of one size, tiles of one, a picture of any size, a grid of patches,
    # or patches with the place of each.
    takes: Literal["picture", "tiles", "any size", "patches", "placed patches"] = "picture"
    low_detail_options: Mapping[str, Any] = field(default_factory=dict)  # of the image processor
    margin: str = ""  # text that the processor puts around an image, and tokenizes with its neighbours


_NO_SPLITTING = {"do_image_splitting": False}
_FEW_PATCHES = {"size": {"shortest_edge": 256**2, "longest_edge": 512**2}}
_QWEN_MODELS = {
    "qwen3_vl": "Qwen3VL",
    "qwen3_vl_moe": "Qwen3VLMoe",
    "qwen3_5": "Qwen3_5",
    "qwen3_5_moe": "Qwen3_5Moe",
}

VISION_ARCHITECTURES = {
    "idefics3": VisionArchitecture(
        "Idefics3Processor", "Idefics3Model", ("text_model",), "tiles", _NO_SPLITTING
    ),
    # Its own processor lays images out just as this one does, but can't load without video libraries.
    "smolvlm": VisionArchitecture(
        "Idefics3Processor", "SmolVLMModel", ("text_model",), "tiles", _NO_SPLITTING
    ),
    "llava": VisionArchitecture("LlavaProcessor", "LlavaModel"),
    "gemma3": VisionArchitecture("Gemma3Processor", "Gemma3Model", margin="\n\n"),
    "gemma4": VisionArchitecture(
        "Gemma4ImageProcessorPil",
        "Gemma4Model",
        ("language_model", "audio_tower", "embed_audio"),
        "placed patches",
        {"max_soft_tokens": 70},
    ),
    "mistral3": VisionArchitecture(
        "PixtralImageProcessorPil",
        "Mistral3Model",
        takes="any size",
        low_detail_options={"size": {"longest_edge": 512}},
    ),
    **{
        name: VisionArchitecture(
            "Qwen2VLImageProcessorPil", f"{model}Model", takes="patches", low_detail_options=_FEW_PATCHES
        )
        for name, model in _QWEN_MODELS.items()
    },
}
_LLAVA_TOWERS = ("clip_vision_model", "siglip_vision_model")


def find_vision(config: Mapping[str, Any]) -> VisionArchitecture | None:
    """For a config.json, or None if we run no tower of its."""
    tower = (config.get("vision_config") or {}).get("model_type", _LLAVA_TOWERS[0])
    if config["model_type"] == "llava" and tower not in _LLAVA_TOWERS:
        return None
    if config["model_type"] == "gemma4" and not config.get("vision_config"):
        return None
    return VISION_ARCHITECTURES.get(config["model_type"])
