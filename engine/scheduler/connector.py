"""The one way by which KV leaves the pools for host memory, disk or another replica, and comes back."""

from radixserve.engine.cache.hash_index import BlockListener
from radixserve.engine.scheduler.sequence import Sequence


class KVConnector(BlockListener):
    """As it stands it keeps nothing, which suits pools with no tier below them."""

    def is_loading(self, sequence: Sequence, num_cached: int) -> bool:
        """Whether more of a sequence's prefix than the pools have is on its way. Asking sets that off."""
        return False

    def save(self) -> None:
        """Copy out the blocks that have been recorded. Call it before any KV is next written."""
