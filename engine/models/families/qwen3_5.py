"""Qwen3.5, 3.6 and Qwen3-Next: a gated delta net in most layers, and gated attention in the rest."""

from typing import Any

import torch
from torch import Tensor

from radixserve.engine.models.families.llama import Llama
from radixserve.engine.models.families.qwen3_moe import QwenExperts
from radixserve.engine.models.tensors import QKV, Tensors
from radixserve.kernels.blocks import Attention, Mixer
from radixserve.kernels.experts import GatedExpert
from radixserve.kernels.interface import AttentionSpec, Norm, Projection, Recurrence, RecurrentSpec
from radixserve.kernels.recurrent import GroupNorm, LinearAttention


class Qwen35(Llama):
    follows = {"hidden_act": ("silu", "swish")}
    has_head_norms = has_partial_rotary = has_gated_attention = True
    recurrent_layer_type = "linear_attention"
    norm_offset = 1.0
    mrope_section: tuple[int, ...] | None = (11, 11, 10)

    def recurrent_spec(self) -> RecurrentSpec:
        config = self.config
        heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
        key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        channels = 2 * key_heads * key_dim + heads * value_dim
        return RecurrentSpec(
            config.linear_conv_kernel_dim, channels, heads, key_heads, key_dim, value_dim, True
        )

    def mixer(self, tensors: Tensors, spec: Any) -> Mixer:
        if isinstance(spec, AttentionSpec):
            return super().mixer(tensors, spec)
        block, heads = tensors.at("linear_attn"), spec.num_heads
        decay_rate, step_bias = block.take("A_log", heads).float().exp(), block.take("dt_bias", heads)
        norm = Norm(block.take("norm.weight", spec.value_dim).repeat(heads), self.config.rms_norm_eps)
        return LinearAttention(
            Recurrence(spec, *block.convolution("conv1d", spec), decay_rate, step_bias),
            Projection(self.delta_inputs(block, spec)),
            GroupNorm(norm, spec.value_dim),
            block.projection(["out_proj"], [self.config.hidden_size], spec.output_width),
        )

    def delta_inputs(self, block: Tensors, spec: RecurrentSpec) -> tuple[Tensor, ...]:
        sizes = {"z": spec.output_width, "qkv": spec.channels, "a": spec.num_heads, "b": spec.num_heads}
        gates, qkv, *rest = (
            block.matrix(f"in_proj_{name}.weight", size, self.config.hidden_size)
            for name, size in sizes.items()
        )
        return gates, *qkv.split(spec.channel_widths), *rest

    def attention(self, tensors: Tensors, spec: AttentionSpec) -> Attention:
        """Each head's query is followed by its gates."""
        size, (width, kv_width, _, _) = self.config.hidden_size, spec.qkv_widths
        stored = tensors.projection(QKV, [2 * width, kv_width, kv_width], size)

        def reordered(parts: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            queries, gates = _by_head(parts[0], spec.num_heads, [spec.head_dim] * 2)
            return queries, *parts[1:], gates

        bias = (
            None
            if stored.bias is None
            else torch.cat(reordered(stored.bias.split([2 * width, kv_width, kv_width])))
        )
        output = tensors.projection(["o_proj"], [size], width)
        return Attention(spec, Projection(reordered(stored.parts), bias), output, self.head_norms(tensors))


class Qwen35Moe(Qwen35, QwenExperts):
    has_norm_topk_prob = has_dense_layers = False

    def shared_expert(self, block: Tensors) -> GatedExpert:
        size, width = self.config.hidden_size, self.config.shared_expert_intermediate_size
        mlp = block.at("shared_expert").gated_mlp(size, width, "silu")
        return GatedExpert(mlp, block.projection(["shared_expert_gate"], [1], size))


class Qwen3Next(Qwen35Moe):
    has_norm_topk_prob = has_dense_layers = True
    mrope_section = None

    def delta_inputs(self, block: Tensors, spec: RecurrentSpec) -> tuple[Tensor, ...]:
        """Each key head's rows lie together."""
        size, groups = self.config.hidden_size, spec.num_key_heads
        wide = block.matrix("in_proj_qkvz.weight", spec.channels + spec.output_width, size)
        *qkv, gates = _by_head(wide, groups, [spec.key_dim] * 2 + [spec.output_width // groups] * 2)
        narrow = block.matrix("in_proj_ba.weight", 2 * spec.num_heads, size)
        rates, steps = _by_head(narrow, groups, [spec.num_heads // groups] * 2)
        return gates, *qkv, steps, rates


def _by_head(rows: Tensor, num_heads: int, sizes: list[int]) -> list[Tensor]:
    return [part.flatten(0, 1) for part in rows.unflatten(0, (num_heads, -1)).split(sizes, 1)]
