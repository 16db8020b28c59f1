"""The kernel before attention: it applies the heads' norms and RoPE, and stores the keys and values."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.interface import AttentionSpec, Batch, HeadNorms
from radixserve.kernels.triton.dependent_launch import early_start, prefetch, start_next, wait_for_inputs
from radixserve.kernels.triton.pages import BATCH_ARGUMENTS, LayerPages, padded
from radixserve.kernels.triton.rowwise import to_8_bits
from radixserve.kernels.triton.tiles import UNFUSED


@dataclass(frozen=True)
class _RowShape:
    width: int  # of a token's queries, keys, values and gates
    padded_dim: int
    rotary_start: int
    rotary_dim: int
    key_norm_dim: int


@triton.jit
def _load_head(
    starts: tl.tensor,
    norm: tl.tensor,
    norm_dim: tl.constexpr,
    eps: tl.tensor,
    turns: tl.tensor,
    head_dim: tl.constexpr,
    row: tl.constexpr,
) -> tl.tensor:
    """One head of some tokens in float32, after its norm and RoPE. `turns` points to each one's cosine."""
    dims = tl.arange(0, row.padded_dim)[None, :]
    if norm is not None:
        prefetch(norm + tl.minimum(dims, norm_dim - 1))
    wait_for_inputs()
    x = tl.load(starts + dims, dims < head_dim, 0.0).to(tl.float32)
    if norm is not None:
        inverse_rms = tl.rsqrt(tl.sum(tl.where(dims < norm_dim, x * x, 0.0), 1) / norm_dim + eps)[:, None]
        x *= tl.where(dims < norm_dim, inverse_rms * tl.load(norm + dims, dims < norm_dim, 0.0), 1.0)
    if turns is not None:
        half: tl.constexpr = row.rotary_dim // 2
        turning = (dims >= row.rotary_start) & (dims < row.rotary_start + row.rotary_dim)
        is_first = dims < row.rotary_start + half
        partners = dims + tl.where(is_first, half, -half)
        partner = tl.load(starts + partners, turning, 0.0).to(tl.float32)
        if norm is not None and row.rotary_start < norm_dim:
            partner *= inverse_rms * tl.load(norm + partners, turning, 0.0)
        sines = tl.load(turns + half, turning, 0.0)
        x = x * tl.load(turns, turning, 1.0) + tl.where(is_first, -partner, partner) * sines
    return x


@triton.jit(
    do_not_specialize=[
        *BATCH_ARGUMENTS,
        "positions",
        "position_stride",
        "query_starts",
        "kv_lens",
        "num_sequences",
    ]
)
def _rope_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    eps: tl.tensor,
    rope: tl.tensor,
    axes: tl.tensor,
    positions: tl.tensor,
    position_stride: tl.tensor,
    sequences: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    num_sequences: tl.tensor,
    elements: tl.tensor,
    scales: tl.tensor,
    page_stride: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    shape: tl.constexpr,
    row: tl.constexpr,
    block_tokens: tl.constexpr,
) -> None:
    """One program per block of tokens and head, be it of queries, keys or values."""
    start_next()
    first_token, head = tl.program_id(0) * block_tokens, tl.program_id(1)
    num_tokens = tl.load(query_starts + num_sequences)
    if first_token >= num_tokens:
        wait_for_inputs()
        return

    real = first_token + tl.arange(0, block_tokens) < num_tokens
    tokens = tl.minimum(first_token + tl.arange(0, block_tokens), num_tokens - 1)
    starts = qkv + tokens.to(tl.int64)[:, None] * row.width + head * shape.head_dim
    dims, turns = tl.arange(0, row.padded_dim)[None, :], None
    if rope is not None:
        pairs = tl.maximum(dims - row.rotary_start, 0) % (row.rotary_dim // 2)
        own = positions + tokens[:, None] * position_stride
        if axes is not None:
            own += tl.load(axes + pairs)
        turns = rope + tl.load(own).to(tl.int64) * row.rotary_dim + pairs
    inside = real[:, None] & (dims < shape.head_dim)
    if head < shape.num_heads:
        query = _load_head(starts, query_norm, shape.head_dim, eps, turns, shape.head_dim, row)
        tl.store(
            queries + (tokens.to(tl.int64)[:, None] * shape.num_heads + head) * shape.head_dim + dims,
            query,
            inside,
        )
        return

    sequence = tl.load(sequences + tokens)
    indices = tl.load(kv_lens + sequence) - tl.load(query_starts + sequence + 1) + tokens
    pages = tl.load(block_tables + tl.load(slots + sequence) * table_stride + indices // shape.page_size)
    page_starts = pages.to(tl.int64) * page_stride
    vectors = (head - shape.num_heads) * shape.page_size + indices % shape.page_size
    if head < shape.num_heads + shape.num_kv_heads:
        x = _load_head(starts, key_norm, row.key_norm_dim, eps, turns, shape.head_dim, row)
    else:
        x = _load_head(starts, value_norm, shape.head_dim, eps, None, shape.head_dim, row)
    if scales is not None:
        x, scale = to_8_bits(x, elements.dtype.element_ty)
        tl.store(scales + (page_starts >> 2) + vectors, scale, real)
    tl.store(elements + (page_starts + vectors * shape.head_dim)[:, None] + dims, x, inside)


def rope_and_store(
    qkv: Tensor,
    spec: AttentionSpec,
    pages: LayerPages,
    batch: Batch,
    sequences: Tensor,
    rope: Tensor | None,
    axes: Tensor | None,
    norms: HeadNorms | None,
) -> Tensor:
    """Store the new keys and values, and return the queries.

    The queries get a tensor of their own: turned in place, a thread could read its partner too late.
    """
    queries, positions = qkv.new_empty(len(qkv), spec.qkv_widths[0]), batch.positions
    if axes is None or batch.rope_positions is None:
        axes = None
    else:
        positions = batch.rope_positions
    rotary_dim, norms = 0 if rope is None else rope.shape[1], norms or HeadNorms(None, None, 0.0)
    row = _RowShape(qkv.shape[1], padded(spec.head_dim), spec.latent_dim, rotary_dim, spec.value_dim)
    block_tokens = max(1024 // row.padded_dim, 1)
    _rope_and_store[triton.cdiv(len(qkv), block_tokens), sum(spec.qkv_widths[:3]) // spec.head_dim](
        *(qkv, queries, norms.query, norms.key, norms.value, float(norms.eps), rope, axes, positions),
        *(positions.stride(0), sequences, batch.query_starts, batch.kv_lens, len(batch.kv_lens)),
        **pages.arguments(batch),
        row=row,
        block_tokens=block_tokens,
        **UNFUSED,
        **early_start(qkv.device),
    )
    return queries
