"""Tiny configs of the families with recurrent layers, sinks, shared KV or latent attention."""

from tests.tiny_models import save_tiny_model

_QWEN = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
    "partial_rotary_factor": 0.5,
}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 40}
_QWEN_EXPERTS = {"num_experts": 5, "shared_expert_intermediate_size": 24, **_EXPERTS}
HYBRIDS = {
    "qwen3_5_text": _QWEN | {"attention_bias": True},
    "qwen3_5_moe_text": _QWEN | _QWEN_EXPERTS,
    "qwen3_next": _QWEN | _QWEN_EXPERTS | {"mlp_only_layers": [2], "norm_topk_prob": False},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "hidden_size": 48,
        "mamba_n_heads": 8,
        "mamba_d_state": 20,
        "mamba_proj_bias": True,
        "num_local_experts": 5,
        "shared_intermediate_size": 24,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.6,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M-*EM",
        "num_hidden_layers": 5,
        "head_dim": 24,
        "mamba_num_heads": 6,
        "mamba_head_dim": 10,
        "ssm_state_size": 12,
        "n_groups": 2,
        "n_routed_experts": 6,
        "moe_shared_expert_intermediate_size": 24,
        "routed_scaling_factor": 0.5,
        **_EXPERTS,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_multiple_of": 12},
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 40,
    "qk_rope_head_dim": 12,
    "qk_nope_head_dim": 20,
    "v_head_dim": 18,
}
_DEEPSEEK = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 6,
    "n_group": 3,
    "topk_group": 2,
    **_LATENT,
    **_EXPERTS,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 12,
    "head_dim": 24,
    "global_head_dim": 48,
    "vocab_size_per_layer_input": 512,
    "final_logit_softcapping": 3.0,
}
# By a name that starts with the model's type.
ATTENTION = {
    "gpt_oss": {"sliding_window": 12, "head_dim": 24, "num_local_experts": 5, "rope_parameters": _YARN},
    "gemma4_text": _GEMMA4
    | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 12, "use_double_wide_mlp": True},
    "gemma4_text with experts": _GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40},
    "deepseek_v3": _DEEPSEEK
    | {"q_lora_rank": 28, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None},
    "glm4_moe_lite": _DEEPSEEK | {"q_lora_rank": 28},
    "youtu": _LATENT | {"q_lora_rank": 28, "tie_word_embeddings": False},
}
RECENT = HYBRIDS | ATTENTION


def save_recent_model(folder, name, **config):
    return save_tiny_model(folder, name.split()[0], **RECENT[name] | config)
