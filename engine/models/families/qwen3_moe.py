"""Qwen3 with experts, in all of its layers or in some."""

from typing import Any

from radixserve.engine.models.families.experts import read_experts
from radixserve.engine.models.families.llama import Llama, Qwen3
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import FeedForward
from radixserve.kernels.experts import GatedExpert, MixtureOfExperts, Routing


class QwenExperts(Llama):
    """The feed-forward that Qwen's families with experts have in common."""

    has_norm_topk_prob = has_dense_layers = True  # whether the config has a say in these

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if config.num_experts:
            renormalize = not self.has_norm_topk_prob or bool(config.norm_topk_prob)
            self.routing = Routing(config.num_experts, config.num_experts_per_tok, renormalize=renormalize)

    def shared_expert(self, block: Tensors) -> GatedExpert | None:
        return None

    def feed_forward(self, tensors: Tensors, index: int) -> FeedForward:
        config, block = self.config, tensors.at("mlp")
        if self.has_dense_layers and (
            not self.routing or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
        ):
            return super().feed_forward(tensors, index)
        shared = self.shared_expert(block)
        return MixtureOfExperts(read_experts(block, self, config.moe_intermediate_size), shared)


class Qwen3Moe(Qwen3, QwenExperts):
    has_layer_types = False
