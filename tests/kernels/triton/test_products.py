"""Every tile of the product, which for small matrices only a GPU with few multiprocessors would choose."""

import pytest
import torch

from radixserve.engine.models.gguf.blocks import BLOCK_TYPES
from radixserve.kernels.formats.codes import CodeFormat, Factor
from radixserve.kernels.formats.quantize import FP8
from radixserve.kernels.interface import Projection
from radixserve.kernels.testing import reference
from radixserve.kernels.testing.check import TOKEN_COUNTS
from radixserve.kernels.testing.synthetic import random_codes
from tests.kernels.conftest import MAIN, TRITON_DTYPES, build
from tests.kernels.harness import activations, assert_close

pytest.importorskip("triton")
from radixserve.kernels.triton import matrices
from radixserve.kernels.triton.product_tiles import count_splits, product_tile, token_bucket
from radixserve.kernels.triton.tiles import Gpu

H100 = Gpu(90, 132)
# Tokens, and the multiprocessors of the GPU.
BATCHES = [(3, 132), (9, 132), (40, 132), (70, 1), (70, 4), (130, 1), (260, 1)]


def backend_with(multiprocessors, dtype=TRITON_DTYPES[-1], deterministic=False):
    backend = build(f"triton-{dtype}", deterministic)
    capability = backend.gpu.capability if backend.device.type == "cuda" else 90
    backend.gpu = Gpu(capability, multiprocessors)
    return backend


def gated(backend, form, outputs=100, inputs=608):
    """A projection, and how to quantize it."""
    if form == "fp8" and backend.gpu.capability < 89:
        pytest.skip("this GPU has no FP8")
    if form in BLOCK_TYPES:
        parts, form = [random_codes(BLOCK_TYPES[form].format, outputs, inputs) for _ in range(2)], None
    else:
        parts = [torch.randn(outputs, inputs) * inputs**-0.5 for _ in range(2)]
    return Projection(tuple(parts), torch.randn(2 * outputs), gate="silu"), form


@pytest.mark.parametrize("form", [None, "int8", "int4", "fp8", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4"])
@pytest.mark.slow_in_interpreter(but=["None", "int4", "fp8", "Q5_K"])
def test_each_tile_and_split_of_triton_is_right(form):
    projection, quantization = gated(backend_with(1), form)
    for num_tokens, multiprocessors in BATCHES:
        backend = backend_with(multiprocessors)
        x, matrix = activations(backend, num_tokens, 608), backend.pack_matrix(projection, quantization)
        expected = reference.linear(x, projection, quantization)
        assert_close(
            backend, backend.linear(x.to(backend.device), matrix), expected, quantization=quantization
        )


@pytest.mark.parametrize("quantization", [None, "int8", "int4", "fp8"])
def test_split_k(quantization):
    backend, weight = build(MAIN[-1]), Projection((torch.randn(24, 1100),), torch.randn(24))
    backend.gpu, x = backend.gpu._replace(multiprocessors=132), activations(backend, 9, 1100)
    actual = backend.logits(x.to(backend.device), backend.pack_matrix(weight, quantization))
    assert_close(backend, actual, reference.linear(x, weight, quantization), quantization=quantization)


@pytest.mark.parametrize("form", [None, "int4", "fp8", "Q4_K"])
@pytest.mark.slow_in_interpreter(but=["int4"])
def test_deterministic_triton_tiles_give_the_same_bits(form, ordered_dots):
    backend = backend_with(132, deterministic=True)
    x, matrix = activations(backend, 260, 608).to(backend.device), backend.pack_matrix(*gated(backend, form))
    whole = backend.linear(x, matrix)
    for num_tokens, multiprocessors in BATCHES:
        backend = backend_with(multiprocessors, deterministic=True)
        assert torch.equal(backend.linear(x[-num_tokens:], matrix), whole[-num_tokens:])


@pytest.mark.parametrize("dtype", TRITON_DTYPES[1:])
@pytest.mark.parametrize("bits", [4, 8])
def test_scales_in_the_activations_type_round_a_weight_once(dtype, bits):
    backend, weight = (
        backend_with(1, dtype),
        random_codes(CodeFormat(bits, "signed", (Factor(dtype, 32),)), 20, 160),
    )
    x, matrix = torch.eye(160, dtype=backend.dtype, device=backend.device), backend.pack_matrix(weight)
    for rows in (slice(None), slice(126, 130)):
        assert torch.equal(backend.linear(x[rows], matrix).cpu(), weight.float().T[rows].to(backend.dtype))


@pytest.mark.parametrize("dtype", TRITON_DTYPES[1:])
def test_a_few_tokens_see_every_fp8_weight_exactly(dtype):
    backend = backend_with(1, dtype)
    codes = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num(0)
    weight = torch.cat([codes.view(64, 4), torch.full((64, 1), 448.0)], 1)  # so that each scale is 1
    if backend.gpu.capability < 89:
        pytest.skip("this GPU has no FP8")
    x = torch.eye(4, 5, dtype=backend.dtype, device=backend.device)
    assert torch.equal(backend.logits(x, backend.pack_matrix(weight, "fp8")).cpu(), weight[:, :4].T)


@pytest.mark.parametrize("num_tokens", [1, 16, 64, 256])
def test_a_square_matrix_of_int4_fills_an_h100(num_tokens):
    weight = torch.empty(4096, 4096, device="meta")
    shape = matrices.pack(Projection.of(weight), "int4", weight.device, torch.bfloat16).shape
    tile = product_tile(H100, num_tokens, shape, torch.bfloat16, deterministic=False)
    num_tiles = 4096 // tile.rows * -(-num_tokens // tile.columns)
    assert 128 <= num_tiles * count_splits(H100, tile, num_tokens, shape) <= 2 * 132


def test_a_step_of_each_bucket_runs_at_start():
    assert set(map(token_bucket, TOKEN_COUNTS)) == set(map(token_bucket, range(1, 5000)))
