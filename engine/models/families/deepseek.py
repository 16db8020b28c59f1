"""DeepSeek-V3 and the models that are built on it: latent attention, and mostly GLM's kind of experts."""

import math
from dataclasses import replace
from typing import Any

import torch

from radixserve.engine.models.families.glm4_moe import SharedExperts
from radixserve.engine.models.families.llama import Llama
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import Mixer
from radixserve.kernels.experts import Routing
from radixserve.kernels.interface import AttentionSpec, HeadMatrices, HeadNorms, Norm, Projection
from radixserve.kernels.latent import LatentAttention

_LATENT_EPS = 1e-6  # whatever the config's rms_norm_eps is


class Youtu(Llama):
    """Latent attention, and no experts."""

    has_layer_types = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.head_dim = config.qk_rope_head_dim  # as far as RoPE is concerned
        self.score_scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
        rope = config.rope_parameters
        if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
            self.score_scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2

    def mixer_spec(self, layer_type: str, context_length: int, device: torch.device) -> AttentionSpec:
        spec: AttentionSpec = super().mixer_spec(layer_type, context_length, device)
        rank = self.config.kv_lora_rank
        return replace(spec, num_kv_heads=1, head_dim=rank + self.head_dim, latent_dim=rank)

    def mixer(self, tensors: Tensors, spec: AttentionSpec) -> Mixer:
        config, block, heads = self.config, tensors.at("self_attn"), spec.num_heads
        size, rank, plain = config.hidden_size, config.q_lora_rank, config.qk_nope_head_dim
        query_size, down, norm = plain + self.head_dim, None, None
        if rank:
            down = block.projection(["q_a_proj"], [rank], size)
            norm = Norm(block.take("q_a_layernorm.weight", rank), _LATENT_EPS)
        query = block.projection(["q_b_proj" if rank else "q_proj"], [heads * query_size], rank or size)
        latent = block.projection(["kv_a_proj_with_mqa"], [spec.head_dim], size)
        expansion = block.take("kv_b_proj.weight", heads * (plain + config.v_head_dim), spec.latent_dim)
        to_keys, to_values = expansion.unflatten(0, (heads, -1)).split([plain, config.v_head_dim], 1)
        return LatentAttention(
            spec=spec,
            query_down=down,
            query_norm=norm,
            query=self._with_halves(query, query_size),
            latent=self._with_halves(latent, spec.head_dim),
            norms=HeadNorms(None, block.take("kv_a_layernorm.weight", spec.latent_dim), _LATENT_EPS),
            to_latent=HeadMatrices(to_keys.mT),
            from_latent=HeadMatrices(to_values),
            output=block.projection(["o_proj"], [size], heads * config.v_head_dim),
        )

    def is_interleaved(self) -> bool:
        return bool(self.config.rope_interleave)

    def _with_halves(self, projection: Projection, head_size: int) -> Projection:
        """These models turn neighbours at the end of each head together. Our RoPE pairs its two halves."""

        if not self.is_interleaved():
            return projection
        (rows,), bias = projection.parts, projection.bias
        plain, turned = torch.arange(len(rows)).view(-1, head_size).tensor_split([-self.head_dim], 1)
        order = torch.cat([plain, turned[:, ::2], turned[:, 1::2]], 1).flatten()
        return Projection((rows[order],), None if bias is None else bias[order])


class DeepseekV3(Youtu, SharedExperts):
    # transformers reads none of these, but the code that these checkpoints come with does.
    follows = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}


class Glm4MoeLite(DeepseekV3):
    has_partial_rotary = True

    def is_dense(self, index: int) -> bool:
        return "dense" in self.config.mlp_layer_types[index : index + 1]  # an MTP layer comes after them


class DeepseekV2(DeepseekV3):
    follows = {
        "scoring_func": ("softmax",),
        "topk_method": ("greedy",),
        "moe_layer_freq": (1,),
        "norm_topk_prob": (False,),
    }
    correction_bias = None

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        sizes = config.n_routed_experts, config.num_experts_per_tok
        self.routing = Routing(*sizes, renormalize=False, scale=config.routed_scaling_factor)

    def is_interleaved(self) -> bool:
        return True
