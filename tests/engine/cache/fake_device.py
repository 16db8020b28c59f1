"""KV memory in which a token's KV is the whole history that it was computed from."""

from radixserve.engine.cache.kinds import CacheManager, SlidingWindowManager
from radixserve.engine.cache.kv_cache import KVCache


def make_cache(num_pages, windows=(None,), reuse=True):
    """A pool for each window, with pages of 4 tokens."""
    managers = [SlidingWindowManager(num_pages, 4, w) if w else CacheManager(num_pages, 4) for w in windows]
    return KVCache(managers, reuse)


class FakeDevice:
    def __init__(self, cache):
        self.cache, self.page_size = cache, cache.page_size
        self.pools = [[[None] * cache.page_size for _ in range(pool.num_pages)] for pool in cache.pools]

    def copy(self, copies):
        for pool, source, target in copies:
            self.pools[pool][target] = list(self.pools[pool][source])

    def write(self, entry, salt, tokens, start, only_locked=False):
        for memory, table in zip(self.pools, entry.tables, strict=True):
            first = max(start, len(table.unlocked) * self.page_size) if only_locked else start
            for position in range(first, len(tokens)):
                page, offset = divmod(position, self.page_size)
                memory[table.locked_page(page)][offset] = (salt, *tokens[: position + 1])

    def check(self, entry, salt, tokens, start):
        """All that the tokens from `start` on attend to is there, and is their own."""
        for memory, table, manager in zip(self.pools, entry.tables, self.cache.managers, strict=True):
            window = getattr(manager, "window", None)
            for position in range(max(0, start - window + 1) if window else 0, len(tokens)):
                page, offset = divmod(position, self.page_size)
                assert table.locked_page(page) is not None
                assert memory[table.locked_page(page)][offset] == (salt, *tokens[: position + 1])
