"""The kernels between a layer's matrix products: residual add, norms, gates and rounding."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.formats.quantize import FP8, FP8_LIMIT
from radixserve.kernels.interface import PLAIN_ACTIVATIONS, SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Gate, Norm
from radixserve.kernels.triton.dependent_launch import (
    early_start,
    prefetch,
    start_next,
    start_next_and_wait,
    wait_for_inputs,
)
from radixserve.kernels.triton.tiles import UNFUSED

_GELU_FACTOR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_FP8_LIMIT = tl.constexpr(FP8_LIMIT)
_ALPHA, _LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


def _row_options(x: Tensor, block: int) -> dict[str, Any]:
    """For a program that takes `block` elements at once."""
    return {"num_warps": min(max(block // 512, 1), 16), **UNFUSED, **early_start(x.device)}


@triton.jit
def _normalized(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, x.shape[0])
    weights = tl.load(weight + columns, columns < width, 0.0)  # on their way while the sums are made
    if bias is not None:
        x = tl.where(columns < width, x - tl.sum(x) / width, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x) / width + eps) * weights
    if bias is not None:
        x += tl.load(bias + columns, columns < width, 0.0)
    return x


@triton.jit
def _add_and_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    scale: tl.tensor,
    update_norm: tl.tensor,
    update_bias: tl.tensor,
    update_eps: tl.tensor,
    norm: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    start_next()
    columns = tl.arange(0, block)
    inside = columns < width
    if norm is not None:
        prefetch(norm + tl.minimum(tl.arange(0, (block + 7) // 8) * 8, width - 1))
    wait_for_inputs()
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    x = tl.load(hidden + offsets, inside, 0.0).to(tl.float32)
    if update is not None:
        change = tl.load(update + offsets, inside, 0.0).to(tl.float32)
        if update_norm is not None:
            change = _normalized(change, update_norm, update_bias, update_eps, width)
        # The norm sees the sum as stored, as it would at the start of another stack.
        rounded = (x + change * scale).to(summed.dtype.element_ty)
        tl.store(summed + offsets, rounded, inside)
        x = rounded.to(tl.float32)
    if norm is not None:
        tl.store(normed + offsets, _normalized(x, norm, bias, eps, width), inside)


def add_and_norm(
    hidden: Tensor, update: Tensor | None, scale: float, update_norm: Norm | None, norm: Norm | None
) -> tuple[Tensor, Tensor]:
    """Return hidden + scale * update_norm(update), and its norm. Parts that are None are skipped."""
    summed = hidden if update is None else hidden.new_empty(hidden.shape)
    normed = summed if norm is None else hidden.new_empty(hidden.shape)
    width = hidden.shape[1]
    block = triton.next_power_of_2(width)
    norms = [
        part
        for each in (update_norm, norm)
        for part in ((each.weight, each.bias, float(each.eps)) if each else (None, None, 0.0))
    ]
    _add_and_norm[(len(hidden),)](
        hidden, update, float(scale), *norms, summed, normed, width, block, **_row_options(hidden, block)
    )
    return summed, normed


@triton.jit
def _norm_groups(
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    result: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    start_next_and_wait()
    group, columns = tl.program_id(1), tl.arange(0, block)
    offsets = (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + group) * size + columns
    own = tl.load(x + offsets, columns < size, 0.0).to(tl.float32)
    tl.store(result + offsets, _normalized(own, weight + group * size, None, eps, size), columns < size)


def norm_groups(x: Tensor, norm: Norm, size: int) -> Tensor:
    result, block = torch.empty_like(x), triton.next_power_of_2(size)
    _norm_groups[len(x), x.shape[1] // size](
        x, norm.weight, float(norm.eps), result, size, block, **_row_options(x, block)
    )
    return result


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-tl.abs(x))
    return tl.where(x < 0, decay, 1.0) / (1 + decay)


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return (tl.erf(x * 0.5**0.5) + 1) * 0.5


@triton.jit
def apply_gate(x: tl.tensor, gate: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """x * activation(gate), in float32."""
    if activation == "relu2":
        gate = tl.maximum(gate, 0.0)
    elif activation == "relu":  # in a plain activation, x is its own gate
        gate = (gate > 0).to(tl.float32)
    elif activation == "gelu":
        gate = _normal_cdf(gate)
    elif activation == "tanh":
        gate, x = sigmoid(2 * gate) * 2 - 1, tl.full(x.shape, 1.0, tl.float32)
    elif activation == "geglu":
        gate *= _normal_cdf(gate)
    elif activation == "sigmoid":
        gate = sigmoid(gate)
    elif activation == "silu":
        gate *= sigmoid(gate)
    elif activation == "gelu_tanh":  # as (1 + tanh(y)) / 2 = sigmoid(2y)
        gate *= sigmoid((gate + 0.044715 * gate * gate * gate) * _GELU_FACTOR)
    elif activation == "clamped_swiglu":
        gate, x = tl.minimum(gate, _LIMIT), tl.maximum(tl.minimum(x, _LIMIT), -_LIMIT) + 1
        gate *= sigmoid(gate * _ALPHA)
    return gate * x


@triton.jit
def _gate(
    values: tl.tensor,
    value_stride: tl.constexpr,
    gates: tl.tensor,
    gate_stride: tl.constexpr,
    result: tl.tensor,
    width: tl.constexpr,
    num_gates: tl.constexpr,
    activation: tl.constexpr,
    block: tl.constexpr,
) -> None:
    start_next_and_wait()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    x = tl.load(values + token * value_stride + columns, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + token * gate_stride + columns * (num_gates > 1), inside, 0.0).to(tl.float32)
    tl.store(result + token * width + columns, apply_gate(x, gate, activation), inside)


def gate(x: Tensor, gates: Tensor, activation: Activation | Gate) -> Tensor:
    """x * activation(gates), of rows that may be parts of longer ones."""
    result, width, block = x.new_empty(x.shape), x.shape[1], 1024
    _gate[len(x), triton.cdiv(width, block)](
        *(x, x.stride(0), gates, gates.stride(0), result, width, gates.shape[1], activation, block),
        **_row_options(x, block),
    )
    return result


def gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    """activation(gate) * up, where each row holds its gates and then its ups, if it has any."""
    gates, ups = (gate_up, gate_up) if activation in PLAIN_ACTIVATIONS else gate_up.chunk(2, 1)
    return gate(ups, gates, activation)


@triton.jit
def to_8_bits(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Rows as floats that int8 or FP8 holds exactly, and each row's scale."""
    scale = tl.max(tl.abs(x), 1) / (127 if dtype.is_int() else _FP8_LIMIT)
    x /= tl.maximum(scale, 1e-30)[:, None]
    if dtype.is_int():
        x = tl.floor(x + 0.5)
    else:
        # Beside 2**20 times its own power of two, x keeps three bits. The interpreter's cast would misround.
        power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        large = tl.maximum(power, 2.0**-6) * (1.5 * 2.0**20)
        x = x + large - large
    return x, scale


@triton.jit
def _to_fp8(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> None:
    start_next_and_wait()
    token, columns = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, block)[None, :]
    offsets = token.to(tl.int64)[:, None] * width + columns
    rounded, scale = to_8_bits(tl.load(x + offsets, columns < width, 0.0).to(tl.float32), tl.float8e4nv)
    tl.store(codes + offsets, rounded, columns < width)
    tl.store(scales + token, scale)


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and a scale for each token."""
    codes, scales = torch.empty_like(x, dtype=FP8), x.new_empty(len(x), dtype=torch.float32)
    block = triton.next_power_of_2(x.shape[1])
    _to_fp8[(len(x),)](x, codes, scales, x.shape[1], block, **_row_options(x, block))
    return codes, scales
