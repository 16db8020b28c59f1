"""Tables for rotary position embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from radixserve.engine.types.errors import StartupError


def exact_context_length(config: Any) -> int | None:
    """The limit, if any, up to which a position's rotation doesn't depend on the length of the text.

    LongRoPE switches every position to other frequencies once a text outgrows the original context,
    which no KV cache can follow. A longer `max_model_len` uses those frequencies from the first token.
    """
    parameters = getattr(config, "rope_parameters", None) or {}
    for each in (parameters, *parameters.values()):  # they may be given for each type of layer
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return int(each["original_max_position_embeddings"])
    return None


def scaled_context_length(config: Any, rope_type: str) -> int:
    """The context that this type of scaling is there to reach, or 0 if the config doesn't use it."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if parameters.get("rope_type") != rope_type:
        return 0
    original = parameters.get("original_max_position_embeddings") or config.max_position_embeddings
    return int(original * (parameters.get("factor") or 1))


def rope_table(config: Any, layer_type: str, head_dim: int, length: int, is_partial: bool = False) -> Tensor:
    """Cosines then sines for each position, rounded just as transformers rounds them."""
    is_per_type = layer_type in config.rope_parameters
    parameters = config.rope_parameters[layer_type] if is_per_type else config.rope_parameters
    rope_type = parameters["rope_type"]
    if rope_type == "default":
        size = int(head_dim * parameters.get("partial_rotary_factor", 1.0)) if is_partial else head_dim
        frequencies, magnitude = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0
    elif rope_type in ROPE_INIT_FUNCTIONS:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[rope_type](
            config, seq_len=length, layer_type=layer_type if is_per_type else None
        )
    else:
        raise StartupError(f"unsupported model: its rope_type is {rope_type!r}")
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies.float())
    return torch.cat([angles.cos(), angles.sin()], dim=1) * magnitude


def interleaved_axes(section: Sequence[int], num_pairs: int) -> Tensor:
    """Multimodal RoPE: pairs turn with time, height and width in turn, until a section is used up."""
    axes = torch.zeros(num_pairs, dtype=torch.int32)
    for axis in (1, 2):
        axes[axis : 3 * section[axis] : 3] = axis
    return axes
