"""Gathers pages out of the pools, and scatters them back."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from radixserve.engine.cache.blocks import BlockRange
from radixserve.engine.offload.tier import Page
from radixserve.engine.runner.transfer import upload


class PageMover:
    """On a GPU, only a gather or a scatter within the device runs between steps.

    The slow copies to and from the host have a stream of their own.
    """

    def __init__(self, pools: Sequence[Tensor]) -> None:
        self.pools = pools
        self._device = pools[0].device
        self._stream = torch.cuda.Stream(self._device) if pools[0].is_cuda else None

    def gather(self, ranges: Sequence[BlockRange]) -> Callable[[], Page]:
        """Copy the pages of ranges in one pool. The result waits until they are on the host."""
        ids = upload(np.array([page for blocks in ranges for page in blocks.ids]), self._device)
        staged = _as_words(self.pools[ranges[0].pool]).index_select(0, ids).view(torch.uint8)
        if self._stream is None:
            return staged.numpy
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            on_host = staged.to("cpu", non_blocking=True)
            staged.record_stream(self._stream)
            arrived = self._stream.record_event()

        def read() -> Page:
            arrived.synchronize()
            return on_host.numpy()

        return read

    def stage(self, pages: Sequence[Page]) -> Tensor:
        """Bring pages to the device, ready for `scatter`. This waits, so call it off the stepping thread."""
        staged = torch.from_numpy(np.stack(pages))
        if self._stream is None:
            return staged
        with torch.cuda.stream(self._stream):
            return staged.to(self._device)

    def scatter(self, blocks: BlockRange, staged: Tensor) -> None:
        ids = upload(np.array(blocks.ids), self._device)
        _as_words(self.pools[blocks.pool]).index_copy_(0, ids, _as_words(staged))
        if self._stream:
            staged.record_stream(torch.cuda.current_stream(self._device))


def _as_words(pages: Tensor) -> Tensor:
    """torch's indexing kernels move an element at a time."""
    return pages.view(torch.int64)
