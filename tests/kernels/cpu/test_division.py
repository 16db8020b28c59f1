"""Llama-3.1-8B's work over 64 threads, by count."""

from itertools import accumulate

import pytest
import torch

from radixserve.kernels.cpu import bundles, matmul
from radixserve.kernels.cpu.backend import CpuBackend
from radixserve.kernels.cpu.threads import ThreadPool
from radixserve.kernels.interface import AttentionSpec, Batch, KVPool, LayerCache

THREADS = 64


@pytest.fixture(scope="module")
def backend():
    return CpuBackend(ThreadPool(THREADS), "int16")


@pytest.mark.parametrize("outputs", [6144, 4096, 2 * 14336, 128_256])
@pytest.mark.parametrize("rows", [1, 16, 512])
def test_every_thread_gets_as_many_tiles_of_a_product(backend, outputs, rows):
    weights = backend.pack_matrix(torch.zeros(outputs, 16)).weights
    count = matmul.count_tasks(matmul.Multiplication(None, rows, weights, None, matmul.ASSIGN))
    assert count / THREADS / -(-count // THREADS) > 0.99


@pytest.mark.parametrize(
    "chunks",
    [
        [(1, 8000)],
        [(1, 300 + 50 * index) for index in range(16)],
        [(512, 2048)],
        [(1, 4000), (1, 90), (200, 700)],
    ],
    ids=["one stream", "uneven streams", "a prompt", "mixed"],
)
def test_no_thread_gets_much_more_attention_than_its_share(backend, chunks):
    spec = AttentionSpec(32, 8, 128, 0.1)
    pool_spec, width = spec.pool_spec(1, 16, "float16"), max(length for _, length in chunks) // 16 + 1
    tables = torch.arange(len(chunks) * width, dtype=torch.int32).view(len(chunks), -1)
    pool = KVPool(
        pool_spec, torch.zeros(tables.numel(), backend.page_bytes(pool_spec), dtype=torch.uint8), tables
    )
    positions = [each for count, length in chunks for each in range(length - count, length)]
    counts, lengths = zip(*chunks, strict=True)
    columns = positions, [0, *accumulate(counts)], lengths, range(len(chunks))
    batch = Batch(*(torch.tensor(each, dtype=torch.int32) for each in columns), 0, max(lengths))
    backend.attend(torch.zeros(len(positions), 6144), spec, LayerCache(pool, 0), batch)

    room, first = backend._workspace.floats, bundles._offsets(len(positions), THREADS)[0]
    plan = room[first:][: int(room[:4].view(torch.int64)[1]) * 16].view(torch.int64).view(-1, 8).tolist()
    costs = [bundles._cost(bundles.Bundle(*each)) for each in plan for _ in range(spec.num_kv_heads)]
    shares = [0] * THREADS
    for rank, cost in enumerate(costs):  # dealt to and fro, before any thread takes from another
        turn, thread = divmod(rank, THREADS)
        shares[-1 - thread if turn % 2 else thread] += cost
    assert sum(shares) / THREADS / max(shares) > 0.8
