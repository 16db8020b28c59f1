"""BART, and Whisper, which has its layers but norms first and listens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from radixserve.engine.models.families.encoders import EncoderDecoderFamily, Stack
from radixserve.engine.models.tensors import QKV, Tensors
from radixserve.engine.types.errors import StartupError
from radixserve.kernels.blocks import Layer, Residual
from radixserve.kernels.interface import Projection

_ATTENTION = (*QKV, "out_proj")


class Bart(EncoderDecoderFamily):
    body, embeddings = "model", "decoder.embed_tokens.weight"
    unused: tuple[str, ...] = "shared.", "encoder.embed_tokens.", "encoder.version", "decoder.version"
    follows: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "activation_function": ("gelu",),
        "tie_word_embeddings": (True,),
    }
    norms_first = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if config.decoder_attention_heads != config.encoder_attention_heads:
            raise StartupError("unsupported model: its encoder and decoder differ in their number of heads")
        self.embedding_scale = config.d_model**0.5 if config.scale_embedding and not self.norms_first else 1.0

    def body_of(self, whole: Tensors) -> Tensors:
        """Checkpoints keep the tied table under either name."""
        if any(f"{prefix}shared.weight" in whole for prefix in ("", "model.")):
            self.embeddings, self.unused = "shared.weight", (*Bart.unused, "decoder.embed_tokens.")
        return super().body_of(whole)

    def encoder(self, tensors: Tensors, max_positions: int, device: torch.device) -> Stack:
        return self.stack(tensors.at("encoder"), True)

    def decoder(self, tensors: Tensors, max_positions: int, device: torch.device) -> Stack:
        return self.stack(tensors.at("decoder"), False)

    def stack(self, tensors: Tensors, encodes: bool) -> Stack:
        positions = tensors.take("embed_positions.weight", self.max_positions + 2, self.config.d_model)[2:]
        return Stack(
            self.layers(tensors, encodes),
            positions,
            input_norm=self.layer_norm(tensors, "layernorm_embedding"),
        )

    def layers(self, tensors: Tensors, encodes: bool) -> Iterator[Layer]:
        for index in range(self.config.encoder_layers if encodes else self.num_decoder_layers):
            yield self.layer(tensors.at(f"layers.{index}"), index, self.spec(bidirectional=encodes))

    def layer(self, tensors: Tensors, index: int, spec: Any) -> Layer:
        config = self.config
        bodies: dict[str, Any] = {"self_attn": self.attention(tensors.at("self_attn"), spec, _ATTENTION)}
        if not spec.bidirectional:
            bodies["encoder_attn"] = self.cross_attention(tensors.at("encoder_attn"), _ATTENTION)
        width = config.encoder_ffn_dim if spec.bidirectional else config.decoder_ffn_dim
        bodies["final"] = tensors.gated_mlp(config.d_model, width, "gelu", ["fc1"], "fc2")
        pairs = [(self.layer_norm(tensors, f"{name}_layer_norm"), body) for name, body in bodies.items()]
        return Layer(
            *(
                Residual(norm, body) if self.norms_first else Residual(None, body, sum_norm=norm)
                for norm, body in pairs
            )
        )

    def logit_bias(self, whole: Tensors) -> Tensor | None:
        name = "final_logits_bias"
        return whole.take(name, 1, self.config.vocab_size)[0] if name in whole else None


class Whisper(Bart):
    head, norms_first = "proj_out.weight", True

    @property
    def max_positions(self) -> int:
        return int(self.config.max_target_positions)

    def limits(self, requested: int | None) -> tuple[int, int]:
        return self.config.max_source_positions, requested or self.max_positions

    def stack(self, tensors: Tensors, encodes: bool) -> Stack:
        positions = tensors.take(
            "embed_positions.weight", self.limits(None)[not encodes], self.config.d_model
        )
        return Stack(
            self.layers(tensors, encodes), positions, output_norm=self.layer_norm(tensors, "layer_norm")
        )

    def layer(self, tensors: Tensors, index: int, spec: Any) -> Layer:
        return super().layer(replace(tensors, zeros=("k_proj.bias",)), index, spec)

    def stem(self, tensors: Tensors) -> Sequence[Projection]:
        size, encoder = self.config.d_model, tensors.at("encoder")
        return [
            Projection(
                (encoder.take(f"{name}.weight", size, inputs, 3).mT.flatten(1),),
                encoder.take(f"{name}.bias", size),
                "gelu",
            )
            for name, inputs in (("conv1", self.config.num_mel_bins), ("conv2", size))
        ]
