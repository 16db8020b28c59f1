from dataclasses import replace

import pytest
import torch

from radixserve.kernels.interface import PoolSpec
from radixserve.kernels.testing.synthetic import Chunk, indices, poisoned_pool
from tests.kernels.harness import Sequences, attention_spec


def copy(backend, pool, sources, targets):
    backend.copy_pages(pool, indices(sources, backend.device), indices(targets, backend.device))


@pytest.mark.parametrize("spec", [PoolSpec(1, 1, 10, 16, "int8"), PoolSpec(3, 3, 80, 16, "float16")])
@pytest.mark.parametrize(
    ("sources", "targets"), [([], []), ([4], [1]), ([0, 1, 2, 5, 3], [1, 2, 3, 0, 3]), ([1, 2], [4, 4])]
)
def test_copies_happen_in_order(backend, spec, sources, targets):
    pool = poisoned_pool(backend, spec, num_slots=6, max_tokens=16)
    pool.pages.random_(256)
    expected = pool.pages.clone()
    for source, target in zip(sources, targets, strict=True):
        expected[target] = expected[source]
    copy(backend, pool, sources, targets)
    assert torch.equal(pool.pages, expected)


@pytest.mark.parametrize("kv_dtype", ["float16", "int8"])
def test_a_sequence_continues_on_a_copy_of_its_page(backend, kv_dtype):
    sequences = Sequences(backend, attention_spec(), [28], kv_dtype)
    sequences.attend([Chunk(0, 0, 22)])
    page = int(sequences.pool.block_tables[0, 1])
    copy(backend, sequences.pool, [page], [0])
    sequences.pool.pages[page] = 0xFF
    sequences.pool.block_tables[0, 1] = 0
    sequences.check([Chunk(0, 22, 28)])


@pytest.mark.parametrize("kv_dtype", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("page_size", [16, 32])
def test_moved_tokens_are_all_read_before_any_is_written(backend, kv_dtype, page_size):
    sequences = Sequences(backend, attention_spec(head_dim=24), [40], kv_dtype, page_size)
    sequences.attend([Chunk(0, 0, 39)])
    stored = sequences.pool.pages.clone()
    slots, places, others = (indices(each, backend.device) for each in ([0] * 3, [2, 17, 35], [17, 35, 2]))
    backend.move_tokens(sequences.pool, slots, places, others)
    assert not torch.equal(sequences.pool.pages, stored)
    sequences.check([Chunk(0, 39, 40)])  # keys carry their positions, so their order doesn't matter
    backend.move_tokens(sequences.pool, slots, others, places)
    sequences.check([Chunk(0, 18, 19)])


@pytest.mark.parametrize(("kv_dtype", "element_bytes"), [("float16", 2), ("int8", 1)])
def test_pages_past_two_billion_elements(backend, kv_dtype, element_bytes):
    sequences = Sequences(backend, attention_spec(2, 1), [40], kv_dtype)
    small = sequences.pool
    first = 2**31 * element_bytes // small.pages.shape[1] + 1
    # The host commits only the memory that is touched.
    pages = small.pages.new_empty(first + len(small.pages), small.pages.shape[1])
    pages[first:] = small.pages
    sequences.pool = replace(small, pages=pages, block_tables=small.block_tables + first)

    sequences.check([Chunk(0, 0, 39)])
    sequences.check([Chunk(0, 39, 40)], num_generation=1)
    copy(backend, sequences.pool, [first + 1], [first])
    assert torch.equal(pages[first], pages[first + 1])
    assert (pages[first] != 0xFF).any()
