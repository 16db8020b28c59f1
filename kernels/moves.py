"""Moves single tokens' KV within a pool, for any page layout."""

from collections.abc import Sequence

from torch import Tensor

from radixserve.kernels.interface import KVPool

RUN = 16  # every layout keeps at least this many of a page's tokens together


def move_between(
    views: Sequence[Tensor], pool: KVPool, slots: Tensor, sources: Tensor, targets: Tensor
) -> None:
    """`views` cover a pool's bytes, each as [page, run of tokens, token, ...]."""

    def place(indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        within = indices % pool.spec.page_size
        return pool.block_tables[slots, indices // pool.spec.page_size], within // RUN, within % RUN

    source, target = place(sources), place(targets)
    for view in views:
        view[target] = view[source]
