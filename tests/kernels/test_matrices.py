import pytest
import torch

from radixserve.kernels.interface import Norm
from radixserve.kernels.testing import reference
from radixserve.kernels.testing.synthetic import indices
from tests.kernels.harness import activations, assert_close

FORMATS = [
    pytest.param(torch.bfloat16, None, id="bfloat16"),
    pytest.param(torch.float16, None, id="float16"),
    pytest.param(torch.float32, None, id="float32"),
    pytest.param(torch.bfloat16, "int8", id="int8"),
    pytest.param(torch.bfloat16, "int4", id="int4"),
]


@pytest.mark.parametrize(("dtype", "quantization"), FORMATS)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 64, 128), (3, 5, 7), (7, 131, 77), (37, 50, 300), (290, 270, 96)]
)
def test_products(typed_backend, dtype, quantization, rows, outputs, inputs):
    weight, x = torch.randn(outputs, inputs).to(dtype), activations(typed_backend, rows, inputs)
    matrix = typed_backend.pack_matrix(weight, quantization)
    expected = reference.linear(x, weight, quantization)

    product = typed_backend.linear(x.to(typed_backend.device), matrix)
    logits = typed_backend.logits(x.to(typed_backend.device), matrix)

    assert (product.dtype, logits.dtype) == (typed_backend.dtype, torch.float32)
    assert logits.is_contiguous()
    assert_close(typed_backend, product, expected)
    assert_close(typed_backend, logits, expected)


@pytest.mark.parametrize(("dtype", "quantization"), FORMATS)
@pytest.mark.parametrize("width", [77, 1100])
def test_embedding(typed_backend, dtype, quantization, width):
    weight, token_ids = torch.randn(45, width).to(dtype), [44, 0, 17, 17, 16]
    table = typed_backend.pack_matrix(weight, quantization)
    rows = typed_backend.embed(indices(token_ids, typed_backend.device), table)
    assert rows.dtype == typed_backend.dtype
    assert_close(typed_backend, rows, reference.dequantized(weight, quantization)[token_ids])


@pytest.mark.parametrize("width", [5, 64, 577, 4096])
@pytest.mark.parametrize("size", [1e-3, 1.0, 1e3])
def test_rms_norm(typed_backend, width, size):
    x, weight = activations(typed_backend, 3, width) * size, torch.randn(width)
    normed = typed_backend.normalize(x.to(typed_backend.device), Norm(weight.to(typed_backend.device), 1e-5))
    assert normed.dtype == typed_backend.dtype
    assert_close(typed_backend, normed, reference.normalize(x, Norm(weight, 1e-5)))


def test_inputs_may_be_views(backend):
    weight, norm, x = torch.randn(20, 33), torch.randn(33), activations(backend, 9, 70)
    view = x.to(backend.device)[1::2, 3:36]
    assert_close(
        backend, backend.logits(view, backend.pack_matrix(weight)), reference.linear(view.cpu(), weight)
    )
    normed = backend.normalize(view, Norm(norm.to(backend.device), 1e-5))
    assert_close(backend, normed, reference.normalize(view.cpu(), Norm(norm, 1e-5)))


def test_a_packed_matrix_is_a_copy(backend):
    weight, x = activations(backend, 32, 32), activations(backend, 2, 32)
    matrix, expected = backend.pack_matrix(weight), reference.linear(x, weight)
    weight.zero_()
    assert_close(backend, backend.linear(x.to(backend.device), matrix), expected)


def test_no_rows(backend):
    matrix, x = backend.pack_matrix(torch.randn(20, 33)), activations(backend, 0, 33).to(backend.device)
    assert backend.linear(x, matrix).shape == backend.logits(x, matrix).shape == (0, 20)
    assert backend.embed(indices([], backend.device), matrix).shape == (0, 33)
    assert backend.normalize(x, Norm(torch.ones(33, device=backend.device), 1e-5)).shape == (0, 33)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_row_does_not_depend_on_its_batch(deterministic_backend, quantization):
    backend = deterministic_backend
    matrix = backend.pack_matrix(torch.randn(70, 200).bfloat16(), quantization)
    x = activations(backend, 300, 200).to(backend.device)
    for product in (backend.linear, backend.logits):
        whole = product(x, matrix)
        for start, end in [(0, 1), (299, 300), (5, 8), (11, 42), (100, 230)]:
            assert torch.equal(product(x[start:end], matrix), whole[start:end])
