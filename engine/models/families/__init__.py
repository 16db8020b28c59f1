"""A description of each model family. This registry imports no torch, as the command line reads it too."""

from collections.abc import Mapping
from typing import Any, Literal

from radixserve.engine.models.families.vision import VISION_ARCHITECTURES
from radixserve.engine.types.errors import StartupError

# By `model_type`: a module of this package, and a `Family` there.
FAMILIES = {
    "llama": "llama:Llama",
    "mistral": "llama:Mistral",
    "qwen2": "llama:Mistral",
    "qwen3": "llama:Qwen3",
    "phi3": "llama:Phi3",
    "gemma2": "gemma:Gemma2",
    "gemma3_text": "gemma:Gemma3",
    "granite": "granite:Granite",
    "granitemoe": "granitemoe:GraniteMoe",
    "mixtral": "mixtral:Mixtral",
    "qwen3_moe": "qwen3_moe:Qwen3Moe",
    "glm4_moe": "glm4_moe:Glm4Moe",
}
ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
# Checkpoints that hold a language model beside a vision tower, and its type if their config names none.
_MULTIMODAL = {**dict.fromkeys(VISION_ARCHITECTURES, "llama"), "gemma3": "gemma3_text"}
_LLAVA_TOWERS = ("clip_vision_model", "siglip_vision_model")
_LAYER_TYPES = ("full_attention", "sliding_attention", "attention")


def find_family(config: Mapping[str, Any]) -> str | None:
    """The full name of a config.json's family, or None for a model that must run on transformers' code.

    Raises a StartupError that says why, if the config alone shows that the model can't be served.
    """
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise StartupError("unsupported model: its config.json names no model_type")
    if config.get("quantization_config"):
        raise StartupError("quantized checkpoints are unsupported: use the original and set quantization")
    if model_type in _MULTIMODAL:
        return _language_family(config, model_type)
    if config.get("use_bidirectional_attention") or config.get("is_causal") is False:
        raise StartupError("unsupported model: its attention is not causal")
    if config.get("alibi"):
        raise StartupError("unsupported model: its attention uses ALiBi")
    if others := [each for each in config.get("layer_types") or () if each not in _LAYER_TYPES]:
        raise StartupError(
            f"unsupported model: it has {others[0]} layers, not only full or sliding attention"
        )
    architectures = config.get("architectures") or []
    if architectures and not any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures):
        raise StartupError(
            f"unsupported model type {model_type!r}: {architectures[0]} is no causal language model"
        )
    activation = config.get(activation_key(model_type)) or "silu"
    fits_decoder = model_type in FAMILIES and activation in ACTIVATIONS and not config.get("mlp_bias")
    if fits_decoder and (varying := _varying_by_layer(config)):
        raise StartupError(
            f"unsupported model: its per_layer_config sets {', '.join(varying)} for single layers"
        )
    return f"{__name__}.{FAMILIES[model_type]}" if fits_decoder else None


def activation_key(model_type: str) -> str:
    return "hidden_activation" if model_type.startswith("gemma") else "hidden_act"


def _varying_by_layer(config: Mapping[str, Any]) -> list[str]:
    overrides = config.get("per_layer_config")
    layers = (
        [each for each in overrides.values() if isinstance(each, dict)] if isinstance(overrides, dict) else []
    )
    return sorted(
        {key for each in layers for key, value in each.items() if value not in (config.get(key), [])}
    )


def _language_family(config: Mapping[str, Any], model_type: str) -> str:
    tower = (config.get("vision_config") or {}).get("model_type", _LLAVA_TOWERS[0])
    if model_type == "llava" and tower not in _LLAVA_TOWERS:
        raise StartupError(f"unsupported model: its vision tower is {tower!r}, not CLIP or SigLIP")
    text = {"model_type": _MULTIMODAL[model_type], **(config.get("text_config") or {}), "architectures": None}
    if family := find_family(text):
        return family
    raise StartupError(
        f"unsupported model: its language model ({text['model_type']!r}) fits no built-in family"
    )
