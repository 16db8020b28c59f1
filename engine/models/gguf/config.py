"""From a GGUF file's metadata to the config.json of the same model."""

from collections.abc import Callable, Mapping
from typing import Any

from radixserve.engine.types.errors import StartupError

Config = dict[str, Any]

_COMMON = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "head_dim": "attention.key_length",
    "num_experts_per_tok": "expert_used_count",
}
_SIGMOID_EXPERTS = {
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "first_k_dense_replace": "leading_dense_block_count",
}
_YARN = {
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
    "truncate": "yarn_truncate",
}
# Keys that restate others, or are only for images, or that llama.cpp ignores too.
_UNNEEDED = (
    *("vocab_size", "attention.value_length", "attention.layer_norm_epsilon", "use_parallel_residual"),
    *("rope.scaling.finetuned", "rope.dimension_sections", "n_deepstack_layers", "deepstack_mapping"),
    *(
        "expert_count",
        "expert_gating_func",
        "expert_shared_feed_forward_length",
        "expert_feed_forward_length",
    ),
    *(
        "expert_group_count",
        "expert_group_used_count",
        "attention.value_length_swa",
        "rope.dimension_count_swa",
    ),
)


class Metadata:
    """A model's own keys, without the architecture's name before them, and its tensors that are settings."""

    def __init__(
        self, fields: Mapping[str, Any], shapes: Mapping[str, Any], tables: Mapping[str, list[float]]
    ) -> None:
        self._fields, self.shapes, self.tables = fields, shapes, tables
        self.unread = set(fields).difference(_UNNEEDED)
        self.num_layers: int = self["block_count"] - self.get("nextn_predict_layers", 0)

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise StartupError(f"it lacks the key {key}")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return self._fields.get(key, default)

    def each_layer(self, key: str) -> list[Any]:
        value = self[key]
        return value[: self.num_layers] if isinstance(value, list) else [value] * self.num_layers

    def pick(self, keys: Mapping[str, str]) -> Config:
        """Those that the file has. Of a value for each layer, the largest, since the others are then 0."""
        values = {name: self.get(key) for name, key in keys.items()}
        return {
            name: max(each) if isinstance(each, list) else each
            for name, each in values.items()
            if each is not None
        }

    def layer_types(self, recurrent: str) -> list[str]:
        return [
            "full_attention" if heads else recurrent for heads in self.each_layer("attention.head_count_kv")
        ]

    @property
    def head_dim(self) -> int:
        return int(
            self.get("attention.key_length")
            or self["embedding_length"] // max(self.each_layer("attention.head_count"))
        )

    def rope(self, is_partial: bool = False) -> Config:
        rope = {"rope_type": "default", "rope_theta": self.get("rope.freq_base", 10000.0)}
        if is_partial:
            rope["partial_rotary_factor"] = self["rope.dimension_count"] / self.head_dim
        original = self.get("rope.scaling.original_context_length") or self["context_length"]
        if (kind := self.get("rope.scaling.type", "none")) in ("linear", "yarn"):
            rope |= {"rope_type": kind, "factor": self["rope.scaling.factor"]}
        elif kind not in ("none", "longrope"):
            raise StartupError(f"its rope.scaling.type is {kind!r}")
        if kind == "yarn":
            rope |= self.pick({name: f"rope.scaling.{key}" for name, key in _YARN.items()})
            rope["original_max_position_embeddings"] = original
        if "rope_freqs.weight" in self.tables:  # Llama 3's scaling, worked out for each frequency
            return rope | _divided(self.tables["rope_freqs.weight"], self["context_length"])
        if short := self.tables.get("rope_factors_short.weight"):
            rope |= _divided(short, original) | {"long_factor": self.tables["rope_factors_long.weight"]}
            rope |= {
                "attention_factor": self.get("rope.scaling.attn_factor", 1.0),
                "factor": self["context_length"] / original,
            }
        return rope


