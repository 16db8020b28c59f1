"""The conformance tests run on every back end, and reach it only through the interface."""

import pytest
import torch

from tests.kernels.harness import TRITON_DEVICE

TRITON_DTYPES = ["float32", "float16", *(["bfloat16"] if TRITON_DEVICE.type == "cuda" else [])]
# The interpreter is slow, so most cases run in one type: on a GPU, the one that models use.
MAIN = ["cpu", "cpu-int16", "triton-bfloat16" if TRITON_DEVICE.type == "cuda" else "triton-float32"]
EVERY = ["cpu", "cpu-int16", "cpu-bfloat16", *(f"triton-{dtype}" for dtype in TRITON_DTYPES)]


def build(name, deterministic=False):
    if name.startswith("cpu"):
        from radixserve.kernels.cpu.backend import CpuBackend

        return CpuBackend(precision=name.partition("-")[2] or "float32")

    pytest.importorskip("triton")
    from radixserve.kernels.triton.backend import TritonBackend

    return TritonBackend(TRITON_DEVICE, getattr(torch, name.removeprefix("triton-")), deterministic)


@pytest.fixture(params=MAIN)
def backend(request):
    return build(request.param)


@pytest.fixture(params=EVERY)
def typed_backend(request):
    """Each back end with each type of activations that it can run here."""
    return build(request.param)


@pytest.fixture(params=MAIN)
def deterministic_backend(request, ordered_dots):
    return build(request.param, deterministic=True)
