"""GLM-4.5 to 4.7: dense layers first, and then experts with a sigmoid router and a shared expert."""

from typing import Any

from radixserve.engine.models.families.experts import read_experts
from radixserve.engine.models.families.llama import Llama
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import FeedForward
from radixserve.kernels.experts import MixtureOfExperts, Routing


class Glm4Moe(Llama):
    has_partial_rotary = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.has_head_norms = config.use_qk_norm
        self.routing = Routing(
            num_experts=config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            sigmoid=True,
            renormalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            num_groups=config.n_group,
            top_groups=config.topk_group,
        )

    def feed_forward(self, tensors: Tensors, index: int) -> FeedForward:
        config, block, shared = self.config, tensors.at("mlp"), None
        if index < config.first_k_dense_replace:
            return super().feed_forward(tensors, index)
        if width := config.n_shared_experts * config.moe_intermediate_size:
            shared = block.at("shared_experts").gated_mlp(config.hidden_size, width, self.activation)
        experts = read_experts(block, self, config.moe_intermediate_size, bias="gate.e_score_correction_bias")
        return MixtureOfExperts(experts, shared)
