"""GLM-4.5 to 4.7: dense layers first, and then experts with a sigmoid router and a shared expert."""

from typing import Any

from radixserve.engine.models.families.experts import read_experts, sigmoid_routing
from radixserve.engine.models.families.llama import Llama
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import FeedForward
from radixserve.kernels.experts import MixtureOfExperts


class SharedExperts(Llama):
    """The feed-forward that GLM and DeepSeek have in common."""

    correction_bias: str | None = "gate.e_score_correction_bias"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.routing = sigmoid_routing(config)

    def is_dense(self, index: int) -> bool:
        return bool(index < self.config.first_k_dense_replace)

    def feed_forward(self, tensors: Tensors, index: int) -> FeedForward:
        config, block, shared = self.config, tensors.at("mlp"), None
        if self.is_dense(index):
            return super().feed_forward(tensors, index)
        if width := config.n_shared_experts * config.moe_intermediate_size:
            shared = block.at("shared_experts").gated_mlp(config.hidden_size, width, self.activation)
        experts = read_experts(block, self, config.moe_intermediate_size, bias=self.correction_bias)
        return MixtureOfExperts(experts, shared)


class Glm4Moe(SharedExperts):
    has_partial_rotary = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.has_head_norms = config.use_qk_norm
