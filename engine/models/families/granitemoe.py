"""Granite with experts, and Granite 4, which also has Mamba-2 layers and a shared MLP."""

from typing import Any

import torch
from torch import Tensor

from radixserve.engine.models.families.experts import read_experts
from radixserve.engine.models.families.granite import Granite
from radixserve.engine.models.families.mamba2 import mamba2_spec, read_mamba2
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import FeedForward, Mixer
from radixserve.kernels.experts import Experts, MixtureOfExperts, Routing
from radixserve.kernels.interface import RecurrentSpec

_PUBLISHED_NAMES = {
    "router": "router.layer.weight",
    "stacked": ("input_linear.weight", "output_linear.weight"),
}


class GraniteMoe(Granite):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if config.num_local_experts:
            self.routing = Routing(config.num_local_experts, config.num_experts_per_tok)

    def feed_forward(self, tensors: Tensors, index: int) -> FeedForward:
        return MixtureOfExperts(self.experts(tensors.at("block_sparse_moe")))

    def experts(self, block: Tensors) -> Experts:
        names: dict[str, Any] = {"router": "router.weight"} if "router.weight" in block else _PUBLISHED_NAMES
        return read_experts(block, self, self.config.intermediate_size, **names)


class GraniteMoeHybrid(GraniteMoe):
    follows = {"hidden_act": ("silu", "swish")}
    recurrent_layer_type = "linear_attention"

    def recurrent_spec(self) -> RecurrentSpec:
        sizes = (
            getattr(self.config, f"mamba_{key}")
            for key in ("d_conv", "n_heads", "n_groups", "d_state", "d_head")
        )
        return mamba2_spec(*sizes)

    def rope(self, layer_type: str, context_length: int, device: torch.device) -> Tensor | None:
        has_rope = self.config.position_embedding_type == "rope"
        return super().rope(layer_type, context_length, device) if has_rope else None

    def mixer(self, tensors: Tensors, spec: Any) -> Mixer:
        if isinstance(spec, RecurrentSpec):
            return read_mamba2(tensors.at("mamba"), spec, self.config, self.config.rms_norm_eps)
        return super().mixer(tensors, spec)

    def feed_forward(self, tensors: Tensors, index: int) -> FeedForward:
        sizes = self.config.hidden_size, self.config.shared_intermediate_size
        shared = tensors.at("shared_mlp").gated_mlp(*sizes, "silu", ["input_linear"], "output_linear")
        return (
            MixtureOfExperts(self.experts(tensors.at("block_sparse_moe")), shared) if self.routing else shared
        )
