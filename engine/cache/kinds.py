"""The kinds of cache that a layer can keep. Each has a spec, which sizes it, and a manager, which runs it."""

from dataclasses import dataclass

from radixserve.engine.cache.block_table import BlockTable
from radixserve.engine.cache.page_pool import PagePool, SlabPool

# A sequence may roll back this far (after a jump, or a rejected draft), and must find its window intact.
_ROLLBACK_MARGIN = 64


class CacheManager:
    """The pages of one kind. As it stands it manages full attention, which needs every earlier token."""

    def __init__(self, num_pages: int, page_size: int, slab_pages: int = 0) -> None:
        """With `slab_pages`, the pool also holds recurrent states, which take that many pages each."""
        self.pool = SlabPool(num_pages, slab_pages) if slab_pages else PagePool(num_pages)
        self.page_size = page_size

    def first_needed(self, length: int) -> int:
        """The first page that a sequence of `length` tokens needs in order to go on. The rest may go."""
        return 0

    def resumable_length(self, table: BlockTable, length: int) -> int:
        """`length` if the table has the pages to go on from there, or else a shorter one to try."""
        return length


class SlidingWindowManager(CacheManager):
    def __init__(self, num_pages: int, page_size: int, window: int, slab_pages: int = 0) -> None:
        super().__init__(num_pages, page_size, slab_pages)
        self.window = window

    def first_needed(self, length: int) -> int:
        return max(0, length - self.window + 1) // self.page_size

    def resumable_length(self, table: BlockTable, length: int) -> int:
        pages, first = table.pages, self.first_needed(length)
        if None not in pages[first : -(-length // self.page_size)]:
            return length
        gap = pages.index(None, first)
        while gap and pages[gap - 1] is None:
            gap -= 1
        return gap * self.page_size


@dataclass(frozen=True)
class CacheSpec:
    """Keys and values for each token. Layers with equal specs share a pool of pages."""

    num_kv_heads: int
    head_dim: int
    window: int | None = None
    latent: bool = False

    def useful_tokens(self, num_tokens: int, num_slots: int, context_length: int) -> int:
        """How many tokens are worth room here, beside a first pool that holds `num_tokens`."""
        if self.window is None:
            return num_tokens
        return min(num_tokens, max(context_length, num_slots * self.window))  # a prompt comes in whole

    def new_manager(self, num_pages: int, page_size: int, slab_pages: int = 0) -> CacheManager:
        if self.window is None:
            return CacheManager(num_pages, page_size, slab_pages)
        return SlidingWindowManager(num_pages, page_size, self.window + _ROLLBACK_MARGIN, slab_pages)
