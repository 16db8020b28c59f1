"""Read a Mamba-2 mixer."""

import math
from typing import Any

import torch
from torch import Tensor

from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.interface import Norm, Projection, Recurrence, RecurrentSpec
from radixserve.kernels.recurrent import GroupNorm, LinearAttention


def mamba2_spec(conv_width: int, heads: int, groups: int, state_size: int, head_dim: int) -> RecurrentSpec:
    return RecurrentSpec(
        conv_width, 2 * groups * state_size + heads * head_dim, heads, groups, state_size, head_dim
    )


def read_mamba2(block: Tensors, spec: RecurrentSpec, config: Any, eps: float) -> LinearAttention:
    """Its x, B and C are our values, keys and queries, which we keep in the reverse order."""
    heads, width, size = spec.num_heads, spec.output_width, config.hidden_size
    sizes = [width, *reversed(spec.channel_widths), heads]

    def reordered(parts: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return parts[0], *reversed(parts[1:4]), parts[4]

    def by_channel(rows: Tensor) -> Tensor:
        return torch.cat(rows.split(sizes[1:4], -1)[::-1], -1)

    stored, (taps, conv_bias) = block.projection(["in_proj"], sizes, size), block.convolution("conv1d", spec)
    bias = None if stored.bias is None else torch.cat(reordered(stored.bias.split(sizes)))
    low, high = config.time_step_limit or (0, math.inf)
    recurrence = Recurrence(
        spec=spec,
        taps=by_channel(taps),
        conv_bias=None if conv_bias is None else by_channel(conv_bias),
        decay_rate=block.take("A_log", heads).float().exp(),
        step_bias=block.take("dt_bias", heads),
        skip=block.take("D", heads),
        step_limits=(float(low), float(high)),
    )
    norm = GroupNorm(Norm(block.take("norm.weight", width), eps), width // spec.num_key_heads)
    output = block.projection(["out_proj"], [size], width)
    return LinearAttention(recurrence, Projection(reordered(stored.parts), bias), norm, output)
