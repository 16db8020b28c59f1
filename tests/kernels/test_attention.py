from dataclasses import replace

import pytest
import torch

from radixserve.kernels.testing import reference
from radixserve.kernels.testing.synthetic import Chunk
from tests.kernels.harness import Sequences, assert_close, attention_spec, tree_fields, tree_paths

EMPTY = Chunk(0, 0, 0)
PARENTS = [-1, 0, 0, 1, 2, 2, -1, 4, 3, 7]


def check_prefill_then_mixed_batch(backend, spec, **pool_options):
    sequences = Sequences(backend, spec, [67, 17, 22, 3], **pool_options)
    sequences.check([Chunk(0, 0, 66), Chunk(1, 0, 16), Chunk(2, 0, 9)])
    sequences.check([Chunk(1, 16, 17), Chunk(0, 66, 67), Chunk(3, 0, 3), Chunk(2, 9, 22)], num_generation=2)


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim"),
    [(2, 2, 8), (6, 2, 64), (3, 1, 80), (7, 1, 96), (4, 1, 128), (2, 1, 256), (17, 1, 12)],
)
def test_head_shapes(backend, num_heads, num_kv_heads, head_dim):
    check_prefill_then_mixed_batch(backend, attention_spec(num_heads, num_kv_heads, head_dim))


@pytest.mark.parametrize("kv_dtype", ["float32", "float16", "bfloat16", "int8"])
def test_kv_dtypes(typed_backend, kv_dtype):
    check_prefill_then_mixed_batch(typed_backend, attention_spec(2, 1, 24), kv_dtype=kv_dtype)


@pytest.mark.parametrize(("page_size", "kv_dtype"), [(32, "int8"), (64, "float16"), (256, "float32")])
def test_page_sizes(backend, page_size, kv_dtype):
    sequences = Sequences(backend, attention_spec(2, 2), [301], kv_dtype, page_size)
    sequences.check([Chunk(0, 0, 300)])
    sequences.check([Chunk(0, 300, 301)], num_generation=1)


@pytest.mark.parametrize(
    "options", [{"rotary_dim": 0}, {"rotary_dim": 12}, {"soft_cap": 1.5}, {"soft_cap": 50.0}], ids=str
)
def test_options(backend, options):
    check_prefill_then_mixed_batch(backend, attention_spec(2, 1, **options))


def test_scores_too_large_to_exponentiate(backend):
    sequences = Sequences(backend, replace(attention_spec(2, 1, rotary_dim=0), scale=8.0), [100], "float16")
    sequences.check([Chunk(0, 0, 99)])
    sequences.check([Chunk(0, 99, 100)], num_generation=1)


def test_a_token_attends_to_its_own_value_as_stored(backend):
    sequences = Sequences(backend, attention_spec(1, 1), [1], "float16")
    stored = sequences.qkv[0][:, -32:].half().to(backend.dtype)
    rounding = 2**-15 * stored.norm() if backend.precision == "int16" else 0
    assert (sequences.attend([Chunk(0, 0, 1)]) - stored).abs().max() <= rounding


def test_int8_stores_heads_of_zeros(backend):
    sequences = Sequences(backend, attention_spec(2, 1), [6], "int8")
    sequences.qkv[0][2] = 0
    sequences.check([Chunk(0, 0, 6)])


@pytest.mark.parametrize("max_kv_len", [701, 100_000])
def test_long_and_short_sequences_decode_together(backend, max_kv_len):
    sequences = Sequences(backend, attention_spec(1, 1), [701, 1, 65])
    sequences.check([Chunk(0, 0, 700), Chunk(2, 0, 64)])
    decodes = [Chunk(0, 700, 701), Chunk(1, 0, 1), Chunk(2, 64, 65)]
    sequences.check(decodes, num_generation=3, max_kv_len=max_kv_len)


def test_padding_stores_nothing(backend):
    sequences = Sequences(backend, attention_spec(), [21, 9])
    sequences.check([Chunk(0, 0, 20)], padding=5)
    before = sequences.pool.pages.clone()
    sequences.attend([EMPTY, EMPTY], num_generation=1, padding=4, max_kv_len=32)
    assert torch.equal(sequences.pool.pages, before)

    chunks = [Chunk(0, 20, 21), EMPTY, EMPTY, Chunk(1, 0, 9), EMPTY]
    sequences.check(chunks, num_generation=3, padding=6)
    changed = (sequences.pool.pages != before).any(1).nonzero().flatten()
    tables = sequences.pool.block_tables
    assert set(changed.tolist()) == {int(tables[0, 1]), int(tables[1, 0])}


