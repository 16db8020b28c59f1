"""Qwen3-VL's language models: Qwen3 and Qwen3-MoE with multimodal RoPE."""

from radixserve.engine.models.families.llama import Qwen3
from radixserve.engine.models.families.qwen3_moe import Qwen3Moe


class Qwen3VL(Qwen3):
    has_windows = has_layer_types = False
    mrope_section = (24, 20, 20)


class Qwen3VLMoe(Qwen3VL, Qwen3Moe):
    may_transpose_experts = True
    has_norm_topk_prob = False
