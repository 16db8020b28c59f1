"""A token's result is the same, bit for bit, however the work is cut up."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate, pairwise

import pytest
import torch

from radixserve.kernels.blocks import pack, stack
from radixserve.kernels.cpu.attention_direct import DIRECT_ROWS
from radixserve.kernels.cpu.backend import CpuBackend
from radixserve.kernels.cpu.functions import LOG2_E
from radixserve.kernels.cpu.threads import ThreadPool
from radixserve.kernels.interface import LayerCache, PoolSpec
from radixserve.kernels.testing.synthetic import (
    Chunk,
    batch_of,
    indices,
    poisoned_pool,
    random_layer,
    rows_of,
)
from tests.kernels.harness import Sequences, attention_spec

HIDDEN_SIZE, LENGTH, PREFIX, NUM_SLOTS = 77, 230, 144, 5
WHOLE = [Chunk(slot, 0, LENGTH) for slot in range(NUM_SLOTS)]


@pytest.fixture(params=["float32", "int16", "int8"])
def precision(request):
    return request.param


class Model:
    """A full layer and a windowed one. Even slots begin with one prefix, and odd slots with another."""

    def __init__(self, precision, threads=2, page_size=16):
        self.precision, kv_dtype = precision, "float16" if precision == "float32" else "int16"
        backend, generator = CpuBackend(ThreadPool(threads), precision), torch.Generator().manual_seed(0)
        specs = [attention_spec(6, 2, 40), attention_spec(6, 2, 40, window=90, soft_cap=5.0)]
        quantization = "int8" if precision == "int8" else None
        layers = [
            pack(random_layer(spec, HIDDEN_SIZE, 150, generator), backend, quantization) for spec in specs
        ]
        self.pool = poisoned_pool(backend, PoolSpec(2, 2, 40, page_size, kv_dtype), NUM_SLOTS, LENGTH)
        self.stack = stack(backend, layers, [LayerCache(self.pool, layer) for layer in range(2)])
        self.inputs = torch.randn(NUM_SLOTS, LENGTH, HIDDEN_SIZE, generator=generator)
        for slot in range(2, NUM_SLOTS):
            self.inputs[slot, :PREFIX] = self.inputs[slot % 2, :PREFIX]

    def run(self, chunks, rows=None):
        return self.stack(rows_of(self.inputs, chunks), batch_of(chunks, "cpu"), rows)

    def check(self, chunks):
        assert torch.equal(self.run(chunks), rows_of(expected(self.precision), chunks))


@cache
def expected(precision):
    """Each sequence alone and whole, on one thread."""
    model = Model(precision, threads=1)
    results = [model.run([chunk]) for chunk in WHOLE]
    assert all(result.isfinite().all() for result in results)
    return results


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_thread_count(precision, threads):
    Model(precision, threads).check(WHOLE)


@pytest.mark.parametrize("page_size", [32, 64, 256])
def test_page_size(precision, page_size):
    Model(precision, page_size=page_size).check(WHOLE)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 7, 13, 63, 97])
def test_chunk_size(precision, size):
    model = Model(precision)
    for start in range(0, LENGTH, size):
        model.check([Chunk(0, start, min(start + size, LENGTH))])


@pytest.mark.parametrize("kv_dtype", ["float32", "float16", "bfloat16", "int16"])
@pytest.mark.parametrize(
    ("head_dim", "window"), [(8, None), (33, 20), (64, None), (80, 37), (96, 5), (176, 100)]
)
def test_few_rows_that_read_pages_in_place_equal_many_that_share_a_copy(kv_dtype, head_dim, window):
    counts = [1, 2, 3, 4, 5, 6, 7, 8, 13, DIRECT_ROWS, DIRECT_ROWS + 1] * 2
    spec, stops = attention_spec(1, 1, head_dim, window=window), list(accumulate(counts))
    backend = CpuBackend(ThreadPool(1), "int16" if kv_dtype == "int16" else "float32")
    sequences = Sequences(backend, spec, stops[-1:], kv_dtype)
    whole = sequences.attend([Chunk(0, 0, stops[-1])])
    sequences.pool.pages.fill_(0xFF)
    pieces = [sequences.attend([Chunk(0, start, stop)]) for start, stop in pairwise([0, *stops])]
    assert torch.equal(torch.cat(pieces), whole)


def steady_sequence(scores, **options):
    """Each query scores the keys about so, in powers of 2, or a little less on its second and third head."""
    spec = attention_spec(3, 1, 16, rotary_dim=0, **options)
    sequences = Sequences(CpuBackend(ThreadPool(2), "int16"), spec, [len(scores)])
    queries_and_keys = sequences.qkv[0][:, :64].unflatten(1, (4, 16))
    queries_and_keys[:, :3, 0] = torch.tensor([8, 7, 5])
    queries_and_keys[:, 3, 0] = scores / (8 * spec.scale * LOG2_E)
    return sequences


# Attention in int16 raises a row's highest score only for one that is over 24 higher.
POSITIONS = torch.arange(1100)
SCORES = {
    "rising slowly": POSITIONS * 0.1,
    "rising by about the margin a block": POSITIONS // 64 * 24.0 - 200,
    "falling": POSITIONS * -0.3,
    "a leap, then a slightly higher segment": 60.0 * (POSITIONS >= 64) + 6.0 * (POSITIONS >= 512),
    "leaps past a float's range": 150.0 * (POSITIONS % 300 == 299) - 100,
}


@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("shape", SCORES)
def test_scores_that_move_far_are_right_and_equal_in_any_chunks(shape, window):
    sequences = steady_sequence(SCORES[shape], window=window)
    sequences.check([Chunk(0, 0, 1100)])
    stops = [*accumulate([1, 2, 3, 5, 9, 22, 47] * 12), 1100]
    pieces = [sequences.attend([Chunk(0, start, stop)]) for start, stop in pairwise([0, *stops])]
    assert torch.equal(torch.cat(pieces), sequences.attend([Chunk(0, 0, 1100)]))


@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.parametrize(("far", "near"), [(0.0, 200.0), (-1e30 / LOG2_E, 0.0)])  # an empty state's is -1e30
def test_a_bias_can_raise_the_highest_score(precision, far, near):
    bias = torch.where(torch.arange(-256, 256).abs() > 20, far, near).repeat(3, 1)
    spec = attention_spec(3, 1, 16, position_bias=bias)
    Sequences(CpuBackend(ThreadPool(2), precision), spec, [200]).check([Chunk(0, 0, 200)])


def test_a_query_that_is_not_a_number_leaves_its_tile_alone():
    sequences = steady_sequence(POSITIONS[:300] * 0.7)
    clean, spoiled = sequences.attend([Chunk(0, 0, 300)]), POSITIONS[:300] % 3 == 0
    sequences.qkv[0][spoiled, :48] = torch.nan
    result = sequences.attend([Chunk(0, 0, 300)])
    assert result[spoiled].isnan().all()
    assert torch.equal(result[~spoiled], clean[~spoiled])


def test_shared_pages(precision):
    model = Model(precision)
    tables = model.pool.block_tables
    for slot in range(2, NUM_SLOTS):
        tables[slot, : PREFIX // 16] = tables[slot % 2, : PREFIX // 16]
    # Some sequences read the prefix in the very step that writes it.
    model.check([Chunk(2, PREFIX, 150), Chunk(0, 0, 200), Chunk(1, 0, PREFIX), Chunk(3, PREFIX, 160)])
    model.check([Chunk(4, PREFIX, 145)])
    for step in range(25):
        starts = [200, PREFIX, 150, 160, 145]
        model.check([Chunk(slot, start + step, start + step + 1) for slot, start in enumerate(starts)])


def test_selected_rows(precision):
    rows = [1000, 3, 229, 3, 460, 700, 230]
    assert torch.equal(
        Model(precision).run(WHOLE, indices(rows, "cpu")), torch.cat(expected(precision))[rows]
    )


def test_two_threads_call_one_stack_at_once(precision):
    model = Model(precision)
    expected(precision)

    def decode(slot):
        for position in range(LENGTH):
            model.check([Chunk(slot, position, position + 1)])

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(decode, range(4)))
