import pytest
import torch

from tests.kernels.harness import TRITON_DEVICE

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from radixserve.kernels.triton.byte_pairs import add_values, dot_with_keys  # noqa: E402


@triton.jit
def select_rows(codes, as_keys, as_values, dtype: tl.constexpr):
    rows, columns, wide = tl.arange(0, 32)[:, None], tl.arange(0, 16)[None, :], tl.arange(0, 32)[None, :]
    words = tl.load(codes.to(tl.pointer_type(tl.int16)) + 16 * rows + columns)
    identity = (rows == wide).to(dtype)
    element: tl.constexpr = codes.dtype.element_ty
    tl.store(as_keys + rows + 32 * wide, dot_with_keys(identity, words, element))
    tl.store(
        as_values + 32 * rows + wide, add_values(tl.zeros([32, 32], tl.float32), identity, words, element)
    )


@pytest.mark.parametrize("dtype", ["float16", *["bfloat16"] * (TRITON_DEVICE.type == "cuda")])
@pytest.mark.parametrize("element", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_every_code_is_widened_exactly(element, dtype):
    if element != torch.int8 and TRITON_DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs sm_89")
    codes = torch.randperm(1024).to(torch.uint8).view(32, 32)
    codes[codes.view(element).float().isnan()] = 0
    codes = codes.view(element).to(TRITON_DEVICE)
    as_keys, as_values = torch.zeros(2, 32, 32, device=TRITON_DEVICE)
    select_rows[(1,)](codes, as_keys, as_values, getattr(tl, dtype))
    assert torch.equal(as_keys, codes.float())
    assert torch.equal(as_values, codes.float())
