"""Products of int8 activations and int8 weights, both rotated."""

import functools
import runpy
from dataclasses import replace

import pytest
import torch

from radixserve.kernels.cpu import hadamard, integers, pair_matmul
from radixserve.kernels.cpu.backend import CpuBackend
from radixserve.kernels.cpu.packing import bytes_per_weight
from radixserve.kernels.formats.quantize import quantize
from radixserve.kernels.interface import Projection
from radixserve.kernels.testing import reference
from radixserve.kernels.testing.synthetic import indices

ROTATION = functools.reduce(torch.kron, [torch.ones(4, 4) - 2 * torch.eye(4)] * 3).double()
SHAPES = [(1, 1), (33, 63), (70, 64), (32, 512), (50, 513), (40, 1100)]


@pytest.fixture
def backend():
    return CpuBackend(precision="int8")


def spans_of(rows):
    return torch.nn.functional.pad(rows, (0, -rows.shape[1] % 64)).double().unflatten(1, (-1, 64))


def whole_numbers(*shape):
    """Rotating these is exact, so the kernels and the reference round the same numbers."""
    return torch.randn(shape).mul(40).round()


def held(weight):
    """What a packed matrix stands for."""
    codes, scales = quantize((spans_of(weight) @ ROTATION).flatten(1), "int8", 64)
    return (codes * scales.double()[..., None] @ ROTATION / 64).flatten(1)[:, : weight.shape[1]]


def exact_in_int8(rows, size):
    """Rows whose rotation is int8 codes already, in each span times a power of two."""
    codes = torch.randint(-127, 128, (rows, size // 64, 64)).double()
    codes[..., 5] = 127
    return (codes * 2.0 ** torch.randint(-3, 3, (rows, size // 64, 1)) @ ROTATION).flatten(1).float()


def test_the_rotation_is_a_regular_hadamard_matrix():
    assert torch.equal(hadamard.rotated(torch.eye(64)).double(), ROTATION)
    assert torch.equal(ROTATION @ ROTATION, 64 * torch.eye(64).double())
    assert hadamard.rotated(torch.ones(1, 64)).unique().tolist() == [8]


@pytest.mark.parametrize("size", [64, 512, 576, 1152])
def test_only_rounding_changes_a_product(backend, size):
    weight, bias, x = whole_numbers(70, size), whole_numbers(70), exact_in_int8(300, size)
    product = backend.linear(x, backend.pack_matrix(Projection((weight,), bias), "int8"))
    assert reference.relative_error(product, x.double() @ held(weight).T + bias) < 1e-6


@pytest.mark.parametrize("shape", SHAPES)
def test_a_row_has_the_same_bits_in_any_tile(backend, shape):
    weight, x = torch.randn(shape).bfloat16(), torch.randn(300, shape[1])
    matrix = backend.pack_matrix(weight, "int8")
    product = backend.linear(x, matrix)
    assert reference.relative_error(product, reference.linear(x, weight)) < 0.02
    for count in range(1, 30):
        assert torch.equal(backend.linear(x[-count:], matrix), product[-count:])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_row_that_is_looked_up_is_rotated_back(backend, shape):
    weight = whole_numbers(*shape)
    rows = backend.embed(indices(list(range(shape[0])), "cpu"), backend.pack_matrix(weight, "int8"))
    assert reference.relative_error(rows, held(weight)) < 1e-6


def test_an_outlier_leaves_its_neighbours_their_precision(backend):
    """Without the rotation, a step of int8 would be as large as they are."""
    weight, x = whole_numbers(200, 64), torch.randn(5, 64)
    x[:, 9] = 127
    product, exact = backend.linear(x, backend.pack_matrix(weight, "int8")), x.double() @ held(weight).T
    assert (product - exact).norm() < 0.06 * (x[:, 10:].double() @ weight[:, 10:].double().T).norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_shows_and_harms_no_other(backend, value):
    matrix, x = backend.pack_matrix(torch.randn(40, 200), "int8"), torch.randn(4, 200)
    expected = backend.linear(x, matrix)
    x[1, 70], x[3] = value, 0
    product = backend.linear(x, matrix)
    assert torch.equal(product[::2], expected[::2])
    assert not product[1].isfinite().any()
    assert not product[3].any()


@pytest.mark.parametrize(
    "features", [set(), integers.CPU_FEATURES - {"avx512vnni"}], ids=["portable", "no VNNI"]
)
def test_other_processors_give_the_same_bits(backend, monkeypatch, features):
    matrix, x = backend.pack_matrix(torch.randn(50, 600), "int8"), torch.randn(23, 600)
    monkeypatch.setattr(integers, "CPU_FEATURES", features)
    kernel = runpy.run_path(pair_matmul.__file__, run_name=pair_matmul.__name__)["multiply_pairs"]
    function = kernel.compile(matrix.element, cache=False)
    other = replace(matrix, weights=matrix.weights._replace(task_kernel=function.address))
    assert torch.equal(backend.linear(x, other), backend.linear(x, matrix))


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_other_weights_are_multiplied_in_int16(backend, quantization):
    weight, x = torch.randn(50, 100).bfloat16(), torch.randn(9, 100)
    ours, theirs = (
        each.linear(x, each.pack_matrix(weight, quantization))
        for each in (backend, CpuBackend(precision="int16"))
    )
    assert torch.equal(ours, theirs)


def test_the_size_that_doctor_counts(backend):
    matrix = backend.pack_matrix(torch.randn(2048, 2048), "int8")
    size = sum(each.nbytes for each in matrix.tensors if each is not None)
    assert size / 2048**2 == pytest.approx(bytes_per_weight(torch.float32, "int8", "int8"), rel=0.005)


def test_the_self_check_holds_all_else_to_int16():
    assert reference.tolerance("int8", "int16") == reference.tolerance("int16", "int16")
