"""An attention layer as compiled code sees it, and what happens to its heads before they attend."""

from typing import NamedTuple

import torch

from radixserve.kernels.cpu.compiler import compiled, inlined, kernel
from radixserve.kernels.cpu.elements import load_first, store_first
from radixserve.kernels.cpu.memory import Floats, Ints, Pointer, prefetch_to_write
from radixserve.kernels.cpu.norms import normalize_row
from radixserve.kernels.cpu.pages import Cache, store_token
from radixserve.kernels.cpu.plan import Queries, Query, Sequences, table_of
from radixserve.kernels.cpu.tensors import address
from radixserve.kernels.cpu.tiles import Rows
from radixserve.kernels.cpu.vector import LANES
from radixserve.kernels.interface import AttentionSpec, HeadNorms

UNLIMITED = 2**30  # positions


class Shape(NamedTuple):
    """All of a layer that decides how its work is divided."""

    num_kv_heads: int
    group: int  # query heads for each
    head_dim: int
    value_dim: int
    window: int
    lookahead: int  # 0 if it is causal


class Heads(NamedTuple):
    """An `AttentionSpec`, with the layer's small weights."""

    shape: Shape
    scale: float
    soft_cap: float  # 0 for none
    rope: Floats
    rope_axes: Ints
    rotary_dim: int
    query_norm: Floats
    key_norm: Floats
    value_norm: Floats
    eps: float
    sinks: Floats
    position_bias: Floats
    num_distances: int  # in each head's row of it
    num_stored: int  # KV heads, or 0 if it shares another layer's
    gates: int  # their column in a token's row, or 0 for none


class Store(NamedTuple):
    heads: Heads
    cache: Cache
    sequences: Sequences
    qkv: Rows
    queries: Queries
    scratch: Rows


def describe_heads(spec: AttentionSpec, norms: HeadNorms | None, sinks: torch.Tensor | None) -> Heads:
    if spec.rope is not None and not spec.rope.is_contiguous():
        raise ValueError("the RoPE table must be contiguous")
    norms, group = norms or HeadNorms(None, None, 0.0), spec.num_heads // spec.num_kv_heads
    window = min(spec.window or UNLIMITED, UNLIMITED)
    lookahead = min(spec.lookahead or UNLIMITED, UNLIMITED) if spec.bidirectional else 0
    return Heads(
        shape=Shape(spec.num_kv_heads, group, spec.head_dim, spec.value_dim, window, lookahead),
        scale=spec.scale,
        soft_cap=spec.soft_cap or 0.0,
        rope=address(spec.rope, torch.float32),
        rope_axes=address(spec.rope_axes, torch.int32),
        rotary_dim=0 if spec.rope is None else spec.rope.shape[1],
        query_norm=address(norms.query, torch.float32),
        key_norm=address(norms.key, torch.float32),
        value_norm=address(norms.value, torch.float32),
        eps=norms.eps,
        sinks=address(sinks, torch.float32),
        position_bias=address(spec.position_bias, torch.float32),
        num_distances=0 if spec.position_bias is None else spec.position_bias.shape[1],
        num_stored=0 if spec.shares_kv else spec.num_kv_heads,
        gates=sum(spec.qkv_widths[:-1]) if spec.gated else 0,
    )


@inlined
def visible_range(shape: Shape, sequences: Sequences, query: Query) -> tuple[int, int]:
    """The first position that a query sees, and the one after the last."""
    last = query.position
    if shape.lookahead and sequences.last_visible:
        last = min(
            max(last, sequences.last_visible[query.token * sequences.rope_stride]), last + shape.lookahead
        )
    return max(0, query.position - shape.window + 1), last + 1


@kernel(Store)
def store_kv(jobs: Pointer, task: int, worker: int) -> None:
    """Normalize and rotate one token's heads in place, and store its keys and values."""
    heads, cache, sequences, qkv, queries, scratch = jobs[0]
    shape, query = heads.shape, queries[task]
    row, num_heads = qkv.data + query.token * qkv.stride, shape.num_kv_heads * shape.group
    angles = _angles(heads, sequences, query.token, scratch.data + worker * scratch.stride)
    for head in range(num_heads + heads.num_stored):
        x = row + head * shape.head_dim
        for offset in range(0, shape.head_dim, LANES):
            prefetch_to_write(x + qkv.stride + offset)  # the next task's, most likely
        if head < num_heads:
            _normalize(x, shape.head_dim, heads.query_norm, heads.eps)
        else:
            _normalize(x, shape.value_dim, heads.key_norm, heads.eps)
        _rotate(x + cache.latent_dim, angles, heads.rotary_dim // 2)
    for head in range(heads.num_stored):
        key = row + (num_heads + head) * shape.head_dim
        value = key + heads.num_stored * shape.head_dim
        _normalize(value, shape.head_dim, heads.value_norm, heads.eps)
        store_token(cache, table_of(cache, query), head, query.place, key, value)


@inlined
def _normalize(x: Floats, size: int, weight: Floats, eps: float) -> None:
    if weight:
        normalize_row(x, size, weight, eps, x, False, 1.0)


@inlined
def _angles(heads: Heads, sequences: Sequences, token: int, room: Floats) -> Floats:
    """A token's row of the RoPE table, which multimodal RoPE puts together from three."""
    if not heads.rope_axes or not sequences.rope_positions:
        return heads.rope + sequences.positions[token] * heads.rotary_dim
    half = heads.rotary_dim // 2
    for pair in range(half):
        position = sequences.rope_positions[token * sequences.rope_stride + heads.rope_axes[pair]]
        row = heads.rope + position * heads.rotary_dim
        room[pair], room[half + pair] = row[pair], row[half + pair]
    return room


@compiled
def _rotate(x: Floats, angles: Floats, half: int) -> None:
    for start in range(0, half, LANES):
        left = half - start
        first, second = load_first(x + start, left, 0.0), load_first(x + half + start, left, 0.0)
        cosine, sine = load_first(angles + start, left, 0.0), load_first(angles + half + start, left, 0.0)
        store_first(x + start, left, first * cosine - second * sine)
        store_first(x + half + start, left, second * cosine + first * sine)
