import os

import pytest
import torch

from radixserve.kernels.cpu.backend import CpuBackend
from radixserve.kernels.cpu.threads import ThreadPool
from radixserve.kernels.interface import Projection
from radixserve.kernels.testing import reference
from radixserve.kernels.testing.synthetic import Chunk, indices
from tests.kernels.harness import Sequences, attention_spec


@pytest.mark.parametrize("token_id", [-1, 10])
def test_an_id_outside_the_table_is_refused(token_id):
    backend = CpuBackend()
    with pytest.raises(IndexError, match="from 0 to 9"):
        backend.embed(indices([3, token_id], "cpu"), backend.pack_matrix(torch.ones(10, 4)))


def test_tensors_that_kernels_would_misread_are_refused():
    backend = CpuBackend()
    matrix = backend.pack_matrix(torch.ones(10, 4))
    with pytest.raises(TypeError, match="int64"):
        backend.embed(torch.tensor([3]), matrix)
    with pytest.raises(ValueError, match="size 4"):
        backend.linear(torch.ones(2, 5), matrix)
    with pytest.raises(ValueError, match="float64"):
        backend.pack_matrix(torch.ones(10, 4, dtype=torch.float64))


def test_parts_of_different_types_are_kept_exactly():
    backend = CpuBackend()
    parts = [torch.randn(5, 9).bfloat16() * 1e20, torch.randn(30, 9).half()]
    table = backend.pack_matrix(Projection(tuple(parts)))
    rows = backend.embed(indices(list(range(35)), "cpu"), table)
    assert torch.equal(rows, torch.cat([part.float() for part in parts]))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_its_own_threads():
    backend = CpuBackend(ThreadPool(2))
    matrix, x = backend.pack_matrix(torch.randn(200, 30)), torch.randn(9, 30)
    expected = backend.linear(x, matrix)
    child = os.fork()
    if not child:
        try:
            os._exit(0 if torch.equal(backend.linear(x, matrix), expected) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("rows", [1, 30])
def test_int16_sums_do_not_overflow_when_a_row_is_parallel_to_the_weights(quantization, rows):
    """Some of these sizes bring the weights' norm just under its limit, as the row's always is."""
    backend, signs = CpuBackend(precision="int16"), torch.randn(600).sign()
    weight = (torch.linspace(1, 2, 128)[:, None] * signs).bfloat16()
    x = signs.repeat(rows, 1)
    product = backend.linear(x, backend.pack_matrix(weight, quantization))
    torch.testing.assert_close(product.double(), reference.linear(x, weight, quantization), rtol=1e-3, atol=0)


def test_an_outlier_costs_only_its_own_span_precision_in_int16():
    backend, weight, x = CpuBackend(precision="int16"), torch.randn(40, 256).bfloat16(), torch.randn(3, 256)
    weight[:, 64:128], x[:, 100] = 0, 1e6
    product = backend.linear(x, backend.pack_matrix(weight))
    assert reference.relative_error(product, reference.linear(x, weight)) < 1e-4


@pytest.mark.parametrize("kv_dtype", ["int16", "float32"])
def test_int16_attention_takes_values_beyond_the_range_of_float16(kv_dtype):
    sequences = Sequences(CpuBackend(precision="int16"), attention_spec(1, 1, 32), [70], kv_dtype)
    sequences.qkv[0][:, -32:] *= 1e8
    sequences.check([Chunk(0, 0, 70)])
