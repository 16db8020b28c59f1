from dataclasses import replace

import pytest
import torch

from radixserve.kernels.blocks import pack, stack
from radixserve.kernels.experts import Routing
from radixserve.kernels.interface import LayerCache, PoolSpec, Projection
from radixserve.kernels.testing import experts, reference
from radixserve.kernels.testing.synthetic import Chunk, batch_of, indices, poisoned_pool, random_layer
from tests.kernels.harness import activations, assert_close, attention_spec

HIDDEN_SIZE, WIDTH = 72, 50
SOFTMAX = Routing(5, 2)
GROUPED = Routing(12, 3, sigmoid=True, scale=2.5, num_groups=4, top_groups=2)


class Mixture:
    """A layer in which only the experts add anything."""

    def __init__(self, backend, routing, quantization=None, change=None, activation="silu"):
        self.backend, self.quantization = backend, quantization
        generator = torch.Generator().manual_seed(0)
        mixture = experts.random_mixture(routing, HIDDEN_SIZE, WIDTH, generator, activation)
        mixture = replace(mixture, experts=change(mixture.experts)) if change else mixture
        self.layer = experts.alone_in(
            random_layer(attention_spec(1, 1, 16), HIDDEN_SIZE, 1, generator), mixture
        )
        cache = LayerCache(poisoned_pool(backend, PoolSpec(1, 1, 16, 16, "float32"), 2, 256), 0)
        self.stack = stack(backend, [pack(self.layer, backend, quantization)], [cache])

    def run(self, x, rows=None, padding=0, chunks=None):
        device = self.backend.device
        padded = torch.nn.functional.pad(x, (0, 0, 0, padding), value=torch.nan).to(device, copy=True)
        batch = batch_of(chunks or [Chunk(0, 0, len(x))], device, padding=padding)
        return self.stack(padded, batch, None if rows is None else indices(rows, device)).cpu()

    def expected(self, x):
        return reference.layer(x, self.layer, "float32", self.quantization)

    def check(self, num_tokens):
        x = activations(self.backend, num_tokens, HIDDEN_SIZE)
        assert_close(self.backend, self.run(x), self.expected(x), quantization=self.quantization)


@pytest.mark.parametrize(
    "routing",
    [
        SOFTMAX,
        GROUPED,
        Routing(7, 3, renormalize=False),
        Routing(3, 3, sigmoid=True),
        Routing(1, 1),
        Routing(40, 1),
    ],
    ids=["softmax", "grouped", "not renormalized", "all", "one", "more experts than tokens"],
)
def test_each_way_of_routing(backend, routing):
    Mixture(backend, routing).check(9)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_each_format(typed_backend, quantization):
    Mixture(typed_backend, GROUPED, quantization).check(3)


@pytest.mark.parametrize(("activation", "quantization"), [("clamped_swiglu", "int8"), ("relu2", None)])
def test_biases_scales_and_other_activations(backend, activation, quantization):
    def biased(projection, spread):
        return replace(projection, bias=spread * torch.randn(sum(map(len, projection.parts))).bfloat16())

    def change(stored):  # with biases that take many a gate past the limit
        torch.manual_seed(0)
        mlps = [replace(mlp, gate_up=biased(mlp.gate_up, 6), down=biased(mlp.down, 1)) for mlp in stored.mlps]
        return replace(stored, mlps=tuple(mlps), router_bias=torch.randn(5), scales=torch.rand(5) + 0.5)

    Mixture(backend, SOFTMAX, quantization, change, activation).check(5)


def test_equal_scores_go_to_the_first_experts_which_then_get_several_tiles(backend):
    Mixture(backend, SOFTMAX, change=lambda stored: replace(stored, router=stored.router * 0)).check(100)


def test_an_expert_that_no_token_chose_is_not_read(backend):
    def ruled_out(stored):
        return replace(stored, correction_bias=stored.correction_bias - 9 * (torch.arange(4) == 1))

    def poisoned(stored):
        mlps = list(stored.mlps)
        mlps[1] = replace(mlps[1], down=Projection.of(mlps[1].down.parts[0] * torch.nan))
        return replace(ruled_out(stored), mlps=tuple(mlps))

    x, routing = activations(backend, 6, HIDDEN_SIZE), Routing(4, 2, sigmoid=True)
    sound = Mixture(backend, routing, change=ruled_out)
    assert_close(backend, Mixture(backend, routing, change=poisoned).run(x), sound.expected(x))


@pytest.mark.parametrize("rows", [[5, 0, 5, 1, 2, 3, 4, 4], []], ids=len)
def test_selected_rows(backend, rows):
    mixture, x = Mixture(backend, SOFTMAX), activations(backend, 6, HIDDEN_SIZE)
    selected = mixture.run(x, rows)
    assert selected.shape == (len(rows), HIDDEN_SIZE)
    if rows:
        assert_close(backend, selected, mixture.expected(x)[rows])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("routing", [SOFTMAX, GROUPED], ids=["softmax", "grouped"])
def test_padding_and_a_sequence_of_nan_harm_no_other_token(backend, routing):
    mixture, x = Mixture(backend, routing), activations(backend, 6, HIDDEN_SIZE)
    x[4:] = torch.nan
    result = mixture.run(x, padding=3, chunks=[Chunk(0, 0, 4), Chunk(1, 0, 2)])
    assert_close(backend, result[:4], mixture.expected(x[:4]))


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_token_does_not_depend_on_its_batch(deterministic_backend, quantization):
    mixture = Mixture(deterministic_backend, GROUPED, quantization)
    x = activations(deterministic_backend, 20, HIDDEN_SIZE)
    whole = mixture.run(x)
    assert torch.equal(mixture.run(x[7:8]), whole[7:8])
    assert torch.equal(mixture.run(x[:5].flip(0)), whole[:5].flip(0))
