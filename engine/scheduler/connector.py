"""The one way by which KV leaves the pools for host memory, disk or another replica, and comes back."""

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.cache.hash_index import BlockListener
from radixserve.engine.cache.kv_cache import KVCache
from radixserve.engine.scheduler.sequence import Sequence


class KVConnector(BlockListener):
    """As it stands it keeps nothing, which suits pools with no tier below them."""

    def is_loading(self, sequence: Sequence, entry: CacheEntry) -> bool:
        """Whether more of a sequence's prefix than its entry has is on its way. Asking sets that off."""
        return False

    def finish_loads(self, cache: KVCache) -> bool:
        """Between steps, put what has arrived into the cache. False if a fault may have spoilt pages."""
        return True

    def record_used(self, entry: CacheEntry) -> None:
        """A sequence has ended with these blocks."""

    def abandon_step(self) -> None:
        """The blocks that the step under way completed may be half written, and must not be saved."""

    def stop_saving_completed(self) -> None:
        """From now on, a part of every page stays unwritten."""

    def save(self) -> None:
        """Copy out the blocks that have been recorded. Call it before any KV is next written."""
