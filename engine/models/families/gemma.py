"""Gemma 2 and 3, which also normalize what each block adds."""

from typing import Any

from radixserve.engine.models.families.llama import Llama
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import Layer, Residual
from radixserve.kernels.interface import AttentionSpec

_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


class Gemma3(Llama):
    has_windows = has_head_norms = images_are_bidirectional = True
    norm_offset = 1.0

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embedding_scale = config.hidden_size**0.5
        self.score_scale = config.query_pre_attn_scalar**-0.5
        self.logit_cap = config.final_logit_softcapping

    def layer(self, tensors: Tensors, index: int, spec: AttentionSpec) -> Layer:
        norms = [self.norm(tensors, f"{name}_layernorm") for name in _NORMS]
        return Layer(
            Residual(norms[0], self.attention(tensors.at("self_attn"), spec), norms[1]),
            Residual(norms[2], self.feed_forward(tensors, index), norms[3]),
        )


class Gemma2(Gemma3):
    has_head_norms = images_are_bidirectional = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.score_cap = config.attn_logit_softcapping
