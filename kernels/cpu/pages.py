"""The layout of KV pages, and the moves in and out of them.

A page is [layers, KV heads, chunks of 16 tokens]. A chunk holds its keys as one panel [head_dim, 16], then
its values as [16, head_dim], with head_dim padded to whole vectors. With int8, float32 scales for the 16
keys and the 16 values follow.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from radixserve.kernels.cpu.compiler import compiled, inlined
from radixserve.kernels.cpu.elements import VECTOR_BYTES, is_quantized, load, load_first, store, vector_bytes
from radixserve.kernels.cpu.functions import round_up
from radixserve.kernels.cpu.memory import Bytes, Floats, Ints, Pointer, Stored, cast, prefetch
from radixserve.kernels.cpu.tensors import address
from radixserve.kernels.cpu.vector import LANES, broadcast, lane, largest_lane, maximum
from radixserve.kernels.interface import AttentionSpec, KVPool, LayerCache, PoolSpec

BLOCK = 64  # the positions that attention takes at a time


class Cache(NamedTuple):
    """One layer's part of a pool."""

    pages: Stored
    page_bytes: int
    page_shift: int  # log2 of the page size
    head_bytes: int
    chunk_bytes: int
    head_dim: int
    block_tables: Ints
    table_stride: int


class Block(NamedTuple):
    """The KV of BLOCK positions as float32 panels."""

    keys: Floats  # [BLOCK / 16, head_dim, 16]
    values: Floats  # [head_dim / 16, BLOCK, 16]


def _chunk_bytes(spec: PoolSpec) -> int:
    scale_bytes = 2 * VECTOR_BYTES["float32"] if spec.dtype == "int8" else 0
    return 2 * round_up(spec.head_dim, LANES) * VECTOR_BYTES[spec.dtype] + scale_bytes


def page_bytes(spec: PoolSpec) -> int:
    return spec.num_layers * spec.num_kv_heads * spec.page_size // LANES * _chunk_bytes(spec)


