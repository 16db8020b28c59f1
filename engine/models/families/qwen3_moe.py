"""Qwen3 with experts, in all of its layers or in some."""

from typing import Any

from radixserve.engine.models.families.experts import read_experts
from radixserve.engine.models.families.llama import Qwen3
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import FeedForward
from radixserve.kernels.experts import MixtureOfExperts, Routing


class Qwen3Moe(Qwen3):
    has_layer_types = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if config.num_experts:
            self.routing = Routing(
                config.num_experts, config.num_experts_per_tok, renormalize=self.renormalizes()
            )

    def renormalizes(self) -> bool:
        return bool(self.config.norm_topk_prob)

    def feed_forward(self, tensors: Tensors, index: int) -> FeedForward:
        config = self.config
        if not self.routing or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return super().feed_forward(tensors, index)
        return MixtureOfExperts(read_experts(tensors.at("mlp"), self, config.moe_intermediate_size))
