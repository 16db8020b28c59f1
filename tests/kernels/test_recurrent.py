from dataclasses import replace
from functools import partial

import pytest
import torch

from radixserve.kernels.blocks import Layer, Residual, pack, stack
from radixserve.kernels.interface import LayerCache, Norm, RecurrentSpec
from radixserve.kernels.testing import recurrent, reference
from radixserve.kernels.testing.recurrent import poisoned_states, random_mixer, random_recurrence, set_tables
from radixserve.kernels.testing.synthetic import Chunk, batch_of, indices, rows_of
from tests.kernels.harness import activations, assert_close, tree_fields, tree_paths

SPECS = {
    "delta": RecurrentSpec(4, 2 * 12 + 2 * 36, 2, 1, 12, 36, delta_rule=True),
    "mamba2": RecurrentSpec(3, 4 * 5 + 4 * 7, 4, 2, 5, 7),
    "convolution": RecurrentSpec(3, 37),
}
LENGTH = 7


def recur(weights, cache, ops, x, _):
    return ops.recur(x, weights, cache)


class Sequences:
    """Two random sequences that go through both layers of a pool, each layer with weights of its own."""

    def __init__(self, backend, spec):
        self.backend, generator = backend, torch.Generator().manual_seed(0)
        self.weights = [random_recurrence(spec, generator) for _ in range(2)]
        self.pool = poisoned_states(backend, spec.pool_spec(2), num_pages=4, num_slots=2, num_drafts=8)
        self.inputs = [activations(backend, LENGTH, spec.input_width) for _ in range(2)]
        self._layers = [
            backend.fuse(partial(recur, pack(weights, backend), LayerCache(self.pool, index)))
            for index, weights in enumerate(self.weights)
        ]

    def run(self, chunks, x=None, padding=0, **fields):
        x, device = rows_of(self.inputs, chunks) if x is None else x, self.backend.device
        batch = replace(batch_of(chunks, device, padding=padding), **fields)
        padded = torch.nn.functional.pad(x, (0, 0, 0, padding), value=torch.nan).to(device)
        return [layer(padded, batch)[: len(x)].cpu() for layer in self._layers][-1]


@pytest.fixture(params=SPECS)
def spec(request):
    return SPECS[request.param]


def test_a_state_has_the_same_bits_however_it_was_chunked_or_batched(backend, spec):
    both = Sequences(backend, spec)
    whole = both.run([Chunk(0, 0, LENGTH)])
    assert_close(backend, whole, recurrent.recur(both.inputs[0], both.weights[1]))

    set_tables(both.pool, [2])
    first = both.run([Chunk(1, 0, 2), Chunk(0, 0, 1)])[2:]
    second = both.run([Chunk(0, 1, 2), Chunk(0, 0, 0), Chunk(1, 2, 3), Chunk(0, 0, 0)], padding=2)[:1]
    assert torch.equal(torch.cat([first, second, both.run([Chunk(0, 2, LENGTH)])]), whole)
    assert torch.equal(both.pool.pages[2], both.pool.pages[0])


def test_checkpoints_are_written_on_the_way(backend, spec):
    both = Sequences(backend, spec)
    both.inputs[1], pages = both.inputs[0], both.pool.pages
    set_tables(both.pool, [0, 0, 0, 1, 2, 4, 3])
    both.run([Chunk(0, 0, 2), Chunk(1, 0, 1)])
    assert torch.equal(pages[2], pages[1])
    assert (pages[3] == 0xFF).all()

    pages[2] = 0xFF
    both.run([Chunk(0, 2, 4), Chunk(1, 1, 4)])
    assert torch.equal(pages[3], pages[1])
    assert torch.equal(pages[0], pages[1])
    assert (pages[2] == 0xFF).all()


@pytest.mark.parametrize("parents", [[-1, 0, 1], [-1, -1, 0, 2, 1]], ids=["chain", "tree"])
def test_drafts_equal_text_and_only_the_accepted_reach_the_state(backend, spec, parents):
    both, device = Sequences(backend, spec), backend.device
    text, nodes = both.inputs[0][:2], both.inputs[0][2 : 2 + len(parents)]
    chunks, path = [Chunk(0, 0, 2 + len(parents))], tree_paths(parents)[-2]
    set_tables(both.pool, [0, len(parents), 3, 2, 2])
    drafted = both.run(chunks, **(tree_fields(chunks, {0: (2, parents)}, device) if len(parents) > 3 else {}))
    assert torch.equal(both.pool.pages[0], both.pool.pages[2])

    for each in (tree_paths(parents)[-1], path):
        plain = both.run([Chunk(1, 0, 2 + len(each))], torch.cat([text, nodes[each]]))
        assert torch.equal(drafted[2:][each], plain[2:])
    before, rows = (
        both.pool.pages[2].clone(),
        [[-1] * 4, [3 + node for node in path] + [-1] * (4 - len(path))],
    )
    backend.accept_drafts(both.pool, indices([2, 0], device), indices(rows, device))
    assert torch.equal(both.pool.pages[0], both.pool.pages[1])
    assert torch.equal(both.pool.pages[2], before)


def test_a_whole_mixer_gives_the_rows_asked_for(typed_backend, spec):
    backend, generator = typed_backend, torch.Generator().manual_seed(0)
    layer = Layer(Residual(Norm(torch.ones(24), 1e-5), random_mixer(spec, 24, generator)))
    pool = poisoned_states(backend, spec.pool_spec(1), num_pages=1, num_slots=1)
    fused, x = stack(backend, [pack(layer, backend)], [LayerCache(pool, 0)]), activations(backend, 5, 24)
    expected, batch = reference.layer(x, layer, "float32"), batch_of([Chunk(0, 0, 5)], backend.device)
    assert_close(
        backend, fused(x.to(backend.device), batch, indices([4, 1], backend.device)), expected[[4, 1]]
    )


@pytest.mark.parametrize("activation", [None, "sigmoid", "silu", "gelu_tanh"])
@pytest.mark.parametrize("num_gates", [1, 21])
def test_gates(backend, activation, num_gates):
    def function(ops, x, _):
        return ops.gate(ops.columns(x, 0, 21), ops.columns(x, 21, 21 + num_gates), activation)

    x = 4 * activations(backend, 5, 42)
    actual = backend.fuse(function)(x.to(backend.device), batch_of([Chunk(0, 0, 5)], backend.device))
    assert_close(backend, actual, reference.gate(x[:, :21], x[:, 21 : 21 + num_gates], activation))
