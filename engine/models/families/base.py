"""What the decoder asks of a family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from radixserve.engine.models.families import ACTIVATIONS, ATTENTION_LAYER_TYPES, activation_key
from radixserve.engine.models.rope import interleaved_axes, rope_table
from radixserve.engine.models.tensors import Tensors
from radixserve.engine.types.errors import StartupError
from radixserve.kernels.blocks import Layer
from radixserve.kernels.experts import Routing
from radixserve.kernels.interface import Activation, AttentionSpec, MixerSpec, Norm, RecurrentSpec


class Family(ABC):
    """Turns transformers' config into blocks, and names their tensors. The defaults change nothing."""

    has_windows = False  # whether the config's sliding_window means anything to this family
    has_partial_rotary = False  # and its partial_rotary_factor
    has_layer_types = True  # and its layer_types
    embeddings, final_norm = "model.embed_tokens.weight", "model.norm"
    eps_key = "rms_norm_eps"
    recurrent_layer_type: str | None = None
    has_gated_attention = False
    norm_offset = 0.0  # added to every norm's weight
    embedding_scale = logit_divisor = 1.0
    score_cap: float | None = None
    logit_cap: float | None = None
    routing: Routing | None = None  # of its experts
    may_transpose_experts = False  # whether stacked experts may be stored as [experts, inputs, outputs]
    per_layer_size = 0  # of its per-layer embeddings
    mrope_section: tuple[int, ...] | None = None  # the config's default, if it has multimodal RoPE
    images_are_bidirectional = False  # whether an image's tokens see each other
    context_limit: tuple[int, str] | None = None  # and the config key that isn't followed beyond it
    # Config keys that would change the result, each with the only values that this description follows.
    follows: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    def __init__(self, config: Any) -> None:
        for key, allowed in self.follows.items():
            if (value := getattr(config, key, allowed[0])) not in allowed:
                options = " or ".join(map(repr, allowed))
                raise StartupError(
                    f"unsupported model: its {key} is {value!r}, and only {options} is followed"
                )
        self.config = config
        self.activation = self.find_activation()
        self.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.score_scale = self.head_dim**-0.5

    def find_activation(self) -> Activation:
        return ACTIVATIONS[getattr(self.config, activation_key(self.config.model_type), "silu")]

    @abstractmethod
    def layer(self, tensors: Tensors, index: int, spec: Any) -> Layer:
        """`tensors` are those of this layer."""

    def norm(self, tensors: Tensors, module: str, size: int | None = None) -> Norm:
        weight = tensors.take(f"{module}.weight", size or self.config.hidden_size)
        return Norm(weight.float() + self.norm_offset, getattr(self.config, self.eps_key))

    def mixer_specs(self, context_length: int, device: torch.device) -> list[MixerSpec]:
        """One for each mixer that has a cache of its own."""
        return [spec for spec in self.layer_specs(context_length, device) if spec and not shares_kv(spec)]

    def kv_source(self, index: int) -> int:
        """The layer whose cache is read by a layer that shares KV."""
        raise NotImplementedError

    def recurrent_spec(self) -> RecurrentSpec:
        raise NotImplementedError

    def layer_specs(self, context_length: int, device: torch.device) -> list[Any]:
        """Of each layer's mixer. Layers of one type share theirs, and with it the RoPE table."""
        config = self.config
        uniform_type = "sliding_attention" if self.has_windows and config.sliding_window else "full_attention"
        layer_types = getattr(config, "layer_types", None) if self.has_layer_types else None
        layer_types = layer_types or [uniform_type] * config.num_hidden_layers
        specs = {each: self.mixer_spec(each, context_length, device) for each in set(layer_types)}
        return [specs[layer_type] for layer_type in layer_types]

    def mixer_spec(self, layer_type: str, context_length: int, device: torch.device) -> Any:
        """What a layer of this type keeps in the cache, or None if it has no mixer."""
        config = self.config
        if layer_type == self.recurrent_layer_type:
            return self.recurrent_spec()
        if layer_type not in ATTENTION_LAYER_TYPES:
            raise StartupError(f"unsupported model: {config.model_type} has no {layer_type} layers")
        window = config.sliding_window if self.has_windows and layer_type == "sliding_attention" else None
        rope, axes = self.rope(layer_type, context_length, device), None
        if self.mrope_section and rope is not None:
            section = config.rope_parameters.get("mrope_section", self.mrope_section)
            axes = interleaved_axes(section, rope.shape[1] // 2).to(device)
        return AttentionSpec(
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=self.head_dim,
            scale=self.score_scale,
            rope=rope,
            window=window if window and window < context_length else None,
            soft_cap=self.score_cap,
            rope_axes=axes,
            bidirectional=self.images_are_bidirectional,
            gated=self.has_gated_attention,
        )

    def rope(self, layer_type: str, context_length: int, device: torch.device) -> Tensor | None:
        table = rope_table(self.config, layer_type, self.head_dim, context_length, self.has_partial_rotary)
        return table.to(device)


def shares_kv(spec: Any) -> bool:
    return isinstance(spec, AttentionSpec) and spec.shares_kv
