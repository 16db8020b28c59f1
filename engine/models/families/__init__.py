"""A description of each model family. This registry imports no torch, as the command line reads it too."""

from collections.abc import Mapping
from typing import Any, Literal

from radixserve.engine.models.quantized.methods import check_method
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
    "gpt_oss": "gpt_oss:GptOss",
    "gemma4_text": "gemma4:Gemma4",
    "gemma4_unified_text": "gemma4:Gemma4",
    "deepseek_v2": "deepseek:DeepseekV2",
    "deepseek_v3": "deepseek:DeepseekV3",
    "glm4_moe_lite": "deepseek:Glm4MoeLite",
    "youtu": "deepseek:Youtu",
    "qwen2_vl_text": "llama:Mistral",
    "qwen2_5_vl_text": "llama:Mistral",
    "qwen3_vl_text": "qwen3_vl:Qwen3VL",
    "qwen3_vl_moe_text": "qwen3_vl:Qwen3VLMoe",
}
_HYBRIDS = {
    "qwen3_5_text": "qwen3_5:Qwen35",
    "qwen3_5_moe_text": "qwen3_5:Qwen35Moe",
    "qwen3_next": "qwen3_5:Qwen3Next",
    "granitemoehybrid": "granitemoe:GraniteMoeHybrid",
    "nemotron_h": "nemotron_h:NemotronH",
    "lfm2": "lfm2:Lfm2",
}
FAMILIES |= _HYBRIDS
ENCODERS = {
    "bert": "bert:Bert",
    "distilbert": "bert:DistilBert",
    "roberta": "bert:Roberta",
    "xlm-roberta": "bert:Roberta",
    "mpnet": "bert:MPNet",
    "modernbert": "modernbert:ModernBert",
}
ENCODER_DECODERS = {"t5": "t5:T5", "bart": "bart:Bart", "whisper": "bart:Whisper"}
CAUSAL_HEADS, CLASSIFIER_HEAD = ("ForCausalLM", "LMHeadModel"), "ForSequenceClassification"
ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
# Checkpoints that hold towers beside a language model, which they leave as it is for text. With each, the
# language model's type if the config names none. Others may not leave it so: PaliGemma's prompt isn't causal.
MULTIMODAL = {
    **dict.fromkeys(("idefics3", "smolvlm", "llava", "llava_next"), "llama"),
    **dict.fromkeys(("llava_onevision", "internvl"), "qwen2"),
    "mistral3": "mistral",
    **{name: f"{name}_text" for name in ("gemma3", "gemma4", "gemma4_unified", "qwen2_vl", "qwen2_5_vl")},
    **{name: f"{name}_text" for name in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")},
}
ATTENTION_LAYER_TYPES = ("full_attention", "sliding_attention", "attention")


def find_family(config: Mapping[str, Any]) -> str | None:
    """The full name of a config.json's family, or None for a model that must run on transformers' code.

    Raises a StartupError that says why, if the config alone shows that the model can't be served.
    """
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise StartupError("unsupported model: its config.json names no model_type")
    if model_type in ENCODERS | ENCODER_DECODERS and not architecture_of(config).endswith(CAUSAL_HEADS):
        return _encoder_family(config, model_type)
    family = _language_family(config, model_type) if model_type in MULTIMODAL else _family(config, model_type)
    if stored_as := config.get("quantization_config"):
        check_method(stored_as)
        if not family:
            raise StartupError(
                f"quantized checkpoints need a built-in family, and {model_type} runs on transformers' code"
            )
    return family


def architecture_of(config: Mapping[str, Any]) -> str:
    """The class that a checkpoint was saved from, which names its head. A causal one wins."""
    names = [str(name) for name in config.get("architectures") or [""]]
    return next((name for name in names if name.endswith(CAUSAL_HEADS)), names[0])


def generates(config: Mapping[str, Any]) -> bool:
    """Whether a supported checkpoint has a head that predicts tokens."""
    name, model_type = architecture_of(config), config["model_type"]
    if model_type in MULTIMODAL or model_type in ENCODER_DECODERS or name.endswith(CAUSAL_HEADS):
        return True
    return not name and model_type not in ENCODERS


def _encoder_family(config: Mapping[str, Any], model_type: str) -> str:
    heads = (
        ("Model", "ForMaskedLM", "ForPreTraining", CLASSIFIER_HEAD)
        if model_type in ENCODERS
        else ("ForConditionalGeneration",)
    )
    if (name := architecture_of(config)) and not name.endswith(heads):
        raise StartupError(
            f"unsupported model: it is a {name}, but a {model_type} must end in {' or '.join(heads)}"
        )
    if config.get("quantization_config"):
        raise StartupError(
            f"quantized checkpoints of {model_type} are unsupported: use the original and set quantization"
        )
    return f"{__name__}.{(ENCODERS | ENCODER_DECODERS)[model_type]}"


def _family(config: Mapping[str, Any], model_type: str) -> str | None:
    if (
        config.get("use_bidirectional_attention") not in (None, False, "vision")
        or config.get("is_causal") is False
    ):
        raise StartupError("unsupported model: its attention is not causal")
    if config.get("alibi"):
        raise StartupError("unsupported model: its attention uses ALiBi")
    others = [each for each in config.get("layer_types") or () if each not in ATTENTION_LAYER_TYPES]
    if others and model_type not in _HYBRIDS:
        raise StartupError(
            f"unsupported model: it has {others[0]} layers, not only full or sliding attention"
        )
    activation = config.get(activation_key(model_type)) or "silu"
    fits_decoder = model_type in FAMILIES and activation in ACTIVATIONS and not config.get("mlp_bias")
    fits_decoder |= model_type in _HYBRIDS  # which refuse what they don't follow
    name = architecture_of(config)
    if name and not name.endswith((*CAUSAL_HEADS, *(("Model", CLASSIFIER_HEAD) if fits_decoder else ()))):
        raise StartupError(f"unsupported model type {model_type!r}: {name} is no causal language model")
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
    varying = {key for each in layers for key, value in each.items() if value not in (config.get(key), [])}
    return sorted(
        varying - {"head_dim", "num_key_value_heads"} if "gemma4" in config["model_type"] else varying
    )


def _language_family(config: Mapping[str, Any], model_type: str) -> str:
    text = {"model_type": MULTIMODAL[model_type], **(config.get("text_config") or {}), "architectures": None}
    if text["model_type"] == "ministral3":  # on its own it runs on transformers' code, with its whole context
        return f"{__name__}.llama:Mistral"
    if family := find_family(text):
        return family
    raise StartupError(
        f"unsupported model: its language model ({text['model_type']!r}) fits no built-in family"
    )
