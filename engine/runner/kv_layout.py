"""Which pools a model's layers need, and how large they are. The engine and `doctor` both size by this."""

from collections.abc import Sequence

from radixserve.engine.cache.kinds import CacheSpec
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import AttentionSpec, Backend, KVDtype, PoolSpec


class KVLayout:
    """The order of the pools is part of the disk cache's format."""

    def __init__(
        self,
        backend: Backend,
        layers: Sequence[AttentionSpec],
        kv_dtype: KVDtype,
        settings: Settings,
        context_length: int,
    ) -> None:
        kept = [CacheSpec(layer.num_kv_heads, layer.head_dim, layer.window) for layer in layers]
        self.kinds = sorted(dict.fromkeys(kept), key=lambda kind: kind.window or 0)  # full attention first
        # For each layer: its pool, and its place among that pool's layers.
        self.places = [(self.kinds.index(kind), kept[:index].count(kind)) for index, kind in enumerate(kept)]
        self.pool_specs = [
            PoolSpec(kept.count(kind), kind.num_kv_heads, kind.head_dim, settings.page_size, kv_dtype)
            for kind in self.kinds
        ]
        self.page_bytes = [backend.page_bytes(spec) for spec in self.pool_specs]
        self._page_size, self._num_slots = settings.page_size, settings.max_running
        self._context_length = context_length

    def page_counts(self, num_tokens: int) -> list[int]:
        """For each pool, when the first one holds `num_tokens`."""
        others = (k.useful_tokens(num_tokens, self._num_slots, self._context_length) for k in self.kinds[1:])
        return [-(-count // self._page_size) for count in (num_tokens, *others)]

    def num_bytes(self, num_tokens: int) -> int:
        return sum(
            count * size for count, size in zip(self.page_counts(num_tokens), self.page_bytes, strict=True)
        )

    def tokens_within(self, budget_bytes: float) -> int:
        """About the most tokens that fit, up to a whole context for every slot."""
        num_tokens = self._num_slots * self._context_length
        while num_tokens and self.num_bytes(num_tokens) > budget_bytes:
            num_tokens = num_tokens * 63 // 64
        return num_tokens
