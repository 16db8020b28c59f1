"""The kernels' operations in plain float64 torch, on whole sequences, to check the back ends against."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from radixserve.kernels.blocks import Layer, mixer_specs, run_layers
from radixserve.kernels.formats.quantize import quantize, quantize_fp8
from radixserve.kernels.formats.rows import Quantized
from radixserve.kernels.interface import (
    PLAIN_ACTIVATIONS,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    AttentionSpec,
    Gate,
    HeadMatrices,
    HeadNorms,
    KVDtype,
    LowRank,
    Norm,
    Precision,
    Projection,
    Quantization,
)
from radixserve.kernels.testing import experts, recurrent

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
    "geglu": torch.nn.functional.gelu,
    "gelu": torch.nn.functional.gelu,
    "relu": torch.relu,
    "relu2": lambda x: x.relu().square(),
    "tanh": torch.tanh,
}


def dequantized(weight: Tensor | Quantized, quantization: Quantization | None = None) -> Tensor:
    """The values that a packed matrix stands for."""
    if isinstance(weight, Quantized):
        return weight.float().double()
    if quantization is None:
        return weight.double()
    if quantization == "fp8":
        return as_stored(weight, "fp8")
    codes, scales = quantize(weight, quantization)
    return (codes.double() * scales.double()[..., None]).flatten(1)[:, : weight.shape[1]]


def linear(x: Tensor, weight: Projection | Tensor, quantization: Quantization | None = None) -> Tensor:
    projection = Projection.of(weight)
    result = torch.cat([x.double() @ dequantized(part, quantization).T for part in projection.parts], -1)
    result = result if projection.bias is None else result + projection.bias
    if projection.gate is None:
        return result
    if projection.gate in PLAIN_ACTIVATIONS:
        return activate(result, projection.gate)
    gate, up = result.chunk(2, -1)
    if projection.gate == "clamped_swiglu":
        gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)
    return activate(gate, projection.gate) * up


def merged(projection: Projection, update: LowRank) -> Projection:
    change = torch.einsum("or,ori->oi", update.up.double(), update.down.double()[update.modules])
    own = change.split(list(map(len, projection.parts)))
    return replace(
        projection, parts=tuple(dequantized(p) + c for p, c in zip(projection.parts, own, strict=True))
    )


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    x = x.double()
    if norm and norm.bias is not None:
        return normalize(x - x.mean(-1, keepdim=True), Norm(norm.weight, norm.eps)) + norm.bias
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight if norm else x


def activate(x: Tensor, activation: Activation) -> Tensor:
    return _ACTIVATIONS[activation](x.double())


def gate(x: Tensor, gates: Tensor, activation: Gate) -> Tensor:
    if activation == "sigmoid":
        return x.double() * gates.double().sigmoid()
    return x.double() * (activate(gates, activation) if activation else gates)


def norm_groups(x: Tensor, norm: Norm, size: int) -> Tensor:
    return normalize(x.unflatten(1, (-1, size)), Norm(norm.weight.view(-1, size), norm.eps)).flatten(1)


def linear_heads(x: Tensor, matrices: HeadMatrices) -> Tensor:
    num_heads, _, inputs = matrices.weight.shape
    taken, rest = x.double().unflatten(1, (num_heads, -1)).tensor_split([inputs], -1)
    return torch.cat([torch.einsum("thi,hoi->tho", taken, matrices.weight.double()), rest], -1).flatten(1)


def rope(heads: Tensor, spec: AttentionSpec, rope_positions: Tensor | None = None) -> Tensor:
    """Turn `heads` [num_tokens, num_heads, head_dim], whose positions count from 0 unless they are given."""
    if spec.rope is None:
        return heads
    table, half = spec.rope.cpu().double(), spec.rope.shape[1] // 2
    turns = table[: len(heads)]
    if rope_positions is not None and spec.rope_axes is not None:
        turns = table.gather(0, rope_positions[:, spec.rope_axes.cpu().repeat(2)].long())
    cosines, sines = turns[:, None].split(half, -1)
    latent, first, second, rest = heads.tensor_split([spec.latent_dim + n * half for n in range(3)], -1)
    return torch.cat([latent, first * cosines - second * sines, second * cosines + first * sines, rest], -1)


def as_stored(heads: Tensor, kv_dtype: KVDtype) -> Tensor:
    """Keys or values after the rounding that a pool applies."""
    if kv_dtype == "fp8":
        codes, scales = quantize_fp8(heads)
        return codes.double() * scales[..., None]
    if kv_dtype == "int16":  # which `tolerance` allows for
        return heads
    if kv_dtype != "int8":
        return heads.to(getattr(torch, kv_dtype)).double()
    scales = heads.abs().amax(-1, keepdim=True) / 127
    return (heads / scales).nan_to_num(0).round() * scales


def _head_norm(heads: Tensor, norms: HeadNorms | None, name: str) -> Tensor:
    """Of as many leading elements as it has weights."""
    if norms is None or (weight := getattr(norms, name)) is None:
        return heads
    covered, rest = heads.tensor_split([len(weight)], -1)
    return torch.cat([normalize(covered, Norm(weight, norms.eps)), rest], -1)


def keys_and_values(
    qkv: Tensor,
    spec: AttentionSpec,
    kv_dtype: KVDtype,
    norms: HeadNorms | None = None,
    rope_positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """What a layer stores, each [num_tokens, num_kv_heads, size]."""
    _, keys, values, _ = qkv.double().split(list(spec.qkv_widths), 1)
    keys = _head_norm(keys.unflatten(1, (spec.num_kv_heads, -1)), norms, "key")
    keys = as_stored(rope(keys, spec, rope_positions), kv_dtype)
    if spec.latent_dim:
        return keys, keys[..., : spec.latent_dim]
    return keys, as_stored(_head_norm(values.unflatten(1, (spec.num_kv_heads, -1)), norms, "value"), kv_dtype)


def attend(
    qkv: Tensor,
    spec: AttentionSpec,
    kv_dtype: KVDtype,
    norms: HeadNorms | None = None,
    sinks: Tensor | None = None,
    *,
    rope_positions: Tensor | None = None,
    last_visible: Tensor | None = None,
    source: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Attention over one sequence from its first token. `source` is the KV that it shares, if any."""
    queries, _, _, gates = qkv.double().split(list(spec.qkv_widths), 1)
    queries = _head_norm(queries.unflatten(1, (spec.num_heads, -1)), norms, "query")
    queries = rope(queries, spec, rope_positions).unflatten(1, (spec.num_kv_heads, -1))
    keys, values = source or keys_and_values(qkv, spec, kv_dtype, norms, rope_positions)

    scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * spec.scale
    if spec.soft_cap is not None:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
    positions = torch.arange(len(qkv))
    last = last_visible if spec.bidirectional and last_visible is not None else positions
    visible = (positions <= last[:, None]) & (positions[:, None] - positions < (spec.window or len(qkv)))
    distances = positions - positions[:, None]
    visible &= distances <= (spec.lookahead or len(qkv))
    if (bias := spec.position_bias) is not None:
        scores += bias.cpu()[:, distances + bias.shape[1] // 2].unflatten(0, (spec.num_kv_heads, -1))
    scores = scores.masked_fill(~visible, -torch.inf)
    log_totals = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_totals = log_totals.logaddexp(sinks.double().view(spec.num_kv_heads, -1, 1, 1))
    attended = torch.einsum("hgqk,khd->qhgd", (scores - log_totals).exp(), values).flatten(1)
    return attended * gates.sigmoid() if spec.gated else attended


def add_and_norm(
    hidden: Tensor, update: Tensor, scale: float, update_norm: Norm | None, next_norm: Norm | None
) -> tuple[Tensor, Tensor]:
    hidden = hidden + scale * normalize(update, update_norm)
    return hidden, normalize(hidden, next_norm)


def layer(
    hidden: Tensor, stored: Layer, kv_dtype: KVDtype, quantization: Quantization | None = None
) -> Tensor:
    """One layer, not packed, over one sequence from its first token. That needs no cache."""
    no_cache: Any = None
    ops: Any = SimpleNamespace(
        linear=partial(linear, quantization=quantization),
        normalize=normalize,
        normalize_hidden=normalize,
        linear_heads=linear_heads,
        join=lambda *parts: torch.cat(parts, 1),
        attend=lambda qkv, spec, cache, *weights: attend(qkv, spec, kv_dtype, *weights),
        recur=lambda x, recurrence, cache: recurrent.recur(x, recurrence),
        columns=lambda x, start, stop: x[:, start:stop],
        gate=gate,
        norm_groups=norm_groups,
        experts=lambda *arguments: experts.mix(ops, *arguments),
        select=lambda x: x,
        add=torch.add,
        add_and_norm=add_and_norm,
    )
    result: Tensor = run_layers(
        [stored], [no_cache] * len(mixer_specs([stored])), None, ops, hidden.double(), None
    )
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
    dtype: torch.dtype | Precision, kv_dtype: KVDtype = "float32", quantization: Quantization | None = None
) -> float:
    """The `relative_error` that rounding explains. A key near a tie may be stored one step away."""
    by_type = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2, "int16": 2e-3, "int8": 2e-2, "fp8": 8e-2}
    # Quantized products round their inputs: to FP8, or at worst to 16 bits.
    rounded_inputs = by_type["fp8"] if quantization == "fp8" else 6e-5 if quantization else 0
    name = str(dtype).removeprefix("torch.")
    if name == "int8":  # which rounds only products with int8 weights so, and those weights in another way
        name, rounded_inputs = "int16", 4e-2 if quantization == "int8" else rounded_inputs
    return by_type[name] + by_type[kv_dtype] + rounded_inputs
