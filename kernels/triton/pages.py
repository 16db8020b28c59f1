"""The layout of a KV page, and the kernel that copies pages.

A page holds [layer, keys or values, KV head, token, element]; a latent pool has only keys. In a pool of
8-bit elements one float32 scale per token and head follows, in the same order.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.formats.quantize import FP8
from radixserve.kernels.interface import AttentionSpec, Batch, KVPool, LayerCache, PoolSpec, StatePool
from radixserve.kernels.moves import RUN
from radixserve.kernels.triton.tiles import UNFUSED

# Their lengths and addresses change from step to step, which must not compile another kernel.
BATCH_ARGUMENTS = ["slots", "block_tables", "table_stride"]


@dataclass(frozen=True)
class HeadShape:
    """What a layer's attention kernels are compiled for. A zero turns an option off."""

    num_heads: int
    num_kv_heads: int
    group: int  # query heads per KV head
    head_dim: int
    value_dim: int
    padded_dim: int  # of a value
    padded_tail: int  # of the rest of a latent key
    page_size: int
    window: int
    lookahead: int
    num_distances: int  # that the position bias covers
    soft_cap: float
    scale: float

    def tiling(self, block_rows: int) -> tuple[int, int]:
        """How many tokens a tile of so many rows takes, and how many such tiles cover their heads."""
        width = min(self.group, block_rows)
        return block_rows // width, self.num_kv_heads * triton.cdiv(self.group, width)


@dataclass(frozen=True)
class LayerPages:
    """Typed views of a pool that start at one layer's keys."""

    shape: HeadShape
    elements: Tensor  # [num_pages, ...]
    scales: Tensor | None
    block_tables: Tensor
    bidirectional: bool
    position_bias: Tensor | None

    def arguments(self, batch: Batch) -> dict[str, object]:
        """What every kernel needs to find a sequence's KV."""
        return {
            "elements": self.elements,
            "scales": self.scales,
            "page_stride": self.elements.stride(0),
            "block_tables": self.block_tables,
            "table_stride": self.block_tables.stride(0),
            "slots": batch.slots,
            "shape": self.shape,
        }


def padded(count: int) -> int:
    """To a size that a product takes."""
    return count and max(16, int(triton.next_power_of_2(count)))


def _element_type(spec: PoolSpec) -> torch.dtype:
    return FP8 if spec.dtype == "fp8" else getattr(torch, spec.dtype)


def _vectors_per_layer(spec: PoolSpec) -> int:
    return (1 if spec.latent else 2) * spec.num_kv_heads * spec.page_size


def page_bytes(spec: PoolSpec) -> int:
    size = _element_type(spec).itemsize
    return spec.num_layers * _vectors_per_layer(spec) * (spec.head_dim * size + (4 if size == 1 else 0))


def token_views(pool: KVPool) -> list[Tensor]:
    """The pool as `moves.move_between` takes it."""
    spec, dtype = pool.spec, _element_type(pool.spec)
    num_heads = spec.num_layers * _vectors_per_layer(spec) // spec.page_size
    num_elements = num_heads * spec.page_size * spec.head_dim
    if dtype.itemsize == 1:
        parts = [pool.pages[:, :num_elements], pool.pages.view(torch.float32)[:, num_elements // 4 :]]
    else:
        parts = [pool.pages.view(dtype)]
    return [part.unflatten(1, (num_heads, spec.page_size // RUN, RUN, -1)).movedim(1, 3) for part in parts]


def layer_pages(cache: LayerCache, attention: AttentionSpec) -> LayerPages:
    pool, spec = cache.pool, cache.pool.spec
    vectors = _vectors_per_layer(spec)
    elements = pool.pages.view(_element_type(spec))[:, cache.layer * vectors * spec.head_dim :]
    scales = None
    if elements.itemsize == 1:
        first_scale = spec.num_layers * vectors * spec.head_dim // 4
        scales = pool.pages.view(torch.float32)[:, first_scale + cache.layer * vectors :]
    shape = HeadShape(
        num_heads=attention.num_heads,
        num_kv_heads=spec.num_kv_heads,
        group=attention.num_heads // spec.num_kv_heads,
        head_dim=spec.head_dim,
        value_dim=attention.value_dim,
        padded_dim=padded(attention.value_dim),
        padded_tail=padded(spec.head_dim - attention.value_dim),
        page_size=spec.page_size,
        window=attention.window or 0,
        lookahead=attention.lookahead or 0,
        num_distances=0 if attention.position_bias is None else attention.position_bias.shape[1],
        soft_cap=float(attention.soft_cap or 0),
        scale=float(attention.scale),
    )
    return LayerPages(
        shape, elements, scales, pool.block_tables, attention.bidirectional, attention.position_bias
    )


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


def copy_pages(pool: KVPool | StatePool, sources: Tensor, targets: Tensor) -> None:
    words, block = pool.pages.view(torch.int32), 2048
    grid = (triton.cdiv(words.shape[1], block),)
    _copy_pages[grid](
        words, words.stride(0), words.shape[1], sources, targets, len(sources), block, **UNFUSED
    )
