"""Llama, which the other families are variations of, and those that differ from it in a line or two."""

from radixserve.engine.models.families.base import Family
from radixserve.engine.models.tensors import GATE_UP, QKV, Tensors
from radixserve.kernels.blocks import Attention, FeedForward, Layer, Residual
from radixserve.kernels.interface import AttentionSpec, HeadNorms


class Llama(Family):
    qkv_modules, gate_up_modules = QKV, GATE_UP
    has_head_norms = False
    residual_scale = 1.0

    def layer(self, tensors: Tensors, index: int, spec: AttentionSpec) -> Layer:
        first, second = (self.norm(tensors, name) for name in ("input_layernorm", "post_attention_layernorm"))
        return Layer(
            Residual(first, self.attention(tensors.at("self_attn"), spec), scale=self.residual_scale),
            Residual(second, self.feed_forward(tensors, index), scale=self.residual_scale),
        )

    def attention(self, tensors: Tensors, spec: AttentionSpec) -> Attention:
        norms = None
        if self.has_head_norms:
            query, key = (self.norm(tensors, name, spec.head_dim) for name in ("q_norm", "k_norm"))
            norms = HeadNorms(query.weight, key.weight, query.eps)
        return tensors.attention(spec, self.config.hidden_size, self.qkv_modules, norms)

    def feed_forward(self, tensors: Tensors, index: int) -> FeedForward:
        sizes = self.config.hidden_size, self.config.intermediate_size
        return tensors.at("mlp").gated_mlp(*sizes, self.activation, self.gate_up_modules)


class Mistral(Llama):
    """And Qwen2, whose biases are found in the checkpoint."""

    has_windows = True


class Qwen3(Llama):
    has_windows = has_head_norms = True


class Phi3(Llama):
    qkv_modules, gate_up_modules = ("qkv_proj",), ("gate_up_proj",)
    has_windows = has_partial_rotary = True
    has_layer_types = False
