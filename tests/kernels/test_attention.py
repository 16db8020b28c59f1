from dataclasses import replace

import pytest
import torch

from radixserve.kernels.interface import HeadNorms
from radixserve.kernels.testing import reference
from radixserve.kernels.testing.synthetic import Chunk, indices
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
@pytest.mark.slow_in_interpreter(but=["3-1-80", "17-1-12", "4-1-128"])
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


@pytest.mark.parametrize("kv_dtype", [None, "int8"])
def test_heads_of_zeros_are_stored(backend, kv_dtype):
    sequences = Sequences(backend, attention_spec(2, 1), [6], kv_dtype)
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
@pytest.mark.slow_in_interpreter(but=["float16-70"])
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


def vector(size):
    return 1 + 0.3 * torch.randn(size)


FEATURES = {
    "sinks": lambda: (attention_spec(6, 2, 24, window=40), {"sinks": 2 * torch.randn(6)}),
    "gates": lambda: (
        attention_spec(3, 1, 24, 8, gated=True),
        {"norms": HeadNorms(*map(vector, [24, 24]), 1e-5)},
    ),
    "value norm": lambda: (attention_spec(2, 1, 512), {"norms": HeadNorms(None, None, 1e-5, vector(512))}),
    "latent": lambda: (
        attention_spec(35, 1, 52, 12, latent_dim=40),
        {"norms": HeadNorms(None, vector(40), 1e-5)},
    ),
    "latent int8": lambda: (attention_spec(3, 1, 48, 16, latent_dim=32), {"kv_dtype": "int8"}),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_features_in_prefill_and_decode(deterministic_backend, feature):
    spec, options = FEATURES[feature]()
    sequences = Sequences(deterministic_backend, spec, [9, 4], **options)
    sequences.check([Chunk(0, 0, 8), Chunk(1, 0, 2)])
    sequences.check([Chunk(0, 8, 9), Chunk(1, 2, 4)], num_generation=1)
    # So much padding makes it a prefill on a GPU.
    assert torch.equal(*(sequences.attend([Chunk(0, 0, 9)], padding=padding) for padding in (0, 260)))


@pytest.mark.parametrize("padding", [0, 260])
def test_images_turn_by_their_own_positions_and_see_their_own_ends(backend, padding):
    axes = torch.tensor([0, 1, 2, 0, 1, 2, 0, 0], dtype=torch.int32)
    spec = attention_spec(2, 1, 32, 16, window=9, rope_axes=axes, bidirectional=True)
    sequences, layout = Sequences(backend, spec, [30]), torch.randint(50, (30, 4))
    layout[:, 3] = torch.arange(30)
    layout[5:20, 3] = 19
    rows = indices(layout.tolist() + [[0] * 4] * padding, backend.device)
    actual = sequences.attend(
        [Chunk(0, 0, 30)], padding=padding, rope_positions=rows[:, :3], last_visible=rows[:, 3]
    )
    expected = reference.attend(
        sequences.qkv[0], spec, "float32", rope_positions=layout[:, :3], last_visible=layout[:, 3]
    )
    assert_close(backend, actual, expected)


def test_long_histories_have_the_same_bits_shared_alone_drafted_and_prefilled(deterministic_backend):
    sequences = Sequences(deterministic_backend, attention_spec(3, 1, 16), [600] * 3)
    device = deterministic_backend.device
    for qkv in sequences.qkv[1:]:
        qkv[:544] = sequences.qkv[0][:544]
    prefilled = [sequences.attend([Chunk(0, 0, 600)])[-1:]]
    sequences.pool.block_tables[1:, : 544 // 16] = sequences.pool.block_tables[0, : 544 // 16]
    prefilled += [sequences.attend([Chunk(slot, 544, 600)], padding=210)[-1:] for slot in (1, 2)]
    decodes = [Chunk(slot, 599, 600) for slot in range(3)]
    assert torch.equal(sequences.attend(decodes, num_generation=3), torch.cat(prefilled))
    assert torch.equal(sequences.attend(decodes[1:2], num_generation=1), prefilled[1])
    chunks = [decodes[0], Chunk(1, 597, 600)]
    drafted = sequences.attend(chunks, num_generation=1, **tree_fields(chunks, {1: (598, [-1, 0])}, device))
    assert torch.equal(drafted[[0, -1]], torch.cat(prefilled[:2]))
    sequences.check(decodes, num_generation=3)
