"""The layout of KV pages, and the moves in and out of them.

A page is [layers, KV heads, chunks of 16 tokens]. A chunk holds its keys as one panel [head_dim, 16], then
its values as [16, head_dim], with head_dim padded to whole vectors. With integers, float32 scales for the
16 keys and the 16 values follow. A latent pool has only the keys and their scales.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from radixserve.kernels.cpu.compiler import compiled, inlined
from radixserve.kernels.cpu.elements import VECTOR_BYTES, is_int16, is_quantized, load, load_first, store
from radixserve.kernels.cpu.functions import round_up
from radixserve.kernels.cpu.lanes import SQUARE, transpose
from radixserve.kernels.cpu.memory import CACHE_LINE, Bytes, Floats, Ints, Pointer, Stored, cast, on_stack
from radixserve.kernels.cpu.norms import sum_of_squares
from radixserve.kernels.cpu.tensors import address
from radixserve.kernels.cpu.vector import LANES, Vector, broadcast, lane, largest_lane, maximum, square_root
from radixserve.kernels.interface import AttentionSpec, KVPool, LayerCache, PoolSpec

BLOCK = 64  # the positions that attention takes at a time
LARGEST_NORM = 32700.0  # of a head in int16, which leaves room for what rounding adds


class Cache(NamedTuple):
    """One layer's part of a pool."""

    pages: Stored
    page_bytes: int
    page_shift: int  # log2 of the page size
    head_bytes: int
    chunk_bytes: int
    head_dim: int
    latent_dim: int
    block_tables: Ints
    table_stride: int


class Chunk(NamedTuple):
    keys: Stored
    values: Stored
    key_scales: Floats
    value_scales: Floats


class Ahead(NamedTuple):
    """The chunks of the block that is read next, to fetch meanwhile."""

    first: Bytes
    second: Bytes
    third: Bytes
    fourth: Bytes


class Read(NamedTuple):
    """Positions `start` to `stop` - 1 of a query's history, which lie in one block."""

    cache: Cache
    table: Ints
    head: int
    start: int
    stop: int
    tree_start: int
    path: Ints
    spare: Bytes  # room for a chunk of float32
    ahead: Ahead


def _chunk_bytes(spec: PoolSpec) -> int:
    scale_bytes = VECTOR_BYTES["float32"] if spec.dtype.startswith("int") else 0
    half = round_up(spec.head_dim, LANES) * VECTOR_BYTES[spec.dtype] + scale_bytes
    return half if spec.latent else 2 * half


def page_bytes(spec: PoolSpec) -> int:
    return spec.num_layers * spec.num_kv_heads * spec.page_size // LANES * _chunk_bytes(spec)


