"""How each model family differs from Llama. All else is read from the model's config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from radixserve.engine.errors import StartupError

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


FAMILIES = {
    "llama": Family(_LLAMA),
    "mistral": Family(_LLAMA, has_windows=True),
    "qwen2": Family(_LLAMA, has_windows=True),
    "qwen3": Family(_LLAMA | _HEAD_NORMS, has_windows=True),
    "phi3": Family(_LLAMA | _FUSED, has_windows=True),
    "gemma2": Family(_LLAMA | _SANDWICH_NORMS, has_windows=True, norm_offset=1.0, scales_embeddings=True),
    "gemma3_text": Family(
        _LLAMA | _SANDWICH_NORMS | _HEAD_NORMS, has_windows=True, norm_offset=1.0, scales_embeddings=True
    ),
}


def find_family(config: Mapping[str, Any]) -> Family:
    """The family of a config.json, or a StartupError that says why the model can't be served."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise StartupError(f"unsupported model type {model_type!r}: radixserve runs {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        raise StartupError("quantized checkpoints are unsupported: use the original and set quantization")
    if config.get("mlp_bias"):
        raise StartupError("unsupported model: its MLP has biases")
    if config.get("use_bidirectional_attention"):
        raise StartupError("unsupported model: its attention is not causal")
    architectures = config.get("architectures") or []
    if architectures and not any(name.endswith("ForCausalLM") for name in architectures):
        raise StartupError(f"unsupported model: {architectures[0]} doesn't generate text")
    return FAMILIES[model_type]
