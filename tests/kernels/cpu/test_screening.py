import math
from dataclasses import replace

import pytest
import torch

from radixserve.engine.models.gguf.blocks import BLOCK_TYPES
from radixserve.kernels.cpu.backend import CpuBackend
from radixserve.kernels.cpu.screening import Screen, scale_row
from radixserve.kernels.cpu.tensors import rows_of
from radixserve.kernels.formats.codes import CodeFormat, Codes, Factor
from radixserve.kernels.formats.quantize import quantize, quantize_fp8
from radixserve.kernels.formats.rows import Quantized
from radixserve.kernels.interface import Projection
from radixserve.kernels.testing.synthetic import random_codes

HEADS = [(each, None) for each in ("float32", "int16", "bfloat16")]
HEADS += [(each, "int8") for each in ("float32", "int16", "bfloat16", "int8")]
HEADS += [("int16", "Q8_0"), ("int16", "FP8")]
Q8_0, FP8 = BLOCK_TYPES["Q8_0"].format, CodeFormat(8, "e4m3", (Factor("float32", 32),))


def pack(backend, weight, quantization):
    if quantization == "Q8_0":
        form, (codes, scales) = Q8_0, quantize(weight, "int8")
    elif quantization == "FP8":
        form, (codes, scales) = FP8, quantize_fp8(weight.unflatten(1, (-1, 32)))
    else:
        return backend.pack_matrix(weight, quantization)
    codes = codes.flatten(1).view(torch.uint8)
    return backend.pack_matrix(
        Quantized.of(weight.shape, form, lambda rows: Codes(codes[rows], [scales[rows]]))
    )


@pytest.fixture(params=HEADS, ids=str)
def screen(request):
    precision, quantization = request.param
    backend = CpuBackend(precision=precision)

    def check(weight, x, dtype=torch.bfloat16):
        """Checks that the same tokens have the same largest logit, and gives the share that is exact."""
        head = pack(backend, weight.to(dtype), quantization)
        both = backend.logits(x, head), backend.make_greedy_logits(head).compute(x)
        exact, screened = (each.nan_to_num(-math.inf) for each in both)
        highest = exact.amax(1, keepdim=True)
        assert torch.equal(screened.amax(1, keepdim=True), highest)
        assert torch.equal(screened == highest, exact == highest)
        return (screened == exact).float().mean().item()

    return check


@pytest.mark.parametrize(("rows", "vocabulary", "size"), [(1, 4096, 64), (4, 20003, 64), (1, 20001, 320)])
def test_few_logits_are_computed_exactly(screen, rows, vocabulary, size):
    assert screen(torch.randn(vocabulary, size), torch.randn(rows, size)) < 0.25


def test_a_common_part_and_an_outlier_leave_the_bound_tight(screen):
    weight, x = torch.randn(8192, 64) + 4 * torch.randn(64), torch.randn(1, 64)
    weight[:, 5], x[:, 5] = 0.01 * torch.randn(8192), 15
    assert screen(weight, x) < 0.5


def test_the_padding_of_the_last_strip_never_wins(screen):
    screen(torch.rand(1001, 64), -torch.rand(3, 64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("spread", [0.004, 1e-6])
def test_close_rivals_and_ties_are_told_apart(screen, dtype, spread):
    weight = torch.randn(1, 128) + spread * torch.randn(1024, 128)
    screen(weight.repeat(2, 1), torch.randn(4, 128), dtype)


def test_a_token_that_barely_wins_is_found_when_the_row_lies_along_its_errors():
    backend, weight = CpuBackend(), torch.randn(2048, 128)
    screen = Screen(backend.pack_matrix(weight), backend._exact_packer, backend._look_up)
    rounded = backend.embed(torch.arange(2048, dtype=torch.int32), screen.copy)
    errors = (weight - screen.means) / screen.spreads - rounded
    for token in range(0, 2048, 100):
        rows = errors[token] / screen.spreads + torch.linspace(0, 0.1, 500)[:, None] * weight[token]
        x = rows[backend.logits(rows, screen.head).argmax(1) == token][:1]
        assert backend.linear(x * screen.spreads, screen.copy).argmax() != token
        assert backend._screened_logits(screen, x).argmax() == token


@pytest.mark.parametrize(("precision", "quantization"), HEADS)
def test_the_slack_covers_what_the_heads_product_rounds(precision, quantization):
    backend, x = CpuBackend(precision=precision), torch.randn(4, 128)
    stored = torch.randn(2048, 128).bfloat16()
    stored[0], x[0] = -2, 1.0038  # the worst for bfloat16
    head = pack(backend, stored, quantization)
    screen = Screen(head, backend._exact_packer, backend._look_up)
    scaled, norms, cutoffs = torch.empty_like(x), torch.empty(4), torch.empty(4)
    job = screen.describe_scaling(rows_of(x, 128), rows_of(scaled, 128), norms.data_ptr(), cutoffs.data_ptr())
    backend._pool.run(scale_row.address(), job, len(x))
    weight = backend.embed(torch.arange(2048, dtype=torch.int32), head)
    unrounded = scaled @ ((weight - screen.means) / screen.spreads).T
    assert (backend.logits(x, head) + cutoffs[:, None] < unrounded).all()


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-20, 1e25, math.inf, math.nan])
def test_extreme_rows_and_weights(screen, scale):
    weight, x = torch.randn(640, 64), torch.randn(2, 64)
    screen(weight * scale, x)
    screen(weight * torch.where(torch.arange(640) % 97 == 3, scale, 1)[:, None], x)
    screen(weight, x * torch.tensor([[scale], [1]]))


@pytest.mark.parametrize("scale", [1e3, 1e9, 1e25, math.nan])
def test_an_extreme_token_that_the_means_and_spreads_miss(screen, scale):
    weight = torch.randn(4500, 64)
    weight[1000] *= scale
    screen(weight, torch.randn(2, 64))


@pytest.mark.parametrize(
    ("size", "bias", "quantization"), [(64, None, "int4"), (96, None, None), (64, torch.ones(32), None)]
)
def test_who_gets_no_copy(size, bias, quantization):
    backend = CpuBackend()
    head = backend.pack_matrix(Projection((torch.randn(32, size),), bias), quantization)
    assert backend.make_greedy_logits(head) is None


@pytest.mark.parametrize(
    ("form", "order"),
    [
        (BLOCK_TYPES["Q6_K"].format, None),
        (CodeFormat(8, "unsigned", (Factor("float16", 32), Factor("uint8", 32)), offset=(0, 1)), None),
        (Q8_0, torch.arange(256).flip(0)),
    ],
    ids=["narrow", "with offsets", "out of order"],
)
def test_which_codes_get_no_copy(form, order):
    backend, stored = CpuBackend(), replace(random_codes(form, 32, 256), order=order)
    assert backend.make_greedy_logits(backend.pack_matrix(stored)) is None
