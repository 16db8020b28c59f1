"""The kernels between a layer's matrix products: residual add with RMSNorm, and the gated activation."""

import math

import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Norm
from radixserve.kernels.triton.tiles import UNFUSED

_GELU_FACTOR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_ALPHA, _LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


@triton.jit
def _normalized(x: tl.tensor, weight: tl.tensor, eps: tl.tensor, width: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, x.shape[0])
    return x * tl.rsqrt(tl.sum(x * x) / width + eps) * tl.load(weight + columns, columns < width, 0.0)


@triton.jit
def _add_and_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    scale: tl.tensor,
    update_norm: tl.tensor,
    update_eps: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    columns = tl.arange(0, block)
    inside = columns < width
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    x = tl.load(hidden + offsets, inside, 0.0).to(tl.float32)
    if update is not None:
        change = tl.load(update + offsets, inside, 0.0).to(tl.float32)
        if update_norm is not None:
            change = _normalized(change, update_norm, update_eps, width)
        # The norm sees the sum as stored, as it would at the start of another stack.
        rounded = (x + change * scale).to(summed.dtype.element_ty)
        tl.store(summed + offsets, rounded, inside)
        x = rounded.to(tl.float32)
    if norm is not None:
        tl.store(normed + offsets, _normalized(x, norm, eps, width), inside)


def add_and_norm(
    hidden: Tensor, update: Tensor | None, scale: float, update_norm: Norm | None, norm: Norm | None
) -> tuple[Tensor, Tensor]:
    """Return hidden + scale * update_norm(update), and its norm. Parts that are None are skipped."""
    summed = hidden if update is None else hidden.new_empty(hidden.shape)
    normed = summed if norm is None else hidden.new_empty(hidden.shape)
    width = hidden.shape[1]
    block = triton.next_power_of_2(width)
    num_warps = min(max(block // 512, 1), 16)
    norms = [
        part
        for each in (update_norm, norm)
        for part in ((each.weight, float(each.eps)) if each else (None, 0.0))
    ]
    _add_and_norm[(len(hidden),)](
        hidden, update, float(scale), *norms, summed, normed, width, block, num_warps=num_warps, **UNFUSED
    )
    return summed, normed


@triton.jit
def _gate(
    gate_up: tl.tensor, result: tl.tensor, width: tl.constexpr, activation: tl.constexpr, block: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    if activation == "relu2":
        x = tl.load(gate_up + token * width + columns, inside, 0.0).to(tl.float32)
        activated = x * tl.maximum(x, 0.0)
    else:
        gate = tl.load(gate_up + 2 * token * width + columns, inside, 0.0).to(tl.float32)
        up = tl.load(gate_up + (2 * token + 1) * width + columns, inside, 0.0).to(tl.float32)
        argument = gate
        if activation == "gelu_tanh":  # also the gate times a sigmoid, as (1 + tanh(y)) / 2 = sigmoid(2y)
            argument = _GELU_FACTOR * (gate + 0.044715 * gate * gate * gate)
        if activation == "clamped_swiglu":
            gate, up = tl.minimum(gate, _LIMIT), tl.maximum(tl.minimum(up, _LIMIT), -_LIMIT) + 1
            argument = gate * _ALPHA
        decay = tl.exp(-tl.abs(argument))
        activated = gate * (tl.where(argument < 0, decay, 1.0) / (1 + decay)) * up
    tl.store(result + token * width + columns, activated, inside)


def gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    """activation(gate) * up, where each row holds its gates and then its ups, if it has any."""
    width, block = gate_up.shape[1] // (1 if activation == "relu2" else 2), 1024
    result = gate_up.new_empty(len(gate_up), width)
    _gate[len(gate_up), triton.cdiv(width, block)](gate_up, result, width, activation, block, **UNFUSED)
    return result
