"""The powers of two that softmax and the activations are made of."""

from typing import NamedTuple

import pytest
import torch

from radixserve.kernels.cpu.compiler import kernel
from radixserve.kernels.cpu.elements import load, store
from radixserve.kernels.cpu.functions import exp2, rough_exp2
from radixserve.kernels.cpu.memory import Floats, to_bytes
from radixserve.kernels.cpu.vector import LANES

EXPONENTS = torch.cat([torch.linspace(-64, 127, 100_000), torch.arange(-64, 127, 0.5)])


class Powers(NamedTuple):
    exponents: Floats
    fine: Floats
    rough: Floats


@kernel(Powers)
def raise_two(jobs, count, _worker):
    for start in range(0, count, LANES):
        store(jobs[0].fine + start, exp2(load(jobs[0].exponents + start)))
        store(jobs[0].rough + start, rough_exp2(load(jobs[0].exponents + start)))


def powers_of(exponents):
    rows = torch.nn.functional.pad(exponents, (0, LANES)).repeat(3, 1)
    raise_two.for_python()(to_bytes(Powers(*(row.data_ptr() for row in rows))), len(exponents), 0)
    return rows[1:, : len(exponents)]


@pytest.mark.parametrize(("row", "bound"), [(0, 3e-7), (1, 3e-6)], ids=["fine", "rough"])
def test_relative_error(row, bound):
    assert (powers_of(EXPONENTS)[row] / EXPONENTS.double().exp2() - 1).abs().max() < bound


def test_the_edges():
    results = powers_of(torch.tensor([0, 127, -64, -64.01, -1e30, -torch.inf]))
    assert results.tolist() == [[1, 2.0**127, 2.0**-64, 0, 0, 0]] * 2


def test_every_kind_of_nan_stays_one():
    assert powers_of((torch.arange(512, dtype=torch.int32) + 0x7FC00000).view(torch.float32)).isnan().all()


def test_exp2_has_the_bits_of_the_first_release():
    whole, power = EXPONENTS.round(), torch.zeros_like(EXPONENTS)
    for coefficient in torch.tensor([0.00132647234, 0.00967151833, 0.055507338, 0.24022242, 0.693146978, 1]):
        power = (power.double() * (EXPONENTS - whole) + coefficient).float()
    assert torch.equal(powers_of(EXPONENTS)[0], (power * whole.double().exp2()).float())