def test_hundreds_of_sequences(backend):
    sequences = Sequences(backend, attention_spec(1, 1), [3, 2])
    sequences.check([Chunk(0, 0, 3), *[EMPTY] * 257, Chunk(1, 0, 2)])


@pytest.mark.parametrize("window", [1, 16, 37, 100])
def test_window_reads_no_stale_page(backend, window):
    sequences = Sequences(backend, attention_spec(2, 1, window=window), [232])
    for start, end in [(0, 150), (150, 151), (151, 231), (231, 232)]:
        # Far outside the pool, so that reading it can't go unnoticed.
        sequences.pool.block_tables[0, : max(start - window + 1, 0) // 16] = 2**30
        sequences.check([Chunk(0, start, end)], num_generation=int(end - start == 1))


@pytest.mark.parametrize(
    ("start", "window", "kv_dtype"), [(5, None, "float32"), (62, None, "int8"), (126, 3, "float32")]
)
def test_tree_nodes_attend_along_their_paths(backend, start, window, kv_dtype):
    spec, end = attention_spec(3, 1, window=window), start + len(PARENTS)
    sequences = Sequences(backend, spec, [end, 12, 8], kv_dtype)
    sequences.attend([Chunk(0, 0, start - 2), Chunk(2, 0, 7)])
    trees = {0: (start, PARENTS)}

    # Text leads into the first nodes, beside sequences without a tree. The other nodes come a step later.
    chunks = [Chunk(2, 7, 8), Chunk(1, 0, 12), Chunk(0, start - 2, start + 6)]
    first = sequences.attend(chunks, num_generation=1, **tree_fields(chunks, trees, backend.device))
    chunks = [Chunk(0, start + 6, end)]
    second = sequences.attend(chunks, **tree_fields(chunks, trees, backend.device))

    text, nodes = sequences.qkv[0].split([start, len(PARENTS)])
    plain = [reference.attend(qkv, spec, kv_dtype) for qkv in (sequences.qkv[2], sequences.qkv[1], text)]
    paths = [reference.attend(torch.cat([text, nodes[path]]), spec, kv_dtype) for path in tree_paths(PARENTS)]
    expected = torch.cat([plain[0][-1:], plain[1], plain[2][-2:], *(path[-1:] for path in paths)])
    assert_close(backend, torch.cat([first, second]), expected, kv_dtype)


@pytest.mark.parametrize(("kv_dtype", "window"), [("float32", None), ("float16", 70), ("int8", None)])
def test_a_token_does_not_depend_on_chunks_or_neighbours(deterministic_backend, kv_dtype, window):
    sequences = Sequences(deterministic_backend, attention_spec(3, 1, window=window), [200, 30], kv_dtype)
    whole = sequences.attend([Chunk(0, 0, 200)])
    sequences.pool.pages.fill_(0xFF)
    pieces = [
        sequences.attend([Chunk(1, 0, 29), Chunk(0, 0, 63)])[29:],
        sequences.attend([Chunk(0, 63, 64)], num_generation=1),
        sequences.attend([Chunk(0, 64, 199)], padding=3),
        sequences.attend([Chunk(1, 29, 30), Chunk(0, 199, 200)], num_generation=2, max_kv_len=4096)[1:],
    ]
    assert torch.equal(torch.cat(pieces), whole)


@pytest.mark.parametrize("start", [7, 126])
def test_a_tree_node_equals_its_path_as_text(deterministic_backend, start):
    path = tree_paths(PARENTS)[-1]
    sequences = Sequences(deterministic_backend, attention_spec(3, 1), [start + len(PARENTS)] * 2)
    text, nodes = sequences.qkv[0].split([start, len(PARENTS)])
    sequences.qkv[1] = torch.cat([text, nodes[path]])
    as_text = sequences.attend([Chunk(0, 0, start), Chunk(1, 0, start + len(path))])[-len(path) :]

    chunks = [Chunk(0, start, start + len(PARENTS))]
    fields = tree_fields(chunks, {0: (start, PARENTS)}, deterministic_backend.device)
    assert torch.equal(sequences.attend(chunks, **fields)[path], as_text)