def _divided(factors: list[float], length: int) -> Config:
    """LongRoPE is the one type that takes a divisor for each frequency."""
    rope = {"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1.0}
    return rope | {"original_max_position_embeddings": length, "factor": 1.0}


def _llama(file: Metadata) -> Config:
    if experts := file.get("expert_count"):
        return {"model_type": "mixtral", "num_local_experts": experts}
    return {"model_type": "llama"}


def _mistral3(file: Metadata) -> Config:
    rope = file.rope()
    if multiplier := file.get("rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    rope |= file.pick({"llama_4_scaling_beta": "attention.temperature_scale"})
    return {"model_type": "mistral", "sliding_window": None, "rope_parameters": rope}


def _qwen3_moe(file: Metadata) -> Config:
    keys = {"num_experts": "expert_count", "moe_intermediate_size": "expert_feed_forward_length"}
    return {"model_type": "qwen3_moe", "norm_topk_prob": True, **file.pick(keys)}


def _qwen3_5(file: Metadata) -> Config:
    interval, heads = file.get("full_attention_interval", 4), file["ssm.time_step_rank"]
    recurrent = file.get("attention.recurrent_layers") or [
        (index + 1) % interval for index in range(file.num_layers)
    ]
    config = {
        "model_type": "qwen3_5_text",
        "layer_types": [
            "linear_attention" if each else "full_attention" for each in recurrent[: file.num_layers]
        ],
        "linear_conv_kernel_dim": file["ssm.conv_kernel"],
        "linear_key_head_dim": file["ssm.state_size"],
        "linear_num_key_heads": file["ssm.group_count"],
        "linear_num_value_heads": heads,
        "linear_value_head_dim": file["ssm.inner_size"] // heads,
        "rope_parameters": file.rope(is_partial=True),
    }
    if not file.get("expert_count"):
        return config
    shared = {"shared_expert_intermediate_size": file["expert_shared_feed_forward_length"]}
    return config | _qwen3_moe(file) | shared | {"model_type": "qwen3_5_moe_text"}


def _phi3(file: Metadata) -> Config:
    return {
        "model_type": "phi3",
        "sliding_window": file.get("attention.sliding_window") or None,
        "original_max_position_embeddings": file.get("rope.scaling.original_context_length")
        or file["context_length"],
        "rope_parameters": file.rope(is_partial=True),
    }


def _gemma(file: Metadata, layers_of_27b: int) -> Config:
    """The file doesn't say how scores are scaled. Only the 27B models don't go by the size of a head."""
    is_27b = file.num_layers == layers_of_27b
    return {
        "query_pre_attn_scalar": file["embedding_length"] // file["attention.head_count"]
        if is_27b
        else file.head_dim,
        "final_logit_softcapping": file.get("final_logit_softcapping"),
        "sliding_window": file.get("attention.sliding_window"),
    }


def _gemma2(file: Metadata) -> Config:
    return _gemma(file, 46) | {
        "model_type": "gemma2",
        "attn_logit_softcapping": file.get("attn_logit_softcapping"),
    }


def _gemma3(file: Metadata) -> Config:
    config = _gemma(file, 62)
    period = file.get("attention.sliding_window_pattern", 6) if config["sliding_window"] else 1
    return (
        config
        | _windows(file, [(index + 1) % period for index in range(file.num_layers)], file.rope())
        | {"model_type": "gemma3_text"}
    )


def _windows(file: Metadata, slides: list[Any], full_rope: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", 10000.0)}
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "rope_parameters": {"full_attention": full_rope, "sliding_attention": local},
    }


def _gemma4(file: Metadata) -> Config:
    slides, divisors = file["attention.sliding_window_pattern"], file.tables["rope_freqs.weight"]
    rope = {"rope_type": "proportional", "rope_theta": file["rope.freq_base"]}
    rope["partial_rotary_factor"] = divisors.count(1.0) / len(divisors)
    heads, widths = file.each_layer("attention.head_count_kv"), file.each_layer("feed_forward_length")
    full = {index: heads[index] for index, each in enumerate(slides) if not each}
    config = _windows(file, slides, rope) | {
        "model_type": "gemma4_text",
        "head_dim": file["attention.key_length_swa"],
        "num_key_value_heads": heads[slides.index(True)],
        "per_layer_config": {
            str(index): {"head_dim": file.head_dim, "num_key_value_heads": own} for index, own in full.items()
        },
        "attention_k_eq_v": f"blk.{min(full)}.attn_v.weight" not in file.shapes,
        "intermediate_size": min(widths),
        "use_double_wide_mlp": min(widths) < max(widths),
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "vocab_size_per_layer_input": file.shapes.get("per_layer_token_embd.weight", [0])[0],
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
        "final_logit_softcapping": file.get("final_logit_softcapping"),
        "sliding_window": file["attention.sliding_window"],
    }
    experts = {
        "num_experts": "expert_count",
        "top_k_experts": "expert_used_count",
        "moe_intermediate_size": "expert_feed_forward_length",
    }
    return config | file.pick(experts) | {"enable_moe_block": bool(file.get("expert_count"))}


def _granite(file: Metadata) -> Config:
    scales = {
        "attention_multiplier": "attention.scale",
        "embedding_multiplier": "embedding_scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    }
    experts = file.get("expert_count", 0)
    return {
        "model_type": "granitemoe" if experts else "granite",
        "num_local_experts": experts,
        **file.pick(scales),
    }


def _granite_hybrid(file: Metadata) -> Config:
    heads, size = file["ssm.time_step_rank"], file["ssm.inner_size"]
    return _granite(file) | {
        "model_type": "granitemoehybrid",
        "layer_types": file.layer_types("linear_attention"),
        "shared_intermediate_size": file["expert_shared_feed_forward_length"],
        "position_embedding_type": "rope" if file.get("rope.scaling.finetuned") else "nope",
        "mamba_n_heads": heads,
        "mamba_d_head": size // heads,
        "mamba_expand": size // file["embedding_length"],
        **file.pick(
            {
                "mamba_d_conv": "ssm.conv_kernel",
                "mamba_n_groups": "ssm.group_count",
                "mamba_d_state": "ssm.state_size",
            }
        ),
    }


def _sigmoid_experts(file: Metadata) -> Config:
    return file.pick(_SIGMOID_EXPERTS) | {
        "n_group": file.get("expert_group_count", 1),
        "topk_group": file.get("expert_group_used_count", 1),
        "norm_topk_prob": file.get("expert_weights_norm", False),
        "routed_scaling_factor": file.get("expert_weights_scale", 1.0),
        "num_nextn_predict_layers": file.get("nextn_predict_layers", 0),
    }


def _nemotron_h(file: Metadata) -> Config:
    file.get("rope.dimension_count")  # it has no RoPE
    feed_forward = "moe" if file.get("expert_count") else "mlp"
    kinds = zip(file.layer_types("linear_attention"), file.each_layer("feed_forward_length"), strict=True)
    keys = {
        "layer_norm_epsilon": "attention.layer_norm_epsilon",
        "conv_kernel": "ssm.conv_kernel",
        "n_groups": "ssm.group_count",
        "ssm_state_size": "ssm.state_size",
        "mamba_num_heads": "ssm.time_step_rank",
        "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
        "moe_latent_size": "moe_latent_size",
    }
    return (
        _sigmoid_experts(file)
        | file.pick(keys)
        | {
            "model_type": "nemotron_h",
            "layers_block_type": [feed_forward if width else mixer for mixer, width in kinds],
            "mamba_head_dim": file["ssm.inner_size"] // file["ssm.time_step_rank"],
        }
    )


def _glm4_moe(file: Metadata) -> Config:
    has_head_norms = "blk.0.attn_q_norm.weight" in file.shapes
    config = {
        "model_type": "glm4_moe",
        "use_qk_norm": has_head_norms,
        "rope_parameters": file.rope(is_partial=True),
    }
    return _sigmoid_experts(file) | config


def _deepseek(file: Metadata) -> Config:
    turned, rope = file["rope.dimension_count"], file.rope()
    if multiplier := file.get("rope.scaling.yarn_log_multiplier"):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * multiplier)
    has_bias = any(name.endswith("exp_probs_b.bias") for name in file.shapes)
    return _sigmoid_experts(file) | {
        "model_type": "deepseek_v3" if has_bias or not file.get("expert_count") else "deepseek_v2",
        "num_key_value_heads": file["attention.head_count"],
        "head_dim": turned,
        "q_lora_rank": file.get("attention.q_lora_rank"),
        "kv_lora_rank": file["attention.kv_lora_rank"],
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": (file.get("attention.key_length_mla") or file.head_dim) - turned,
        "v_head_dim": file.get("attention.value_length_mla") or file["attention.value_length"],
        "rope_parameters": rope,
    }


def _gpt_oss(file: Metadata) -> Config:
    keys = {"num_local_experts": "expert_count", "sliding_window": "attention.sliding_window"}
    rope = file.rope()
    rope = {"truncate": False, **rope} if rope["rope_type"] == "yarn" else rope
    return {"model_type": "gpt_oss", "rope_parameters": rope, **file.pick(keys)}


def _lfm2(file: Metadata) -> Config:
    return {
        "model_type": "lfm2",
        "layer_types": file.layer_types("conv"),
        "conv_L_cache": file["shortconv.l_cache"],
        "norm_eps": file["attention.layer_norm_rms_epsilon"],
        "block_auto_adjust_ff_dim": False,
    }


_ARCHITECTURES: dict[str, Callable[[Metadata], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    **dict.fromkeys(("qwen2", "qwen2vl"), lambda _: {"model_type": "qwen2"}),
    **dict.fromkeys(("qwen3", "qwen3vl"), lambda _: {"model_type": "qwen3"}),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), _qwen3_moe),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _qwen3_5),
    "phi3": _phi3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    **dict.fromkeys(("granite", "granitemoe"), _granite),
    "granitehybrid": _granite_hybrid,
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _nemotron_h),
    "glm4moe": _glm4_moe,
    "deepseek2": _deepseek,
    "gpt-oss": _gpt_oss,
    "lfm2": _lfm2,
}


def check_architecture(name: str) -> None:
    if name not in _ARCHITECTURES:
        raise StartupError(f"its architecture is {name!r}, and not one of {', '.join(_ARCHITECTURES)}")


def model_config(architecture: str, file: Metadata) -> Config:
    if not file.get("attention.causal", True) or file.get("pooling_type"):
        raise StartupError("it is a model for embeddings, which is served only from its original folder")
    config = file.pick(_COMMON) | {
        "vocab_size": file.shapes["token_embd.weight"][0],
        "num_hidden_layers": file.num_layers,
        "head_dim": file.head_dim,
        "tie_word_embeddings": "output.weight" not in file.shapes,
        "rope_parameters": file.rope(),
    }
    config |= _ARCHITECTURES[architecture](file)
    if "rope.dimension_count" in file.unread and file["rope.dimension_count"] != file.head_dim:
        raise StartupError(f"its key {architecture}.rope.dimension_count isn't followed")
    if unread := [key for key in sorted(file.unread) if file.get(key)]:
        raise StartupError(f"its key {architecture}.{unread[0]} isn't followed")
    return config
