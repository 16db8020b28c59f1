"""The parts of /stats."""

from collections.abc import Sequence
from typing import Any

from radixserve.engine.cache.checkpoints import CheckpointCache
from radixserve.engine.cache.kv_cache import KVCache
from radixserve.engine.kv_transfer.tier import BaseTier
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
            "window": kind.window,
            "total_pages": pool.num_pages,
            "free_pages": pool.num_free,
            "cached_pages": pool.num_cached,
            "page_bytes": stored.pages.shape[1],
        }
        for pool, stored, kind in zip(cache.pools, store.pools, store.layout.kinds, strict=False)
    ]
    totals = {key: sum(pool[key] for pool in pools) for key in ("total_pages", "free_pages", "cached_pages")}
    stats = {**totals, "page_size": cache.page_size, "page_bytes": pools[0]["page_bytes"], "pools": pools}
    if isinstance(cache, CheckpointCache):  # its states are among the first pool's pages
        stats |= {"state_pages": cache.state_pages, "checkpoints": cache.num_checkpoints}
    return stats


def tier_stats(
    cache: KVCache, kv: dict[str, Any], tiers: Sequence[BaseTier], cached_tokens: int
) -> dict[str, Any]:
    """Hits and evictions are in pages. A restored page is a hit in its tier, and then on the device."""
    device = {
        "enabled": cache.reuse_prefixes,
        "bytes": sum((pool["total_pages"] - pool["free_pages"]) * pool["page_bytes"] for pool in kv["pools"]),
        "capacity_bytes": sum(pool["total_pages"] * pool["page_bytes"] for pool in kv["pools"]),
        "hits": cached_tokens // cache.page_size,
        "evictions": cache.index.num_evictions,
    }
    return {"device": device, **{tier.name: tier.stats() for tier in tiers}}
