"""gpt-oss: attention sinks, alternating windows, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from typing import Any

import torch

from radixserve.engine.models.families.experts import check_routing
from radixserve.engine.models.families.llama import Mistral
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import Attention, FeedForward, GatedMLP
from radixserve.kernels.experts import Experts, MixtureOfExperts, Routing
from radixserve.kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT, AttentionSpec, Projection


class GptOss(Mistral):
    follows = {"swiglu_alpha": (SWIGLU_ALPHA,), "swiglu_limit": (SWIGLU_LIMIT,)}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.activation = "clamped_swiglu"
        self.routing = Routing(config.num_local_experts, config.num_experts_per_tok)

    def attention(self, tensors: Tensors, spec: AttentionSpec) -> Attention:
        return replace(super().attention(tensors, spec), sinks=tensors.take("sinks", spec.num_heads))

    def feed_forward(self, tensors: Tensors, index: int) -> FeedForward:
        """The matrices are stored transposed, with gates and ups in turn."""
        routing, block = check_routing(self), tensors.at("mlp")
        count, size, width = routing.num_experts, self.config.hidden_size, self.config.intermediate_size
        stacked = (
            block.matrix("experts.gate_up_proj", count, 2 * width, size, transposed=True),
            block.take("experts.gate_up_proj_bias", count, 2 * width),
            block.matrix("experts.down_proj", count, size, width, transposed=True),
            block.take("experts.down_proj_bias", count, size),
        )
        mlps = tuple(
            GatedMLP(
                Projection((both[::2], both[1::2]), torch.cat([bias[::2], bias[1::2]]), self.activation),
                Projection((down,), down_bias),
            )
            for both, bias, down, down_bias in zip(*stacked, strict=True)
        )
        router, router_bias = block.take("router.weight", count, size), block.take("router.bias", count)
        return MixtureOfExperts(Experts(routing, router, mlps, router_bias=router_bias))
