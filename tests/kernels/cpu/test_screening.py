import math

import pytest
import torch

from radixserve.kernels.cpu.backend import CpuBackend
from radixserve.kernels.formats.quantize import quantize


@pytest.fixture(params=["float32", "int16", "bfloat16"])
def cpu(request):
    return CpuBackend(precision=request.param)


def screen(backend, weight, x, dtype=torch.bfloat16):
    """Checks that the same tokens have the same largest logit, and gives the share that is exact."""
    head = backend.pack_matrix(weight.to(dtype))
    exact, screened = (
        each.nan_to_num(-math.inf) for each in (backend.logits(x, head), backend.make_greedy_logits(head)(x))
    )
    highest = exact.amax(1, keepdim=True)
    assert torch.equal(screened.amax(1, keepdim=True), highest)
    assert torch.equal(screened == highest, exact == highest)
    return (screened == exact).float().mean().item()


@pytest.mark.parametrize(("rows", "vocabulary", "size"), [(1, 4096, 64), (4, 5003, 300), (2, 4001, 7)])
def test_few_logits_are_computed_exactly(cpu, rows, vocabulary, size):
    assert screen(cpu, torch.randn(vocabulary, size), torch.randn(rows, size)) < 0.25


def test_the_padding_of_the_last_strip_never_wins(cpu):
    screen(cpu, torch.rand(1001, 64), -torch.rand(3, 64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_close_rivals_and_ties_are_told_apart(cpu, dtype):
    weight = torch.randn(1, 96) + 0.004 * torch.randn(1024, 96)
    screen(cpu, weight.repeat(2, 1), torch.randn(4, 96), dtype)


def test_the_bound_holds_when_every_rounding_error_points_the_wrong_way(cpu):
    """The copy has the winner's weights all too low and the rival's all too high."""
    weight = torch.zeros(320, 64)
    weight[40], weight[200] = 10.4375, 10.5625
    weight[200, 1:9] = 9.5625
    weight[[40, 200], ::32] = -128
    x = (weight[40:41] > 0).float()
    codes, scales = quantize(weight, "int8")
    assert (weight @ x[0]).argmax() == 40
    assert ((codes * scales[..., None].float()).flatten(1) @ x[0]).argmax() == 200
    screen(cpu, weight, x)


def test_the_bound_allows_for_the_rounding_of_the_row(cpu):
    """The copy is exact here, and bfloat16 turns the order of the two tokens around."""
    weight, x = torch.zeros(64, 32), torch.zeros(1, 32)
    weight[0, 0], weight[32, 1], weight[32, 2] = 1, 1, -1 / 128
    x[0, :3] = torch.tensor([1.003, 1.0045, 0.75])
    screen(cpu, weight, x)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-20, 1e25, math.inf, math.nan])
def test_extreme_rows_and_weights(cpu, scale):
    weight, x = torch.randn(640, 64), torch.randn(2, 64)
    screen(cpu, weight * scale, x)
    screen(cpu, weight * torch.where(torch.arange(640) % 97 == 3, scale, 1)[:, None], x)
    screen(cpu, weight, x * torch.tensor([[scale], [1]]))


def test_a_quantized_head_gets_no_copy():
    backend = CpuBackend()
    assert backend.make_greedy_logits(backend.pack_matrix(torch.randn(64, 64), "int8")) is None
