"""The layout of a KV page, and the kernels that write and copy pages.

A page holds [layer, keys or values, KV head, token, element]. In an int8 pool one float32 scale per
token and head follows, in the same order.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.interface import AttentionSpec, Batch, HeadNorms, KVPool, LayerCache, PoolSpec
from radixserve.kernels.moves import RUN
from radixserve.kernels.triton.tiles import UNFUSED

SEARCH_BLOCK = tl.constexpr(256)
# Their lengths and addresses change from step to step, which must not compile another kernel.
BATCH_ARGUMENTS = ["query_starts", "kv_lens", "slots", "block_tables", "table_stride"]


@dataclass(frozen=True)
class HeadShape:
    """What a layer's attention kernels are compiled for. A zero turns an option off."""

    num_kv_heads: int
    group: int  # query heads per KV head
    head_dim: int
    padded_dim: int
    page_size: int
    window: int
    soft_cap: float
    scale: float


@dataclass(frozen=True)
class LayerPages:
    """Typed views of a pool that start at one layer's keys."""

    shape: HeadShape
    elements: Tensor  # [num_pages, ...]
    scales: Tensor | None
    block_tables: Tensor

    def arguments(self, batch: Batch) -> dict[str, object]:
        """What every kernel needs to find a sequence's KV."""
        return {
            "elements": self.elements,
            "scales": self.scales,
            "page_stride": self.elements.stride(0),
            "block_tables": self.block_tables,
            "table_stride": self.block_tables.stride(0),
            "query_starts": batch.query_starts,
            "kv_lens": batch.kv_lens,
            "slots": batch.slots,
            "shape": self.shape,
        }


def _vectors_per_layer(spec: PoolSpec) -> int:
    return 2 * spec.num_kv_heads * spec.page_size


def page_bytes(spec: PoolSpec) -> int:
    element_type: torch.dtype = getattr(torch, spec.dtype)
    vector_bytes = spec.head_dim * element_type.itemsize + (4 if spec.dtype == "int8" else 0)
    return spec.num_layers * _vectors_per_layer(spec) * vector_bytes


