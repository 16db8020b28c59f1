"""T5 and Flan-T5: a learnt bias for each distance, in place of positions."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from radixserve.engine.models.families.encoders import EncoderDecoderFamily, Stack, bucketed_bias
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import Layer, Residual
from radixserve.kernels.interface import Activation

_ATTENTION = "q", "k", "v", "o"
_TRAINED_POSITIONS = 512


class T5(EncoderDecoderFamily):
    embeddings, eps_key, max_positions = "shared.weight", "layer_norm_epsilon", 16_384
    unused = "encoder.embed_tokens.", "decoder.embed_tokens.", "decoder.block.0.layer.1.EncDecAttention.rel"
    follows: ClassVar[Mapping[str, tuple[Any, ...]]] = {"feed_forward_proj": ("relu", "gated-gelu")}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.head_dim, self.score_scale = config.d_kv, 1.0
        self.logit_divisor = config.d_model**0.5 if config.scale_decoder_outputs else 1.0

    def find_activation(self) -> Activation:
        return "gelu_tanh" if self.config.is_gated_act else "relu"

    @property
    def num_decoder_layers(self) -> int:
        return int(self.config.num_decoder_layers)

    def limits(self, requested: int | None) -> tuple[int, int]:
        return super().limits(requested or _TRAINED_POSITIONS)

    def encoder(self, tensors: Tensors, max_positions: int, device: torch.device) -> Stack:
        return self._stack(tensors.at("encoder"), self.config.num_layers, max_positions, device, True)

    def decoder(self, tensors: Tensors, max_positions: int, device: torch.device) -> Stack:
        return self._stack(tensors.at("decoder"), self.num_decoder_layers, max_positions, device, False)

    def _stack(
        self, tensors: Tensors, count: int, max_positions: int, device: torch.device, encodes: bool
    ) -> Stack:
        config, name = self.config, "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        table = tensors.take(name, config.relative_attention_num_buckets, config.num_heads)
        bias = bucketed_bias(table, max_positions, config.relative_attention_max_distance, encodes)
        spec = self.spec(bidirectional=encodes, position_bias=bias.to(device))
        layers = (self.layer(tensors.at(f"block.{index}.layer"), index, spec) for index in range(count))
        return Stack(layers, output_norm=self.norm(tensors, "final_layer_norm"))

    def layer(self, tensors: Tensors, index: int, spec: Any) -> Layer:
        bodies: list[Any] = [self.attention(tensors.at("0.SelfAttention"), spec, _ATTENTION)]
        if not spec.bidirectional:
            bodies.append(self.cross_attention(tensors.at("1.EncDecAttention"), _ATTENTION))
        mlp, inputs = (
            tensors.at(f"{len(bodies)}.DenseReluDense"),
            ["wi_0", "wi_1"] if self.config.is_gated_act else ["wi"],
        )
        bodies.append(mlp.gated_mlp(self.config.d_model, self.config.d_ff, self.activation, inputs, "wo"))
        return Layer(
            *(Residual(self.norm(tensors, f"{i}.layer_norm"), body) for i, body in enumerate(bodies))
        )