def token_views(pool: KVPool) -> list[Tensor]:
    """The pool as `moves.move_between` takes it."""
    spec, padded_dim = pool.spec, round_up(pool.spec.head_dim, LANES)
    dtype, size = getattr(torch, spec.dtype), padded_dim * VECTOR_BYTES[spec.dtype]
    chunks = pool.pages.unflatten(1, (-1, spec.page_size // LANES, _chunk_bytes(spec))).transpose(1, 2)
    views = [
        chunks[..., :size].view(dtype).unflatten(3, (padded_dim, LANES)).movedim(4, 2),
        chunks[..., size : 2 * size].view(dtype).unflatten(3, (LANES, padded_dim)).movedim(3, 2),
    ]
    if spec.dtype == "int8":
        views.append(chunks[..., 2 * size :].view(torch.float32).unflatten(3, (2, LANES)).movedim(4, 2))
    return views


def describe_cache(cache: LayerCache, heads: AttentionSpec) -> Cache:
    pool, spec = cache.pool, cache.pool.spec
    if (spec.num_kv_heads, spec.head_dim) != (heads.num_kv_heads, heads.head_dim):
        raise ValueError(f"{heads.num_kv_heads} KV heads of size {heads.head_dim} don't fit the pool: {spec}")
    if pool.pages.shape[1] != page_bytes(spec):
        raise ValueError(f"pages must have {page_bytes(spec)} bytes, not {pool.pages.shape[1]}")
    head_bytes = spec.page_size // LANES * _chunk_bytes(spec)
    return Cache(
        pages=pool.pages.data_ptr() + cache.layer * spec.num_kv_heads * head_bytes,
        page_bytes=pool.pages.stride(0),
        page_shift=spec.page_size.bit_length() - 1,
        head_bytes=head_bytes,
        chunk_bytes=_chunk_bytes(spec),
        head_dim=spec.head_dim,
        block_tables=address(pool.block_tables, torch.int32),
        table_stride=pool.block_tables.stride(0),
    )


@inlined
def find_chunk(cache: Cache, table: Ints, head: int, index: int) -> Bytes:
    """The chunk that holds index `index` of a block table."""
    within = (index & ((1 << cache.page_shift) - 1)) // LANES
    offset = table[index >> cache.page_shift] * cache.page_bytes + head * cache.head_bytes
    return cast(cache.pages, "uint8") + offset + within * cache.chunk_bytes


@inlined
def _open_chunk(cache: Cache, table: Ints, head: int, index: int) -> tuple[Pointer, Pointer, Floats]:
    """A chunk's keys, values and scales."""
    keys = cast(find_chunk(cache, table, head, index), cache.pages)
    size = round_up(cache.head_dim, LANES) * LANES
    return keys, keys + size, cast(keys + 2 * size, "float32")


@compiled
def store_token(cache: Cache, table: Ints, head: int, index: int, key: Floats, value: Floats) -> None:
    keys, values, scales = _open_chunk(cache, table, head, index)
    token = index % LANES
    row = values + token * round_up(cache.head_dim, LANES)
    # The key is rounded in the value's place, and spread over its panel from there.
    _round(key, cache.head_dim, row, scales + token)
    for element in range(cache.head_dim):
        keys[element * LANES + token] = row[element]
    _round(value, cache.head_dim, row, scales + LANES + token)


@compiled
def _round(source: Floats, size: int, target: Pointer, scale: Floats) -> None:
    divisor = broadcast(1.0)
    if is_quantized(target):
        extremes = broadcast(1e-30)
        for start in range(0, size, LANES):
            vector = load_first(source + start, size - start, 0.0)
            extremes = maximum(maximum(vector, 0.0 - vector), extremes)
        scale[0] = largest_lane(extremes) / 127
        divisor = broadcast(scale[0])
    for start in range(0, size, LANES):
        store(target + start, load_first(source + start, size - start, 0.0) / divisor)


@compiled
def read_block(cache: Cache, table: Ints, head: int, start: int, stop: int, block: Block) -> None:
    """Widen positions start to stop - 1 of one block.

    Earlier values become zero, as their pages may be gone. Keys outside the range may be anything, since
    their scores are masked, and later values are left alone, since they are never read.
    """
    head_dim, row_size = cache.head_dim, round_up(cache.head_dim, LANES)
    first = start - start % BLOCK
    for token in range(start - first):
        for element in range(0, head_dim, LANES):
            store(block.values + element * BLOCK + token * LANES, 0.0)
    for chunk in range(start - start % LANES, stop, LANES):
        keys, values, scales = _open_chunk(cache, table, head, chunk)
        panel = block.keys + (chunk - first) * head_dim
        scale = load(scales) if is_quantized(keys) else broadcast(1.0)
        following = find_chunk(cache, table, head, min(chunk + LANES, stop - 1))
        for element in range(head_dim):
            prefetch(following + element * 2 * vector_bytes(keys))
            store(panel + element * LANES, load(keys + element * LANES) * scale)
        tokens = range(max(start - chunk, 0), min(stop - chunk, LANES))
        for element in range(0, head_dim, LANES):
            panel = block.values + element * BLOCK + (chunk - first) * LANES
            for token in tokens:
                scale = broadcast(scales[LANES + token]) if is_quantized(values) else broadcast(1.0)
                store(panel + token * LANES, load(values + token * row_size + element) * scale)


@compiled
def read_token(cache: Cache, table: Ints, head: int, index: int, position: int, block: Block) -> None:
    """Widen the token stored at `index` into the place of `position` in its block."""
    keys, values, scales = _open_chunk(cache, table, head, index)
    token, place = index % LANES, position % BLOCK
    column = block.keys + (place - place % LANES) * cache.head_dim + place % LANES
    scale = load(scales) if is_quantized(keys) else broadcast(1.0)
    for element in range(cache.head_dim):
        column[element * LANES] = lane(load(keys + element * LANES) * scale, token)
    row = values + token * round_up(cache.head_dim, LANES)
    scale = broadcast(scales[LANES + token]) if is_quantized(values) else broadcast(1.0)
    for element in range(0, cache.head_dim, LANES):
        store(block.values + element * BLOCK + place * LANES, load(row + element) * scale)
