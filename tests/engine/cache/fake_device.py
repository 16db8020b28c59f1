"""KV memory in which a token's KV is the whole history that it was computed from."""

from radixserve.engine.cache.block_table import DROPPED


class FakeDevice:
    def __init__(self, cache):
        self.cache, self.page_size = cache, cache.page_size
        self.pools = [[[None] * cache.page_size for _ in range(pool.num_pages)] for pool in cache.pools]

    def copy(self, copies):
        for pool, source, target in copies:
            self.pools[pool][target] = list(self.pools[pool][source])

    def write(self, entry, salt, tokens, start):
        for memory, table in zip(self.pools, entry.tables, strict=True):
            for position in range(start, len(tokens)):
                page, offset = divmod(position, self.page_size)
                memory[table.pages[page]][offset] = (salt, *tokens[: position + 1])

    def check(self, entry, salt, tokens, start):
        """All that the tokens from `start` on attend to is there, and is their own."""
        for memory, table in zip(self.pools, entry.tables, strict=True):
            window = table.pool.window
            for position in range(max(0, start - window + 1) if window else 0, len(tokens)):
                page, offset = divmod(position, self.page_size)
                assert table.pages[page] != DROPPED
                assert memory[table.pages[page]][offset] == (salt, *tokens[: position + 1])
