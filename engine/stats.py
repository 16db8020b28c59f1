"""The parts of /stats."""

from typing import Any

from radixserve.engine.cache.kv_cache import KVCache
from radixserve.engine.runner.kv_store import KVStore

USAGE_TOTALS = (
    "prompt_tokens",
    "cached_tokens",
    "completion_tokens",
    "accepted_draft_tokens",
    "rejected_draft_tokens",
)
TOTALS = ("steps", "computed_tokens", "requests", *USAGE_TOTALS)


def kv_stats(cache: KVCache, store: KVStore) -> dict[str, Any]:
    """Page counts over all pools, and for each."""
    pools: list[dict[str, Any]] = [
        {
            "window": window,
            "total_pages": pool.num_pages,
            "free_pages": len(pool.free),
            "cached_pages": pool.num_cached,
            "page_bytes": stored.pages.shape[1],
        }
        for pool, stored, window in zip(cache.pools, store.pools, store.windows, strict=True)
    ]
    totals = {key: sum(pool[key] for pool in pools) for key in ("total_pages", "free_pages", "cached_pages")}
    return {**totals, "page_size": cache.page_size, "page_bytes": pools[0]["page_bytes"], "pools": pools}
