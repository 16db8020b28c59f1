"""The conformance tests run on every back end, and reach it only through the interface."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.harness import TRITON_DEVICE

TRITON_DTYPES = ["float32", "float16", *(["bfloat16"] if TRITON_DEVICE.type == "cuda" else [])]
# The interpreter is slow, so most cases run in one type: on a GPU, the one that models use.
MAIN = ["cpu", "triton-bfloat16" if TRITON_DEVICE.type == "cuda" else "triton-float32"]
EVERY = ["cpu", *(f"triton-{dtype}" for dtype in TRITON_DTYPES)]


def build(name, deterministic=False):
    if name == "cpu":
        from radixserve.kernels.cpu.backend import CpuBackend

        return CpuBackend()

    pytest.importorskip("triton")
    from radixserve.kernels.triton.backend import TritonBackend

    return TritonBackend(TRITON_DEVICE, getattr(torch, name.removeprefix("triton-")), deterministic)


def dot_in_order(_builder, left, right, sums, *_precision):
    """Treat every row alike, as a GPU does. The interpreter calls BLAS, whose order varies by row."""
    terms = left.data.astype("float32").T[:, :, None] * right.data.astype("float32")[:, None, :]
    return type(sums)(sums.data + terms.sum(0), sums.dtype)


@pytest.fixture(params=MAIN)
def backend(request):
    return build(request.param)


@pytest.fixture(params=EVERY)
def typed_backend(request):
    """Each back end with each type of activations that it can run here."""
    return build(request.param)


@pytest.fixture(params=MAIN)
def deterministic_backend(request, monkeypatch):
    if request.param != "cpu" and TRITON_DEVICE.type == "cpu":
        interpreter = pytest.importorskip("triton.runtime.interpreter")
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot_in_order)
    return build(request.param, deterministic=True)


@pytest.fixture(autouse=True)
def _skip_unused_overflow_checks(request, monkeypatch):
    """Outside debug mode the interpreter computes them, for a third of its time, and then ignores them."""
    if "triton-" in request.node.name and TRITON_DEVICE.type == "cpu":
        builder = pytest.importorskip("triton.runtime.interpreter").interpreter_builder
        monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
