"""The device's ceilings, and the attention kernels against them."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from radixserve.engine.runner.graphs import cuda_capture
from radixserve.kernels.interface import AttentionSpec, Batch, LayerCache, PoolSpec
from radixserve.kernels.testing import reference
from radixserve.kernels.testing.synthetic import Chunk, batch_of, poisoned_pool
from radixserve.kernels.triton import attention, pages
from radixserve.kernels.triton.backend import TritonBackend
from radixserve.kernels.triton.heads import rope_and_store
from radixserve.kernels.triton.tiles import attention_tile

from .report import Figure
from .rig import Rig

COPY_BANDWIDTH, READ_BANDWIDTH = "Copy bandwidth", "Read bandwidth"
_PAGE_SIZE = 16


def ceilings(rig: Rig) -> Iterator[Figure]:
    source = torch.randn(rig.sizes.ceiling_bytes // 4, device=rig.device)
    target = torch.empty_like(source)
    copying, summing = rig.time_kernels(lambda: target.copy_(source), source.sum)
    copy_rate, sum_rate = 2 * source.nbytes / copying / 1e9, source.nbytes / summing / 1e9
    yield Figure(COPY_BANDWIDTH, copy_rate, "GB/s", note="bytes read and written")
    yield Figure(READ_BANDWIDTH, max(copy_rate, sum_rate), "GB/s", note="the faster of a sum and a copy")


def decode(rig: Rig) -> Iterator[Figure]:
    length, count = rig.sizes.history_tokens, rig.sizes.num_histories
    layer = _Layer(rig, count)
    for slot in range(count):
        history = layer.random_qkv(length)
        layer.store(history, layer.batch([Chunk(slot, 0, length)]))
    batch = layer.batch([Chunk(slot, length - 1, length) for slot in range(count)], num_generation=count)
    qkv = layer.random_qkv(count)
    qkv[-1] = history[-1]

    def attend() -> Tensor:
        return layer.backend.attend(qkv, layer.spec, layer.cache, batch)

    yield layer.error("Decode attention, error", attend()[-1:], _flash(*layer.split_heads(history))[-1:])
    # Its launches would take Python longer than the device.
    (seconds,) = rig.time_kernels(attend if rig.tiny else cuda_capture()(attend))
    rate = count * length * 2 * layer.spec.num_kv_heads * layer.spec.head_dim * rig.dtype.itemsize / seconds
    note = f"{count} sequences of {length} in {seconds * 1e6:.0f} microseconds, the KV write included"
    share = 100 * rate / (rig.earlier(COPY_BANDWIDTH) * 1e9)
    yield Figure("Decode attention, of copy bandwidth", share, "%", at_least=85, note=note)


def prefill(rig: Rig) -> Iterator[Figure]:
    """Both sides only attend: their keys and values are already stored."""
    length, layer = rig.sizes.history_tokens, _Layer(rig, 1)
    qkv, batch = layer.random_qkv(length), layer.batch([Chunk(0, 0, length)])
    queries, heads = layer.store(qkv, batch), layer.split_heads(qkv)
    output = torch.full_like(queries, torch.nan)
    tile = attention_tile(layer.backend.gpu, layer.pages.shape.padded_dim, rig.dtype, rig.dtype, "many")
    ours, theirs = rig.time_kernels(
        lambda: attention.attend(queries, output, None, layer.pages, batch, 0, tile, deterministic=False),
        lambda: _flash(*heads),
    )
    yield layer.error("Prefill attention, error", output, _flash(*heads))
    note = f"{length} tokens in {ours * 1e6:.0f} microseconds, against {theirs * 1e6:.0f}"
    yield Figure("Prefill attention, speed over flash SDPA", theirs / ours, "x", at_least=1, note=note)


def _flash(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Its output lies token by token as the queries do, so flattening it copies nothing."""
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        result = scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
    return result[0].transpose(0, 1).flatten(1)


class _Layer:
    """One layer's attention, over pages that are scattered through a pool."""

    def __init__(self, rig: Rig, num_slots: int) -> None:
        num_heads, num_kv_heads, head_dim = rig.sizes.heads
        self._rig = rig
        self._head_counts = [num_heads, num_kv_heads, num_kv_heads]
        self.backend = TritonBackend(rig.device, rig.dtype, deterministic=False)
        self.spec = AttentionSpec(num_heads, num_kv_heads, head_dim, head_dim**-0.5)
        pool_spec = PoolSpec(1, num_kv_heads, head_dim, _PAGE_SIZE, rig.dtype_name)
        self.cache = LayerCache(
            poisoned_pool(self.backend, pool_spec, num_slots, rig.sizes.history_tokens), 0
        )
        self.pages = pages.layer_pages(self.cache, self.spec)

    def random_qkv(self, num_tokens: int) -> Tensor:
        return self._rig.random(num_tokens, sum(self._head_counts) * self.spec.head_dim)

    def batch(self, chunks: list[Chunk], num_generation: int = 0) -> Batch:
        return batch_of(chunks, self._rig.device, num_generation)

    def store(self, qkv: Tensor, batch: Batch) -> Tensor:
        """Of a batch of one sequence. Returns the queries."""
        return rope_and_store(
            qkv, self.spec, self.pages, batch, torch.zeros_like(batch.positions), None, None, None
        )

    def split_heads(self, qkv: Tensor) -> list[Tensor]:
        parts = qkv.unflatten(1, (-1, self.spec.head_dim)).split(self._head_counts, 1)
        return [part.contiguous()[None].transpose(1, 2) for part in parts]

    def error(self, name: str, actual: Tensor, expected: Tensor) -> Figure:
        error = reference.relative_error(actual, expected.cpu().double())
        allowed = reference.tolerance(self._rig.dtype)
        return Figure(name, error, at_most=allowed, note="against flash SDPA", needs_gpu=False)
