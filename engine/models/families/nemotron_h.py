"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention without positions, an MLP or experts."""

from typing import Any

import torch

from radixserve.engine.models.families.base import Family
from radixserve.engine.models.families.experts import read_experts, sigmoid_routing
from radixserve.engine.models.families.mamba2 import mamba2_spec, read_mamba2
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import GatedMLP, Layer, Residual
from radixserve.kernels.experts import MixtureOfExperts
from radixserve.kernels.interface import RecurrentSpec


class NemotronH(Family):
    follows = {
        "mlp_hidden_act": ("relu2",),
        "mamba_hidden_act": ("silu", "swish"),
        "mlp_bias": (False,),
        "moe_latent_size": (None,),
    }
    embeddings, final_norm = "model.embeddings.weight", "model.norm_f"
    eps_key, recurrent_layer_type = "layer_norm_epsilon", "linear_attention"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.activation = "relu2"
        self.routing = sigmoid_routing(config) if "moe" in config.layer_types else None

    def recurrent_spec(self) -> RecurrentSpec:
        keys = "conv_kernel", "mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim"
        return mamba2_spec(*(getattr(self.config, key) for key in keys))

    def rope(self, layer_type: str, context_length: int, device: torch.device) -> None:
        return None

    def mixer_spec(self, layer_type: str, context_length: int, device: torch.device) -> Any:
        return (
            None if layer_type in ("mlp", "moe") else super().mixer_spec(layer_type, context_length, device)
        )

    def layer(self, tensors: Tensors, index: int, spec: Any) -> Layer:
        return Layer(Residual(self.norm(tensors, "norm"), self._body(tensors.at("mixer"), index, spec)))

    def _body(self, block: Tensors, index: int, spec: Any) -> Any:
        config = self.config
        if isinstance(spec, RecurrentSpec):
            return read_mamba2(block, spec, config, config.layer_norm_epsilon)
        if spec:
            return block.attention(spec, config.hidden_size)
        if config.layer_types[index] == "mlp":
            return self._mlp(block, config.intermediate_size)
        names: dict[str, Any] = {
            "bias": "gate.e_score_correction_bias",
            "modules": ("up_proj", "down_proj"),
            "stacked": ("experts.up_proj", "experts.down_proj"),
        }
        shared = self._mlp(block.at("shared_experts"), config.moe_shared_expert_intermediate_size)
        return MixtureOfExperts(read_experts(block, self, config.moe_intermediate_size, **names), shared)

    def _mlp(self, block: Tensors, width: int) -> GatedMLP:
        return block.gated_mlp(self.config.hidden_size, width, "relu2", ["up_proj"])
