"""LFM2: gated short convolutions in most layers, and attention in the rest."""

from typing import Any

from radixserve.engine.models.families.llama import Llama
from radixserve.engine.models.tensors import QKV, Tensors
from radixserve.kernels.blocks import Attention, FeedForward, Layer, Mixer, Residual
from radixserve.kernels.interface import Recurrence, RecurrentSpec
from radixserve.kernels.recurrent import ShortConvolution


class Lfm2(Llama):
    has_head_norms, head_norm_modules = True, ("q_layernorm", "k_layernorm")
    final_norm, eps_key, recurrent_layer_type = "model.embedding_norm", "norm_eps", "conv"

    def recurrent_spec(self) -> RecurrentSpec:
        return RecurrentSpec(self.config.conv_L_cache, self.config.hidden_size)

    def layer(self, tensors: Tensors, index: int, spec: Any) -> Layer:
        return Layer(
            Residual(self.norm(tensors, "operator_norm"), self.mixer(tensors, spec)),
            Residual(self.norm(tensors, "ffn_norm"), self.feed_forward(tensors, index)),
        )

    def mixer(self, tensors: Tensors, spec: Any) -> Mixer:
        size, block = (
            self.config.hidden_size,
            tensors.at("conv" if isinstance(spec, RecurrentSpec) else "self_attn"),
        )
        if isinstance(spec, RecurrentSpec):
            inputs, output = (
                block.projection(["in_proj"], [size] * 3, size),
                block.projection(["out_proj"], [size], size),
            )
            return ShortConvolution(Recurrence(spec, *block.convolution("conv", spec)), inputs, output)
        output = block.projection(["out_proj"], [size], spec.qkv_widths[0])
        return Attention(
            spec, block.projection(QKV, spec.qkv_widths[:3], size), output, self.head_norms(block)
        )

    def feed_forward(self, tensors: Tensors, index: int) -> FeedForward:
        config, width = self.config, self.config.intermediate_size
        if config.block_auto_adjust_ff_dim:
            width = 2 * width // 3
            if config.block_ffn_dim_multiplier is not None:
                width = int(config.block_ffn_dim_multiplier * width)
                width += -width % config.block_multiple_of
        return tensors.at("feed_forward").gated_mlp(config.hidden_size, width, "silu", ["w1", "w3"], "w2")