def token_views(pool: KVPool) -> list[Tensor]:
    """The pool as `moves.move_between` takes it."""
    spec = pool.spec
    num_heads = 2 * spec.num_layers * spec.num_kv_heads
    num_elements = num_heads * spec.page_size * spec.head_dim
    parts = [pool.pages.view(getattr(torch, spec.dtype))[:, :num_elements]]
    if spec.dtype == "int8":
        parts.append(pool.pages.view(torch.float32)[:, num_elements // 4 :])
    return [part.unflatten(1, (num_heads, spec.page_size // RUN, RUN, -1)).movedim(1, 3) for part in parts]


def layer_pages(cache: LayerCache, attention: AttentionSpec) -> LayerPages:
    pool, spec = cache.pool, cache.pool.spec
    vectors = _vectors_per_layer(spec)
    elements = pool.pages.view(getattr(torch, spec.dtype))[:, cache.layer * vectors * spec.head_dim :]
    scales = None
    if spec.dtype == "int8":
        first_scale = spec.num_layers * vectors * spec.head_dim // 4
        scales = pool.pages.view(torch.float32)[:, first_scale + cache.layer * vectors :]
    shape = HeadShape(
        num_kv_heads=spec.num_kv_heads,
        group=attention.num_heads // spec.num_kv_heads,
        head_dim=spec.head_dim,
        padded_dim=max(16, triton.next_power_of_2(spec.head_dim)),
        page_size=spec.page_size,
        window=attention.window or 0,
        soft_cap=float(attention.soft_cap or 0),
        scale=float(attention.scale),
    )
    return LayerPages(shape, elements, scales, pool.block_tables)


@triton.jit
def _load_head(
    rows: tl.tensor,
    head: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    turns: tl.tensor,
    shape: tl.constexpr,
    rotary_dim: tl.constexpr,
) -> tl.tensor:
    """One head of some tokens in float32, after its norm and RoPE."""
    dims = tl.arange(0, shape.padded_dim)[None, :]
    inside = dims < shape.head_dim
    start = head * shape.head_dim
    x = tl.load(rows + start + dims, inside, 0.0).to(tl.float32)
    if norm is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / shape.head_dim + eps)[:, None]
        x *= inverse_rms * tl.load(norm + dims, inside, 0.0)
    if rotary_dim:
        half: tl.constexpr = rotary_dim // 2
        turning = dims < rotary_dim
        partners = (dims + half) % rotary_dim
        partner = tl.load(rows + start + partners).to(tl.float32)
        if norm is not None:
            partner *= inverse_rms * tl.load(norm + partners)
        cosines = tl.load(turns + dims % half, turning, 1.0)
        sines = tl.load(turns + half + dims % half, turning, 0.0)
        x = x * cosines + tl.where(dims < half, -partner, partner) * sines
    return x


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, "positions", "num_sequences"])
def _rope_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    num_sequences: tl.tensor,
    elements: tl.tensor,
    scales: tl.tensor,
    page_stride: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    slots: tl.tensor,
    shape: tl.constexpr,
    rotary_dim: tl.constexpr,
    block_tokens: tl.constexpr,
) -> None:
    """One program per block of tokens and head, be it of queries, keys or values."""
    first_token, head = tl.program_id(0) * block_tokens, tl.program_id(1)
    num_tokens = tl.load(query_starts + num_sequences)
    if first_token >= num_tokens:
        return

    num_heads: tl.constexpr = shape.num_kv_heads * shape.group
    real = first_token + tl.arange(0, block_tokens) < num_tokens
    tokens = tl.minimum(first_token + tl.arange(0, block_tokens), num_tokens - 1)
    rows = qkv + tokens.to(tl.int64)[:, None] * ((num_heads + 2 * shape.num_kv_heads) * shape.head_dim)
    turns = rope + tl.load(positions + tokens).to(tl.int64)[:, None] * rotary_dim if rotary_dim else None
    dims = tl.arange(0, shape.padded_dim)[None, :]
    inside = real[:, None] & (dims < shape.head_dim)
    if head < num_heads:
        query = _load_head(rows, head, query_norm, eps, turns, shape, rotary_dim)
        tl.store(
            queries + (tokens.to(tl.int64)[:, None] * num_heads + head) * shape.head_dim + dims, query, inside
        )
        return

    # Counting the sequences that end before a token waits for one load; a binary search, for several.
    sequences = tl.full([block_tokens], 0, tl.int32)
    for first in range(0, num_sequences, SEARCH_BLOCK):
        others = tl.arange(0, SEARCH_BLOCK) + first
        ends = tl.load(query_starts + others + 1, others < num_sequences, num_tokens)
        sequences += tl.sum((ends[None, :] <= tokens[:, None]).to(tl.int32), 1)
    indices = tl.load(kv_lens + sequences) - tl.load(query_starts + sequences + 1) + tokens
    pages = tl.load(block_tables + tl.load(slots + sequences) * table_stride + indices // shape.page_size)
    page_starts = pages.to(tl.int64) * page_stride
    vectors = (head - num_heads) * shape.page_size + indices % shape.page_size

    if head < num_heads + shape.num_kv_heads:
        x = _load_head(rows, head, key_norm, eps, turns, shape, rotary_dim)
    else:
        x = _load_head(rows, head, None, eps, None, shape, 0)
    if scales is not None:
        scale = tl.max(tl.abs(x), 1) / 127
        tl.store(scales + (page_starts >> 2) + vectors, scale, real)
        x = tl.floor(x / tl.maximum(scale, 1e-30)[:, None] + 0.5)
    tl.store(elements + (page_starts + vectors * shape.head_dim)[:, None] + dims, x, inside)


def rope_and_store(
    qkv: Tensor, pages: LayerPages, batch: Batch, rope: Tensor | None, norms: HeadNorms | None
) -> Tensor:
    """Store the new keys and values, and return the queries.

    The queries get a tensor of their own: turned in place, a thread could read its partner too late.
    """
    shape = pages.shape
    queries = qkv.new_empty(len(qkv), shape.num_kv_heads * shape.group * shape.head_dim)
    block_tokens = max(1024 // shape.padded_dim, 1)
    _rope_and_store[triton.cdiv(len(qkv), block_tokens), shape.num_kv_heads * (shape.group + 2)](
        qkv,
        queries,
        *((norms.query, norms.key, float(norms.eps)) if norms else (None, None, 0.0)),
        rope,
        batch.positions,
        len(batch.kv_lens),
        **pages.arguments(batch),
        rotary_dim=0 if rope is None else rope.shape[1],
        block_tokens=block_tokens,
        **UNFUSED,
    )
    return queries


@triton.jit(do_not_specialize=["sources", "targets", "count"])
def _copy_pages(
    words: tl.tensor,
    page_stride: tl.tensor,
    page_words: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    count: tl.tensor,
    block: tl.constexpr,
) -> None:
    """A program takes the same part of every page, so the copies stay in order without a grid-wide wait."""
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    inside = offsets < page_words
    for copy in range(count):
        part = tl.load(words + tl.load(sources + copy).to(tl.int64) * page_stride + offsets, inside)
        tl.store(words + tl.load(targets + copy).to(tl.int64) * page_stride + offsets, part, inside)
        tl.debug_barrier()


def copy_pages(pool: KVPool, sources: Tensor, targets: Tensor) -> None:
    words, block = pool.pages.view(torch.int32), 2048
    grid = (triton.cdiv(words.shape[1], block),)
    _copy_pages[grid](
        words, words.stride(0), words.shape[1], sources, targets, len(sources), block, **UNFUSED
    )
