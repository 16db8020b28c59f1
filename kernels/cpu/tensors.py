"""Turn tensors into the raw pointers that kernels take."""

import ctypes
import mmap
import threading
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from radixserve.kernels.cpu.functions import round_up
from radixserve.kernels.cpu.memory import to_bytes
from radixserve.kernels.cpu.tiles import Rows
from radixserve.kernels.cpu.vector import LANES

_WORKSPACE_STEP = 2**20  # floats, which hold at least one whole huge page


def address(tensor: Tensor | None, dtype: torch.dtype) -> int:
    """The address of a tensor whose last dimension has no gaps, or 0 for none."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype:
        raise TypeError(f"expected a tensor of {dtype}, not {tensor.dtype}")
    if not tensor.is_contiguous() and tensor.stride(-1) != 1:
        raise ValueError(f"expected a tensor with a contiguous last dimension, not strides {tensor.stride()}")
    return tensor.data_ptr()


def rows_of(tensor: Tensor, size: int) -> Rows:
    """Contiguous float32 rows of `size`."""
    if tensor.shape[-1] != size:
        raise ValueError(f"expected rows of size {size}, not a tensor of shape {tuple(tensor.shape)}")
    return Rows(address(tensor, torch.float32), size)


def struct_array(structs: Iterable[Any]) -> tuple[Tensor, list[int]]:
    """The bytes of structs end to end, and the offset of each."""
    parts = list(map(to_bytes, structs))
    return torch.frombuffer(bytearray().join(parts), dtype=torch.uint8), [
        0,
        *accumulate(map(len, parts[:-1])),
    ]


def prefer_huge_pages(tensor: Tensor) -> None:
    """Ask for huge pages, if the system has them: streams then spend no time on address translation."""
    start = round_up(tensor.data_ptr(), mmap.PAGESIZE)
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


class Workspace(threading.local):
    """Memory for the length of one call. Each calling thread has its own, which grows as needed."""

    def __init__(self) -> None:
        self.floats = torch.empty(0, dtype=torch.float32)

    def reserve(self, *sizes: int) -> list[int]:
        """The addresses of separate buffers with room for these numbers of floats."""
        offsets, total = [], 0
        for size in sizes:
            offsets.append(total)
            total += round_up(size, LANES)
        if total > self.floats.numel():
            self.floats = torch.empty(round_up(total, _WORKSPACE_STEP), dtype=torch.float32)
            prefer_huge_pages(self.floats)  # or each row of a tile lies on a page of its own
        start = self.floats.data_ptr()
        return [start + 4 * offset for offset in offsets]
