"""Granite with experts."""

from typing import Any

from radixserve.engine.models.families.experts import read_experts
from radixserve.engine.models.families.granite import Granite
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import FeedForward
from radixserve.kernels.experts import MixtureOfExperts, Routing

_PUBLISHED_NAMES = {
    "router": "router.layer.weight",
    "stacked": ("input_linear.weight", "output_linear.weight"),
}


class GraniteMoe(Granite):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.routing = Routing(config.num_local_experts, config.num_experts_per_tok)

    def feed_forward(self, tensors: Tensors, index: int) -> FeedForward:
        block = tensors.at("block_sparse_moe")
        names: dict[str, Any] = {"router": "router.weight"} if "router.weight" in block else _PUBLISHED_NAMES
        return MixtureOfExperts(read_experts(block, self, self.config.intermediate_size, **names))
