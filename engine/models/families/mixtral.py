"""Mixtral: Mistral with experts."""

from typing import Any

from radixserve.engine.models.families.experts import read_experts
from radixserve.engine.models.families.llama import Mistral
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import FeedForward
from radixserve.kernels.experts import MixtureOfExperts, Routing


class Mixtral(Mistral):
    has_layer_types = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.routing = Routing(config.num_local_experts, config.num_experts_per_tok)

    def feed_forward(self, tensors: Tensors, index: int) -> FeedForward:
        block = tensors.at("mlp" if "mlp.gate.weight" in tensors else "block_sparse_moe")
        return MixtureOfExperts(
            read_experts(block, self, self.config.intermediate_size, modules=("w1", "w3", "w2"))
        )
