"""Gemma 4: head sizes by layer, layers that share KV, per-layer embeddings, and experts beside the MLP."""

from dataclasses import replace
from typing import Any

import torch

from radixserve.engine.models.families.experts import read_experts
from radixserve.engine.models.families.llama import Llama
from radixserve.engine.models.rope import rope_table
from radixserve.engine.models.tensors import Tensors
from radixserve.engine.types.errors import StartupError
from radixserve.kernels.blocks import Attention, Identity, Layer, PerLayerInput, Residual
from radixserve.kernels.experts import ExpertsBesideMLP, MixtureOfExperts, Routing
from radixserve.kernels.interface import AttentionSpec, HeadNorms, Norm


class Gemma4(Llama):
    has_windows = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embedding_scale, self.score_scale = config.hidden_size**0.5, 1.0
        self.images_are_bidirectional = config.use_bidirectional_attention == "vision"
        self.logit_cap = config.final_logit_softcapping
        self.per_layer_size = getattr(config, "hidden_size_per_layer_input", 0)
        if getattr(config, "enable_moe_block", False):
            self.routing = Routing(config.num_experts, config.top_k_experts)
        self._num_storing = config.num_hidden_layers - config.num_kv_shared_layers
        if set(config.layer_types[: max(self._num_storing, 0)]) != set(config.layer_types):
            count = config.num_kv_shared_layers
            raise StartupError(
                f"unsupported model: with num_kv_shared_layers {count}, a layer has no KV to read"
            )

    def mixer_spec(self, layer_type: str, context_length: int, device: torch.device) -> AttentionSpec:
        config, is_sliding = self.config, layer_type == "sliding_attention"
        own = config.per_layer_config[config.layer_types.index(layer_type)]
        return AttentionSpec(
            num_heads=config.num_attention_heads,
            num_kv_heads=own.num_key_value_heads,
            head_dim=own.head_dim,
            scale=self.score_scale,
            rope=rope_table(own, layer_type, own.head_dim, context_length).to(device),
            window=config.sliding_window if is_sliding and config.sliding_window < context_length else None,
            bidirectional=is_sliding and self.images_are_bidirectional,
        )

    def layer_specs(self, context_length: int, device: torch.device) -> list[Any]:
        specs = super().layer_specs(context_length, device)
        return [replace(spec, shares_kv=index >= self._num_storing) for index, spec in enumerate(specs)]

    def kv_source(self, index: int) -> int:
        types = self.config.layer_types
        return max(each for each in range(self._num_storing) if types[each] == types[index])

    def layer(self, tensors: Tensors, index: int, spec: AttentionSpec) -> Layer:
        attention = self._attention(tensors.at("self_attn"), index, spec)
        norms = [self.norm(tensors, name) for name in ("input_layernorm", "post_attention_layernorm")]
        blocks = [Residual(norms[0], attention, norms[1]), self._feed_forward(tensors, spec)]
        if width := self.per_layer_size:
            gate = tensors.projection(["per_layer_input_gate"], [width], self.config.hidden_size)
            output = tensors.projection(["per_layer_projection"], [self.config.hidden_size], width)
            body = PerLayerInput(index * width, (index + 1) * width, gate, self.activation, output)
            blocks.append(Residual(None, body, self.norm(tensors, "post_per_layer_input_norm")))
        if (scalar := float(tensors.take("layer_scalar", 1))) != 1:
            blocks.append(Residual(None, Identity(), scale=scalar - 1))
        return Layer(*blocks)

    def _attention(self, tensors: Tensors, index: int, spec: AttentionSpec) -> Attention:
        config, size = self.config, self.config.hidden_size
        query_norm = self.norm(tensors, "q_norm", spec.head_dim).weight
        if spec.shares_kv:
            for name in ("k_proj", "v_proj"):
                tensors.discard(f"{name}.weight", spec.num_kv_heads * spec.head_dim, size)
            tensors.discard("k_norm.weight", spec.head_dim)
            queries = tensors.projection(["q_proj"], spec.qkv_widths[:1], size)
            output = tensors.projection(["o_proj"], [size], spec.qkv_widths[0])
            return Attention(spec, queries, output, HeadNorms(query_norm, None, config.rms_norm_eps))
        key_norm = self.norm(tensors, "k_norm", spec.head_dim).weight
        norms = HeadNorms(query_norm, key_norm, config.rms_norm_eps, torch.ones(spec.head_dim))
        keys_as_values = config.attention_k_eq_v and config.layer_types[index] == "full_attention"
        return tensors.attention(
            spec, size, ("q_proj", "k_proj", "k_proj" if keys_as_values else "v_proj"), norms
        )

    def _feed_forward(self, tensors: Tensors, spec: AttentionSpec) -> Residual[Any]:
        config, size = self.config, self.config.hidden_size
        width = config.intermediate_size * (2 if config.use_double_wide_mlp and spec.shares_kv else 1)
        before, after = (self.norm(tensors, f"{each}_feedforward_layernorm") for each in ("pre", "post"))
        mlp = tensors.at("mlp").gated_mlp(size, width, self.activation)
        if not self.routing:
            return Residual(before, mlp, after)
        experts = read_experts(tensors, self, config.moe_intermediate_size, router="router.proj.weight")
        experts = replace(experts, scales=tensors.take("router.per_expert_scale", config.num_experts))
        body = ExpertsBesideMLP(
            mlp_norm=before,
            mlp=mlp,
            mlp_output_norm=self.norm(tensors, "post_feedforward_layernorm_1"),
            router_norm=Norm(tensors.take("router.scale", size).float() * size**-0.5, config.rms_norm_eps),
            experts_norm=self.norm(tensors, "pre_feedforward_layernorm_2"),
            mixture=MixtureOfExperts(experts),
            experts_output_norm=self.norm(tensors, "post_feedforward_layernorm_2"),
        )
        return Residual(None, body, after)
