"""Weights in 12 bits give the very results of those in 16."""

import pytest
import torch

from radixserve.kernels.cpu import float12, packing
from radixserve.kernels.cpu.backend import CpuBackend
from radixserve.kernels.interface import Projection
from radixserve.kernels.testing.synthetic import indices

needs_avx512 = pytest.mark.skipif(not float12.applies(torch.bfloat16, "int16"), reason="needs AVX-512")


def pack_both(backend, projection):
    narrow = backend.pack_matrix(projection)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(float12, "CPU_FEATURES", set())
        wide = backend.pack_matrix(projection)
    assert (narrow.element, wide.element) == ("float12_pairs", "int16x2")
    return narrow, wide


def every_number():
    """The int16 that have at most 8 significant bits."""
    return torch.arange(-32640, 32641).bfloat16().unique()


def test_every_number_is_narrowed_as_the_layout_says_in_every_lane():
    numbers = torch.stack([every_number().roll(lane * 61) for lane in range(32)], 1).short()
    packed = float12.narrow(numbers)
    words = packed[:, 32:].contiguous().view(torch.int16).int()
    nibbles = torch.cat([words >> shift & 15 for shift in (0, 4, 8, 12)], 1)
    sizes = packed[:, :32].int() << (nibbles & 7)
    assert torch.equal(torch.where(nibbles < 8, sizes, -sizes), numbers.int())


@needs_avx512
def test_every_number_is_read_back():
    backend, numbers = CpuBackend(precision="int16"), every_number()
    weight = torch.zeros(len(numbers), 128, dtype=torch.bfloat16)
    weight[:, 127] = 32640  # fixes each row's scale at 1
    weight[torch.arange(len(numbers)), torch.arange(len(numbers)) % 63] = numbers
    table, _ = pack_both(backend, weight)
    assert torch.equal(backend.embed(indices(list(range(len(numbers))), "cpu"), table), weight.float())


@needs_avx512
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 7, 8, 9, 12, 13, 16, 31, 269])
@pytest.mark.parametrize("gate", [None, "silu"])
def test_products_equal_those_of_int16_weights(rows, gate):
    backend, x = CpuBackend(precision="int16"), torch.randn(rows, 600)
    parts = (torch.randn(2, 45, 600) * torch.randn(2, 45, 600).mul(2).exp()).bfloat16().unbind()
    narrow, wide = pack_both(backend, Projection(parts, torch.randn(90), gate))
    assert torch.equal(backend.linear(x, narrow), backend.linear(x, wide))


@needs_avx512
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_spoils_only_its_own_column(value):
    backend, weight, x = CpuBackend(precision="int16"), torch.randn(32, 64).bfloat16(), torch.randn(2, 64)
    expected = backend.linear(x, backend.pack_matrix(weight))
    weight[0, 3] = value
    product = backend.linear(x, backend.pack_matrix(weight))
    assert torch.equal(product[:, 1:], expected[:, 1:])
    assert not product[:, 0].isfinite().any()


def test_a_part_with_more_significant_bits_keeps_the_matrix_in_int16():
    parts = torch.randn(5, 9).bfloat16(), torch.randn(30, 9).half()
    assert CpuBackend(precision="int16").pack_matrix(Projection(parts)).element == "int16x2"


@pytest.mark.parametrize("precision", ["float32", "int16", "bfloat16"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_stated_size_is_what_a_matrix_takes(precision, dtype):
    weight = torch.ones(1024, 1024, dtype=dtype)
    planes = CpuBackend(precision=precision).pack_matrix(weight).tensors[0]
    assert planes.nbytes / weight.numel() == pytest.approx(packing.bytes_per_weight(dtype, precision), 0.01)
