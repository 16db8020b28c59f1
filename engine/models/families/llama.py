"""Llama, which the other families are variations of, and those that differ from it in a line or two."""

from typing import Any

from radixserve.engine.models.families.base import Family
from radixserve.engine.models.tensors import GATE_UP, QKV, Tensors
from radixserve.kernels.blocks import Attention, FeedForward, Layer, Mixer, Residual
from radixserve.kernels.interface import AttentionSpec, HeadNorms


class Llama(Family):
    qkv_modules, gate_up_modules = QKV, GATE_UP
    has_head_norms, head_norm_modules = False, ("q_norm", "k_norm")
    residual_scale = 1.0

    def layer(self, tensors: Tensors, index: int, spec: Any) -> Layer:
        first, second = (self.norm(tensors, name) for name in ("input_layernorm", "post_attention_layernorm"))
        return Layer(
            Residual(first, self.mixer(tensors, spec), scale=self.residual_scale),
            Residual(second, self.feed_forward(tensors, index), scale=self.residual_scale),
        )

    def mixer(self, tensors: Tensors, spec: Any) -> Mixer:
        return self.attention(tensors.at("self_attn"), spec)

    def attention(self, tensors: Tensors, spec: AttentionSpec) -> Attention:
        return tensors.attention(spec, self.config.hidden_size, self.qkv_modules, self.head_norms(tensors))

    def head_norms(self, tensors: Tensors) -> HeadNorms | None:
        if not self.has_head_norms:
            return None
        query, key = (self.norm(tensors, name, self.head_dim) for name in self.head_norm_modules)
        return HeadNorms(query.weight, key.weight, query.eps)

    def feed_forward(self, tensors: Tensors, index: int) -> FeedForward:
        sizes = self.config.hidden_size, self.config.intermediate_size
        return tensors.at("mlp").gated_mlp(*sizes, self.activation, self.gate_up_modules)


class Mistral(Llama):
    """And Ministral 3, and Qwen2, whose biases are found in the checkpoint."""

    has_windows = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if config.rope_parameters.get("llama_4_scaling_beta"):  # which scales the queries of later positions
            self.context_limit = (
                config.rope_parameters["original_max_position_embeddings"],
                "llama_4_scaling_beta",
            )


class Qwen3(Llama):
    has_windows = has_head_norms = True


class Phi3(Llama):
    qkv_modules, gate_up_modules = ("qkv_proj",), ("gate_up_proj",)
    has_windows = has_partial_rotary = True
    has_layer_types = False