def token_views(pool: KVPool) -> list[Tensor]:
    """The pool as `moves.move_between` takes it."""
    spec, padded_dim = pool.spec, round_up(pool.spec.head_dim, LANES)
    dtype, size = getattr(torch, spec.dtype), padded_dim * VECTOR_BYTES[spec.dtype]
    chunks = pool.pages.unflatten(1, (-1, spec.page_size // LANES, _chunk_bytes(spec))).transpose(1, 2)
    keys, values, scales = chunks.tensor_split([size, size if spec.latent else 2 * size], 3)
    views = [keys.view(dtype).unflatten(3, (padded_dim, LANES)).movedim(4, 2)]
    if not spec.latent:
        views.append(values.view(dtype).unflatten(3, (LANES, padded_dim)).movedim(3, 2))
    if spec.dtype.startswith("int"):
        views.append(scales.view(torch.float32).unflatten(3, (-1, LANES)).movedim(4, 2))
    return views


def describe_cache(cache: LayerCache, heads: AttentionSpec) -> Cache:
    pool, spec = cache.pool, cache.pool.spec
    if spec != heads.pool_spec(spec.num_layers, spec.page_size, spec.dtype):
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
        latent_dim=heads.latent_dim,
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
def _parts(cache: Cache, start: Bytes) -> Chunk:
    keys, size = cast(start, cache.pages), round_up(cache.head_dim, LANES) * LANES
    if cache.latent_dim:
        return Chunk(keys, keys, cast(keys + size, "float32"), cast(keys + size, "float32"))
    scales = cast(keys + 2 * size, "float32")
    return Chunk(keys, keys + size, scales, scales + LANES)


@compiled
def store_token(cache: Cache, table: Ints, head: int, index: int, key: Floats, value: Floats) -> None:
    chunk, token, size = _parts(cache, find_chunk(cache, table, head, index)), index % LANES, cache.head_dim
    rounded = cast(on_stack(LANES), cache.pages)
    scale = _store_scale(cache, key, chunk.key_scales + token)
    for start in range(0, size, LANES):
        store(rounded, load_first(key + start, size - start, 0.0) / scale)
        for element in range(LANES):
            chunk.keys[(start + element) * LANES + token] = rounded[element]
    if not cache.latent_dim:
        row = chunk.values + token * round_up(size, LANES)
        scale = _store_scale(cache, value, chunk.value_scales + token)
        for start in range(0, size, LANES):
            store(row + start, load_first(value + start, size - start, 0.0) / scale)


@inlined
def int16_scales(squared_norms: Vector) -> Vector:
    """NaN where the norm is."""
    return maximum(1e-18, square_root(squared_norms) * (1 / LARGEST_NORM))


@inlined
def _store_scale(cache: Cache, head: Floats, scale: Floats) -> Vector:
    if not is_quantized(cache.pages):
        return broadcast(1.0)
    if is_int16(cache.pages):
        scale[0] = lane(int16_scales(broadcast(sum_of_squares(head, cache.head_dim))), 0)
        return broadcast(scale[0])
    extremes = broadcast(1e-30)
    for start in range(0, cache.head_dim, LANES):
        vector = load_first(head + start, cache.head_dim - start, 0.0)
        extremes = maximum(maximum(vector, 0.0 - vector), extremes)
    scale[0] = largest_lane(extremes) / 127
    return broadcast(scale[0])


@inlined
def lies_in_place(read: Read) -> bool:
    """Whether `open_chunk` would copy nothing."""
    return read.stop <= read.tree_start and not read.cache.latent_dim


@inlined
def chunk_in_place(read: Read, index: int) -> Chunk:
    """One of the block's four. Another stands in for one outside the range, whose page may be gone."""
    position = min(max(read.start // BLOCK * BLOCK + index * LANES, read.start), read.stop - 1)
    return _parts(read.cache, find_chunk(read.cache, read.table, read.head, position))


@inlined
def open_chunk(read: Read, first: int) -> Chunk:
    """The 16 positions from `first` on. Those outside the range that is read may hold anything."""
    cache = read.cache
    start = find_chunk(cache, read.table, read.head, first)
    if read.tree_start < min(first + LANES, read.stop):
        start = _gather_path(read, first, start)
    keys, values, key_scales, value_scales = _parts(cache, start)
    if cache.latent_dim:
        values = cast(read.spare + cache.chunk_bytes, keys)
        _transpose_keys(keys, round_up(cache.latent_dim, LANES), values)
    return Chunk(keys, values, key_scales, value_scales)


@compiled
def _gather_path(read: Read, first: int, stored: Bytes) -> Bytes:
    """A copy of a chunk, with a tree node's ancestors at their positions."""
    cache, size = read.cache, round_up(read.cache.head_dim, LANES)
    for offset in range(0, cache.chunk_bytes, CACHE_LINE):
        store(cast(read.spare + offset, "float32"), load(cast(stored + offset, "float32")))
    target = _parts(cache, read.spare)
    for position in range(max(first, read.start, read.tree_start), min(first + LANES, read.stop)):
        index = read.tree_start + read.path[position - read.tree_start]
        source = _parts(cache, find_chunk(cache, read.table, read.head, index))
        token, place = index % LANES, position % LANES
        for element in range(size):
            target.keys[element * LANES + place] = source.keys[element * LANES + token]
        for element in range(0, 0 if cache.latent_dim else size, LANES):
            store(target.values + place * size + element, load(source.values + token * size + element))
        if is_quantized(cache.pages):
            target.key_scales[place] = source.key_scales[token]
            target.value_scales[place] = source.value_scales[token]
    return read.spare


@compiled
def _transpose_keys(keys: Pointer, size: int, values: Pointer) -> None:
    square = on_stack(SQUARE)
    for start in range(0, size, LANES):
        for element in range(LANES):
            store(square + element * LANES, load(keys + (start + element) * LANES))
        transpose(square)
        for token in range(LANES):
            store(values + token * size + start, load(square + token * LANES))
