"""Gathers pages out of the pools, and scatters them back."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixserve.engine.cache.blocks import BlockRange
from radixserve.kernels.transfer import upload

Page = NDArray[np.uint8]  # or several, a row each


class PageMover:
    """On a GPU, only a gather or a scatter within the device runs between steps.

    The slow copies to and from the host have a stream each.
    """

    def __init__(self, pools: Sequence[Tensor]) -> None:
        self.pools = self._local_pools = pools
        self._device = pools[0].device
        self._to_host = torch.cuda.Stream(self._device) if pools[0].is_cuda else None
        self._to_device = torch.cuda.Stream(self._device) if pools[0].is_cuda else None

    def gather(self, ranges: Sequence[BlockRange]) -> Callable[[], Page]:
        """Copy the pages of ranges in one pool. The result waits until they are on the host."""
        staged = self.read_pages(ranges[0].pool, [page for blocks in ranges for page in blocks.ids])
        if self._to_host is None:
            return staged.numpy
        self._to_host.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.device(self._device), torch.cuda.stream(self._to_host):
            on_host = staged.to("cpu", non_blocking=True)
            staged.record_stream(self._to_host)
            arrived = self._to_host.record_event()

        def read() -> Page:
            arrived.synchronize()
            return on_host.numpy()

        return read

    def stage(self, pages: Sequence[Page]) -> Tensor:
        """Bring pages to the device, ready for `scatter`. This waits, so call it off the stepping thread."""
        if self._to_device is None:
            return torch.from_numpy(np.stack(pages))
        # A new thread starts on GPU 0, and would claim memory there on leaving the stream.
        with torch.cuda.device(self._device), torch.cuda.stream(self._to_device):
            pinned = torch.empty((len(pages), *pages[0].shape), dtype=torch.uint8, pin_memory=True)
            np.stack(pages, out=pinned.numpy())
            return pinned.to(self._device)

    def scatter(self, blocks: BlockRange, staged: Tensor) -> None:
        self.write_pages(blocks.pool, blocks.ids, staged)
        if staged.is_cuda:
            staged.record_stream(torch.cuda.current_stream(self._device))

    def read_pages(self, pool: int, ids: Sequence[int]) -> Tensor:
        """A copy of the pages, on the device."""
        indices = upload(np.array(ids, np.int64), self._device)
        return _as_words(self._local_pools[pool]).index_select(0, indices).view(torch.uint8)

    def write_pages(self, pool: int, ids: Sequence[int], pages: Tensor) -> None:
        indices = upload(np.array(ids, np.int64), self._device)
        _as_words(self._local_pools[pool]).index_copy_(0, indices, _as_words(pages))


def _as_words(pages: Tensor) -> Tensor:
    """torch's indexing kernels move an element at a time."""
    return pages.view(torch.int64)
