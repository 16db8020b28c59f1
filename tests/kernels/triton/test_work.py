"""How much the kernels read and how they share it out, and what only a GPU has: FP8."""

import pytest
import torch

from radixserve.kernels.experts import Routing
from radixserve.kernels.interface import LayerCache
from radixserve.kernels.testing import reference
from radixserve.kernels.testing.check import check_backend
from radixserve.kernels.testing.synthetic import Chunk, batch_of, indices, poisoned_pool, sampling_state
from tests.conftest import INTERPRETED
from tests.kernels.conftest import MAIN, build
from tests.kernels.harness import attention_spec

pytest.importorskip("triton")
from radixserve.kernels.triton import pages, split_attention
from radixserve.kernels.triton.tiles import Tile


@pytest.fixture
def backend():
    return build(MAIN[-1])


def find_bundles(backend, chunks, num_generation, shared_tokens=0, multiprocessors=1):
    """Each as its segment and its number of tokens."""
    spec, batch = attention_spec(4, 1, 16), batch_of(chunks, backend.device, num_generation)
    pool = poisoned_pool(backend, spec.pool_spec(1, 256, "int8"), len(chunks), batch.max_kv_len)
    pool.block_tables[1:, : shared_tokens // 256] = pool.block_tables[0, : shared_tokens // 256]
    kv = pages.layer_pages(LayerCache(pool, 0), spec)
    sequences = indices([chunk.slot for chunk in chunks for _ in range(*chunk[1:])], backend.device)
    split = split_attention.choose_split(batch, kv.shape, multiprocessors, deterministic=False)
    count, *entries = split_attention.bundle(kv, batch, sequences, split, Tile(64, 64, 4, 1)).entries.tolist()
    return sorted(
        (first // len(sequences), size) for first, size in zip(*[iter(entries[: 2 * count])] * 2, strict=True)
    )


def test_a_draft_splits_its_history_and_reads_it_once(backend):
    assert find_bundles(backend, [Chunk(0, 4000, 4008)], 0) == [(segment, 8) for segment in range(16)]


def test_each_sequence_is_split_by_its_own_length(backend):
    bundles = find_bundles(backend, [Chunk(0, 99, 100), Chunk(1, 131071, 131072)], 2)
    assert bundles == [(0, 1), *((segment, 1) for segment in range(56))]


def test_a_lone_token_splits_its_history_finely(backend):
    assert find_bundles(backend, [Chunk(0, 299, 300)], 1, multiprocessors=132) == [
        (each, 1) for each in range(5)
    ]


def test_short_segments_are_shared_only_as_far_as_their_pages(backend):
    chunks = [Chunk(slot, 330, 331) for slot in range(2)]
    bundles = find_bundles(backend, chunks, 2, shared_tokens=256, multiprocessors=132)
    assert bundles == [*((each, 2) for each in range(4)), (4, 1), (4, 1), (5, 1), (5, 1)]


def test_segments_grow_until_their_parts_fit(backend):
    spec = attention_spec(128, 1, 576, 64, latent_dim=512)
    pool = poisoned_pool(backend, spec.pool_spec(1, 16, "float16"), 1, 16)
    shape, batch = (
        pages.layer_pages(LayerCache(pool, 0), spec).shape,
        batch_of([Chunk(0, 16383, 16384)] * 128, backend.device, 128),
    )
    assert split_attention.choose_split(batch, shape, 132, deterministic=False) == (128, 128, 16, 1024)
    assert split_attention.choose_split(batch, shape, 132, deterministic=True).num_tokens == 0


def test_sequences_read_a_shared_prefix_once(backend):
    bundles = find_bundles(backend, [Chunk(slot, 600, 601) for slot in range(16)], 16, shared_tokens=512)
    assert bundles == [(0, 16), (1, 16), *[(2, 1)] * 16]


def test_fp8_kv_and_products(backend):
    if backend.device.type == "cuda" and backend.gpu.capability < 89:
        pytest.skip("this GPU has no FP8")
    errors = check_backend(
        backend, attention_spec(2, 1, 24), "fp8", 16, "fp8", routing=Routing(24, 2), trees=True
    )
    assert errors["embedding"] < reference.tolerance(backend.precision)
    assert errors["decode attention"] < reference.tolerance(backend.precision, "int8")


@pytest.mark.skipif(not INTERPRETED, reason="counts the interpreter's loads")
@pytest.mark.parametrize("filters", [{"top_k": 40, "top_p": 0.9}, {"top_p": 0.9}])
def test_filters_read_little_of_a_row(backend, filters, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    logits, load, num_read = 5 * torch.randn(1, 128256), InterpreterBuilder.create_masked_load, []

    def count(builder, pointers, mask, *others, **options):
        num_read.append((mask.data & (pointers.data - logits.data_ptr() < logits.nbytes)).sum())
        return load(builder, pointers, mask, *others, **options)

    row, kept = indices([0], backend.device), reference.sampling_distribution(logits[0], **filters) > 0
    expected = backend.sample(
        logits.masked_fill(~kept, -torch.inf), sampling_state([{}], backend.device), row, row
    )
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", count)
    assert backend.sample(logits, sampling_state([filters], backend.device), row, row) == expected
    assert 2 <= sum(num_read) / logits.numel() < 3
