from dataclasses import is_dataclass, replace

import pytest
import torch

from radixserve.kernels.blocks import Layer, pack, stack
from radixserve.kernels.interface import AttentionSpec, LayerCache, PoolSpec
from radixserve.kernels.testing import reference
from radixserve.kernels.testing.synthetic import (
    OPTIONAL_PARTS,
    Chunk,
    batch_of,
    indices,
    poisoned_pool,
    random_layer,
    rows_of,
)
from tests.kernels.harness import activations, assert_close, attention_spec, tree_fields, tree_paths

HIDDEN_SIZE, MLP_SIZE = 72, 100
PREFILL = [Chunk(0, 0, 18), Chunk(1, 0, 2)]
MIXED = [Chunk(0, 18, 19), Chunk(1, 2, 6)]


class Model:
    """A stack of random layers, with the inputs of two sequences."""

    def __init__(
        self, backend, specs=None, kv_dtype="float32", quantization=None, sum_over_ranks=None, **layer_options
    ):
        self.backend, self.kv_dtype, self.quantization = backend, kv_dtype, quantization
        specs = specs or [attention_spec(3, 1)]
        generator = torch.Generator().manual_seed(0)
        self.weights = [
            random_layer(spec, HIDDEN_SIZE, MLP_SIZE, generator, **layer_options) for spec in specs
        ]
        # Layers alternate between two pools, as full and windowed layers do.
        pool_spec = PoolSpec(2, specs[0].num_kv_heads, specs[0].head_dim, 16, kv_dtype)
        self.pools = [poisoned_pool(backend, pool_spec, 2, 32) for _ in range(2)]
        self.pools[1].block_tables.copy_(self.pools[0].block_tables.flip(0))
        caches = [LayerCache(self.pools[index % 2], index // 2) for index in range(len(specs))]
        self.stack = stack(
            backend, [pack(layer, backend, quantization) for layer in self.weights], caches, sum_over_ranks
        )
        self.inputs = [activations(backend, length, HIDDEN_SIZE) for length in (19, 6)]

    def run(self, chunks, num_generation=0, rows=None, padding=0):
        device = self.backend.device
        hidden = torch.nn.functional.pad(rows_of(self.inputs, chunks), (0, 0, 0, padding), value=torch.nan)
        batch = batch_of(chunks, device, num_generation, padding)
        return self.stack(hidden.to(device), batch, None if rows is None else indices(rows, device))

    def through_reference(self, hidden):
        for layer in self.weights:
            hidden = reference.layer(hidden, layer, self.kv_dtype, self.quantization)
        return hidden

    def expected(self, chunks):
        return rows_of([self.through_reference(hidden) for hidden in self.inputs], chunks)

    def check(self):
        formats = (self.kv_dtype, self.quantization)
        assert_close(self.backend, self.run(PREFILL), self.expected(PREFILL), *formats)
        assert_close(self.backend, self.run(MIXED, num_generation=1), self.expected(MIXED), *formats)


@pytest.mark.parametrize("part", OPTIONAL_PARTS)
def test_each_optional_part(backend, part):
    Model(backend, optional_parts=[part]).check()


def test_every_optional_part_at_once(typed_backend):
    specs = [attention_spec(4, 2, 24, rotary_dim=16)] * 2
    Model(typed_backend, specs, activation="gelu_tanh", optional_parts=OPTIONAL_PARTS).check()


@pytest.mark.parametrize(
    ("quantization", "kv_dtype"), [("int8", "float32"), ("int4", "float32"), (None, "int8")]
)
def test_quantized(backend, quantization, kv_dtype):
    Model(backend, kv_dtype=kv_dtype, quantization=quantization).check()


def test_layers_keep_their_own_attention_and_pool(backend):
    specs = [
        attention_spec(3, 1),
        attention_spec(3, 1, rotary_dim=0, window=4),
        attention_spec(3, 1, soft_cap=2.0),
    ]
    Model(backend, specs).check()


@pytest.mark.parametrize("rows", [[19, 17], [3, 3, 0, 19, 0], [], [*range(20), 0, 0, 0]], ids=len)
def test_rows_select_results_and_every_token_is_stored(backend, rows):
    model = Model(backend, [attention_spec(3, 1)] * 2)
    selected = model.run(PREFILL, rows=rows)
    assert selected.shape == (len(rows), HIDDEN_SIZE)
    if rows:
        assert_close(backend, selected, model.expected(PREFILL)[rows])
    assert_close(backend, model.run(MIXED, num_generation=1), model.expected(MIXED))


@pytest.mark.parametrize("blocks", [[0], [1], [0, 1, 1], [1, 0]], ids=str)
def test_a_layer_is_any_run_of_blocks(backend, blocks):
    model = Model(backend)
    model.weights = [Layer(*(model.weights[0][index] for index in blocks))]
    caches = [LayerCache(model.pools[0], 0)] * blocks.count(0)
    model.stack = stack(backend, [pack(model.weights[0], backend)], caches)
    assert_close(backend, model.run(PREFILL, rows=[19, 3]), model.expected(PREFILL)[[19, 3]])


def test_padding_does_not_reach_real_tokens(backend):
    model, empty = Model(backend, [attention_spec(3, 1)] * 2), Chunk(0, 0, 0)
    model.run(PREFILL, padding=4)
    chunks = [MIXED[0], empty, MIXED[1], empty]
    padded = model.run(chunks, num_generation=2, rows=[0, 4, 0, 0], padding=3)
    assert_close(backend, padded[:2], model.expected(MIXED)[[0, 4]])


def test_tree(backend):
    model, parents, chunks = Model(backend, [attention_spec(3, 1)] * 2), [-1, -1, 0, 1], [Chunk(1, 0, 6)]
    batch = batch_of(chunks, backend.device)
    batch = replace(batch, **tree_fields(chunks, {1: (2, parents)}, backend.device))
    text, nodes = model.inputs[1].split([2, 4])
    expected = [model.through_reference(torch.cat([text, nodes[path]]))[-1] for path in tree_paths(parents)]
    actual = model.stack(
        model.inputs[1].to(backend.device, copy=True), batch, indices([2, 3, 4, 5], backend.device)
    )
    assert_close(backend, actual, torch.stack(expected))


def erase(part):
    if isinstance(part, torch.Tensor):
        part.zero_()
    elif isinstance(part, list | tuple):
        for each in part:
            erase(each)
    elif is_dataclass(part) and not isinstance(part, AttentionSpec):
        erase(list(vars(part).values()))


@pytest.mark.parametrize("parts", [[], OPTIONAL_PARTS], ids=len)
def test_what_each_block_adds_is_summed_over_ranks_first(backend, parts):
    """Here two ranks hold the same layers, which is as if each block added twice its own result."""
    model = Model(
        backend, [attention_spec(3, 1)] * 2, sum_over_ranks=lambda part: 2 * part, optional_parts=parts
    )
    if not parts:  # a norm undoes the doubling
        model.weights = [Layer(*(replace(block, scale=2.0) for block in each)) for each in model.weights]
    assert_close(backend, model.run(PREFILL, rows=[19, 3]), model.expected(PREFILL)[[19, 3]])


def test_a_packed_layer_is_a_copy(backend):
    model = Model(backend, optional_parts=OPTIONAL_PARTS)
    expected = model.expected(MIXED[1:])
    erase(model.weights)
    assert_close(backend, model.run([Chunk(1, 0, 6)])[2:], expected)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_token_does_not_depend_on_its_batch(deterministic_backend, quantization):
    model = Model(deterministic_backend, [attention_spec(3, 1)] * 2, "float16", quantization)
    whole = model.run([Chunk(0, 0, 19)])
    for pool in model.pools:
        pool.pages.fill_(0xFF)
    assert torch.equal(model.run(PREFILL)[:18], whole[:18])
    assert torch.equal(model.run(MIXED, num_generation=1, rows=[0]), whole[18:])
