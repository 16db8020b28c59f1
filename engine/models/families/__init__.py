"""How each model family differs from Llama. All else is read from the model's config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from radixserve.engine.models.families.vision import VISION_ARCHITECTURES
from radixserve.engine.types.errors import StartupError

# Fields of LayerWeights, and where a layer of the checkpoint keeps them. Fields that name one tensor
# are its consecutive rows.
_LLAMA = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
_SANDWICH_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_FUSED = dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj") | dict.fromkeys(
    ("gate", "up"), "mlp.gate_up_proj"
)


@dataclass(frozen=True)
class Family:
    modules: Mapping[str, str]
    has_windows: bool = False  # whether the config's sliding_window means anything to this family
    norm_offset: float = 0.0  # added to every norm weight
    scales_embeddings: bool = False  # by the square root of the hidden size
    caps_scores: bool = False  # whether the config's attn_logit_softcapping does anything


FAMILIES = {
    "llama": Family(_LLAMA),
    "mistral": Family(_LLAMA, has_windows=True),
    "qwen2": Family(_LLAMA, has_windows=True),
    "qwen3": Family(_LLAMA | _HEAD_NORMS, has_windows=True),
    "phi3": Family(_LLAMA | _FUSED, has_windows=True),
    "gemma2": Family(
        _LLAMA | _SANDWICH_NORMS, has_windows=True, norm_offset=1.0, scales_embeddings=True, caps_scores=True
    ),
    "gemma3_text": Family(
        _LLAMA | _SANDWICH_NORMS | _HEAD_NORMS, has_windows=True, norm_offset=1.0, scales_embeddings=True
    ),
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


def find_family(config: Mapping[str, Any]) -> Family | None:
    """The family of a config.json, or None for a model that must run on transformers' code.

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
    activation = config.get("hidden_activation") or config.get("hidden_act") or "silu"
    fits_decoder = model_type in FAMILIES and activation in ACTIVATIONS and not config.get("mlp_bias")
    return FAMILIES[model_type] if fits_decoder else None


def _language_family(config: Mapping[str, Any], model_type: str) -> Family:
    tower = (config.get("vision_config") or {}).get("model_type", _LLAVA_TOWERS[0])
    if model_type == "llava" and tower not in _LLAVA_TOWERS:
        raise StartupError(f"unsupported model: its vision tower is {tower!r}, not CLIP or SigLIP")
    text = {"model_type": _MULTIMODAL[model_type], **(config.get("text_config") or {}), "architectures": None}
    if family := find_family(text):
        return family
    raise StartupError(
        f"unsupported model: its language model ({text['model_type']!r}) fits no built-in family"
    )
