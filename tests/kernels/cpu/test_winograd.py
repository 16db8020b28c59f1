"""Winograd's inner product gives the very results of the plain one."""

import itertools
import runpy
from dataclasses import replace

import pytest
import torch

from radixserve.kernels.cpu import compiler, float12, pair_matmul, rounding, winograd
from radixserve.kernels.cpu.backend import CpuBackend
from radixserve.kernels.cpu.equalization import weight_factors
from radixserve.kernels.cpu.tiles import ROUND
from radixserve.kernels.interface import Adapted, LowRank, Projection
from radixserve.kernels.testing.synthetic import Chunk, batch_of


@pytest.fixture(scope="module")
def backend():
    return CpuBackend(precision="int16")


@pytest.fixture(scope="module")
def kernels():
    """As Zen 5 compiles them."""
    if not float12.applies(torch.bfloat16, "int16"):
        pytest.skip("needs AVX-512")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "CPU_NAME", "znver5")
        fresh = runpy.run_path(winograd.__file__, run_name=winograd.__name__)  # Numba keeps what it compiled
        patch.setattr(winograd, "applies", fresh["applies"])
        multiply = pair_matmul.multiply_pairs.compile("float12_pairs", cache=False)
        return multiply, rounding.round_pieces.compile("int16", cache=False)


def with_fields(matrix, **fields):
    return replace(matrix, weights=matrix.weights._replace(**fields))


def assert_equals_row_by_row(backend, kernels, x, projection):
    matrix = backend.pack_matrix(projection)
    tiled = with_fields(matrix, task_kernel=kernels[0].address, round_kernel=kernels[1].address)
    assert torch.equal(
        backend.linear(x, tiled), torch.cat([backend.linear(row, matrix) for row in x.split(1)])
    )


def heavy_tailed(*shape):
    return torch.randn(shape) * torch.randn(shape).mul(2).exp()


@pytest.mark.parametrize("rows", [13, 14, 16, 31, 32, 39, 47, 264, 301])
@pytest.mark.parametrize("inputs", [9, 64, 600, 1100])
@pytest.mark.parametrize("gate", [None, "silu"])
def test_many_rows_equal_one_at_a_time(backend, kernels, rows, inputs, gate):
    projection = Projection(heavy_tailed(2, 45, inputs).bfloat16().unbind(), torch.randn(90), gate)
    assert_equals_row_by_row(backend, kernels, heavy_tailed(rows, inputs), projection)


def test_rows_with_an_adapter_and_without_equal_one_at_a_time(backend, kernels):
    projection, modules = Projection.of(heavy_tailed(40, 300).bfloat16()), torch.zeros(40, dtype=torch.int64)
    matrix = backend.pack_matrix(projection)
    matrix = with_fields(matrix, task_kernel=kernels[0].address, round_kernel=kernels[1].address)
    adapted = Adapted(matrix, backend.adapter_slots(matrix, modules, 1, 4))
    adapted.slots.install(0, adapted.slots.pack(LowRank(torch.randn(1, 4, 300), torch.randn(40, 4), modules)))
    fused = backend.fuse(lambda ops, rows, _: ops.linear(rows, adapted))

    def multiply(x, slots):
        return fused(x, replace(batch_of([Chunk(0, 0, len(x))], backend.device), adapters=slots))

    x, slots = torch.randn(16, 300), torch.tensor([0, -1] * 8, dtype=torch.int32)
    product = multiply(x, slots)
    assert torch.equal(product, torch.cat(list(map(multiply, x.split(1), slots.split(1)))))
    assert (product == backend.linear(x, matrix)).all(1).tolist() == [False, True] * 8


@pytest.mark.parametrize("weight", [winograd.HEADROOM, winograd.HEADROOM + 64, 32640])
def test_no_addition_overflows_when_both_are_as_large_as_can_be(backend, kernels, weight):
    signs = torch.tensor([*itertools.product((1, 0, -1), repeat=4)], dtype=torch.float32)
    rows = torch.cat([torch.nn.functional.pad(signs, (start, 60 - start)) for start in (0, 2, 4, 56)])
    assert_equals_row_by_row(backend, kernels, rows, Projection.of((rows * weight).bfloat16()))


def test_the_tile_is_in_use_and_would_overflow_without_headroom(backend, kernels):
    weight, x = torch.full((32, 64), 1.0).bfloat16(), torch.zeros(32, 64)
    weight[:, 0], x[:, 2] = 30000, 1
    ones = torch.ones(64)
    tiled = with_fields(
        backend.pack_matrix(weight),
        task_kernel=kernels[0].address,
        round_kernel=kernels[1].address,
        input_scales=ones.data_ptr(),
    )
    torch.testing.assert_close(backend.linear(x[:13], tiled), torch.ones(13, 32))
    assert (backend.linear(x[:14], tiled)[:8] - 1).abs().min() > 1
    assert (backend.linear(x, tiled) - 1).abs().min() > 1


@pytest.mark.parametrize("shape", [(32, 64), (90, 600), (1024, 1024)])
def test_a_matrix_has_room_for_the_round_that_is_widened_past_its_end(backend, shape):
    weights = backend.pack_matrix(Projection.of(torch.randn(shape).bfloat16())).weights
    rounds = weights.num_strips * weights.depth // ROUND
    assert weights.plane_bytes >= (rounds + 1) * weights.round_bytes


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_no_other(backend, value):
    matrix, x = backend.pack_matrix(Projection.of(torch.randn(40, 600).bfloat16())), torch.randn(40, 600)
    expected = backend.linear(x, matrix)
    x[17, 1] = value
    product = backend.linear(x, matrix)
    assert not product[17].isfinite().any()
    assert torch.equal(product[torch.arange(40) != 17], expected[torch.arange(40) != 17])


def test_only_inputs_with_small_weights_are_scaled_up():
    sizes = torch.tensor([1, 1, 1, 1, 1, 1, 1, 9, 0.9, 0.7, 0.3, 0.001, 0])
    parts = [(torch.randn(300, 1).sign() * scale * sizes).bfloat16() for scale in (1, 1000)]
    parts[0][0], parts[1][0] = 0, torch.nan
    assert weight_factors(parts).tolist() == [1] * 9 + [2, 4, 8, 8]
    assert weight_factors([torch.zeros(5, 3).bfloat16()]).tolist() == [1, 1, 1]


@pytest.mark.parametrize("rows", [512, 4096])
def test_the_sample_sees_rows_that_take_turns(rows):
    weight = torch.ones(rows, 64).bfloat16()
    weight[::2, :20] = 0
    assert weight_factors([weight]).max() <= 2


def test_equalizing_rounds_better_where_large_activations_meet_small_weights(backend):
    weight, x = torch.randn(64, 512), torch.randn(40, 512)
    weight[:, ::61] /= 30
    x[:, ::61] *= 30
    weight = weight.bfloat16()
    equalized, plain = (
        (backend.linear(x, backend.pack_matrix(each)) - x.double() @ weight.double().T).norm()
        for each in (Projection.of(weight), weight)
    )
    assert equalized < plain / 2


def test_an_equalized_matrix_gives_its_own_rows_back_and_gets_no_screen(backend):
    weight = torch.randint(-100, 100, (40, 128)).bfloat16()
    weight[:, ::5] /= 4
    matrix = backend.pack_matrix(Projection.of(weight))
    assert torch.equal(backend.embed(torch.arange(40).int(), matrix), weight.float())
    assert backend.make_greedy_logits(matrix) is None
