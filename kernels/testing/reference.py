"""The kernels' operations in plain float64 torch, on whole sequences, to check the back ends against."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from radixserve.kernels.blocks import Layer, run_layers
from radixserve.kernels.formats.quantize import quantize
from radixserve.kernels.interface import (
    Activation,
    AttentionSpec,
    HeadNorms,
    KVDtype,
    Norm,
    Projection,
    Quantization,
)
from radixserve.kernels.testing import experts


def dequantized(weight: Tensor, quantization: Quantization | None = None) -> Tensor:
    """The values that a packed matrix stands for."""
    if quantization is None:
        return weight.double()
    codes, scales = quantize(weight, quantization)
    return (codes.double() * scales.double()[..., None]).flatten(1)[:, : weight.shape[1]]


def linear(x: Tensor, weight: Projection | Tensor, quantization: Quantization | None = None) -> Tensor:
    projection = Projection.of(weight)
    first, *others = (x.double() @ dequantized(part, quantization).T for part in projection.parts)
    if projection.gate:
        return activate(first, projection.gate) * others[0]
    return torch.cat([first, *others], -1) + (0 if projection.bias is None else projection.bias)


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight if norm else x


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "silu":
        return torch.nn.functional.silu(x.double())
    return torch.nn.functional.gelu(x.double(), approximate="tanh")


def rope(heads: Tensor, table: Tensor | None) -> Tensor:
    """Turn `heads` [num_tokens, num_heads, head_dim], whose positions count from 0."""
    if table is None:
        return heads
    half = table.shape[1] // 2
    cosines, sines = table[: len(heads), None].cpu().double().split(half, -1)
    first, second, rest = heads.tensor_split([half, 2 * half], -1)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], -1)


def as_stored(heads: Tensor, kv_dtype: KVDtype) -> Tensor:
    """Keys or values after the rounding that a pool applies."""
    if kv_dtype != "int8":
        return heads.to(getattr(torch, kv_dtype)).double()
    scales = heads.abs().amax(-1, keepdim=True) / 127
    return (heads / scales).nan_to_num(0).round() * scales


def attend(qkv: Tensor, spec: AttentionSpec, kv_dtype: KVDtype, norms: HeadNorms | None = None) -> Tensor:
    """Causal attention over one sequence from its first token."""
    heads = qkv.double().unflatten(1, (-1, spec.head_dim))
    queries, keys, values = heads.tensor_split([spec.num_heads, spec.num_heads + spec.num_kv_heads], 1)
    if norms:
        queries = rms_norm(queries, Norm(norms.query, norms.eps))
        keys = rms_norm(keys, Norm(norms.key, norms.eps))
    queries = rope(queries, spec.rope).unflatten(1, (spec.num_kv_heads, -1))
    keys = as_stored(rope(keys, spec.rope), kv_dtype)

    scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * spec.scale
    if spec.soft_cap is not None:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
    distances = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    visible = (distances >= 0) & (distances < (spec.window or len(qkv)))
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, as_stored(values, kv_dtype)).flatten(1)


def add_and_norm(
    hidden: Tensor, update: Tensor, scale: float, update_norm: Norm | None, next_norm: Norm | None
) -> tuple[Tensor, Tensor]:
    hidden = hidden + scale * rms_norm(update, update_norm)
    return hidden, rms_norm(hidden, next_norm)


def layer(
    hidden: Tensor, stored: Layer, kv_dtype: KVDtype, quantization: Quantization | None = None
) -> Tensor:
    """One layer, not packed, over one sequence from its first token. That needs no cache."""
    no_cache: Any = None
    ops: Any = SimpleNamespace(
        linear=partial(linear, quantization=quantization),
        rms_norm=rms_norm,
        attend=lambda qkv, spec, cache, norms: attend(qkv, spec, kv_dtype, norms),
        experts=lambda *arguments: experts.mix(ops, *arguments),
        select=lambda x: x,
        add_and_norm=add_and_norm,
    )
    result: Tensor = run_layers([stored], [no_cache], None, ops, hidden.double(), None)
    return result


def sampling_distribution(
    logits: Tensor, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> Tensor:
    """The probability with which each token of one row of logits is drawn."""
    if temperature == 0:
        return torch.nn.functional.one_hot(logits.argmax(), len(logits)).double()
    scaled = logits.double() / temperature
    ranked = scaled.sort(descending=True).values
    if top_k:
        ranked = ranked[ranked >= ranked[:top_k][-1]]
    if top_p < 1:
        ranked = ranked[: int((ranked.softmax(0).cumsum(0) < top_p).sum()) + 1]
    kept = (scaled >= ranked[-1]) & ((scaled - ranked[0]).exp() >= min_p)
    return scaled.masked_fill(~kept, -torch.inf).softmax(0)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest distance between two rows, over the expected row's length. NaN counts as infinite."""
    distances = (actual.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return float(distances.nan_to_num(torch.inf, torch.inf).max())


def tolerance(
    dtype: torch.dtype, kv_dtype: KVDtype = "float32", quantization: Quantization | None = None
) -> float:
    """The `relative_error` that rounding explains. A key near a tie may be stored one step away."""
    by_type = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2, "int8": 2e-2}
    integer_products = 6e-5 if quantization else 0  # which take activations rounded to 16 bits
    return by_type[str(dtype).removeprefix("torch.")] + by_type[kv_dtype] + integer_products
