"""A model's shape and defaults, read from its config files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from radixserve.engine.errors import StartupError
from radixserve.engine.models.checkpoint import read_json
from radixserve.engine.models.families import Family, find_family
from radixserve.engine.models.rope import exact_context_length, rope_table
from radixserve.kernels.interface import Activation, AttentionSpec

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ModelConfig:
    family: Family
    pretrained: Any  # transformers' config object, which fills in each family's defaults
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        family = find_family(read_json(folder / "config.json"))
        try:
            pretrained = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise StartupError(f"can't use {folder / 'config.json'}: {error}") from error
        path = folder / "generation_config.json"
        generation = read_json(path) if path.exists() else {}
        eos_ids = [*_as_list(pretrained.eos_token_id), *_as_list(generation.get("eos_token_id"))]
        defaults = {name: generation[name] for name in _SAMPLING_DEFAULTS if generation.get(name) is not None}
        return cls(family, pretrained, frozenset(eos_ids), defaults)

    @property
    def vocab_size(self) -> int:
        return int(self.pretrained.vocab_size)

    @property
    def dtype(self) -> torch.dtype:
        return self.pretrained.dtype or torch.float32

    @property
    def activation(self) -> Activation:
        name = getattr(self.pretrained, "hidden_activation", None) or self.pretrained.hidden_act
        if name not in _ACTIVATIONS:
            raise StartupError(f"unsupported model: its activation is {name}")
        return _ACTIVATIONS[name]

    def context_length(self, requested: int | None) -> int:
        limit = int(self.pretrained.max_position_embeddings)
        if requested is not None and requested > limit:
            raise StartupError(f"setting max_model_len: the model's limit is {limit}, not {requested}")
        return requested or exact_context_length(self.pretrained)

    def attention_specs(self, context_length: int, device: torch.device) -> list[AttentionSpec]:
        """One per layer. Layers of one type share theirs, and with it the RoPE table."""
        config = self.pretrained
        window = config.sliding_window if self.family.has_windows else None
        uniform_type = "sliding_attention" if window else "full_attention"
        layer_types = getattr(config, "layer_types", None) or [uniform_type] * config.num_hidden_layers
        if not window or window >= context_length:
            window = None
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        specs = {
            layer_type: AttentionSpec(
                num_heads=config.num_attention_heads,
                num_kv_heads=config.num_key_value_heads,
                head_dim=head_dim,
                scale=getattr(config, "query_pre_attn_scalar", head_dim) ** -0.5,
                rope=rope_table(config, layer_type, head_dim, context_length).to(device),
                window=window if layer_type == "sliding_attention" else None,
                soft_cap=getattr(config, "attn_logit_softcapping", None),
            )
            for layer_type in set(layer_types)
        }
        return [specs[layer_type] for layer_type in layer_types]


def _as_list(token_ids: int | list[int] | None) -> list[int]:
    return [token_ids] if isinstance(token_ids, int) else token_ids or []
