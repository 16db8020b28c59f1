"""Which pools a model's layers need, and how large they are. The engine and `doctor` both size by this."""

from collections.abc import Sequence

from radixserve.engine.cache.kinds import CacheSpec
from radixserve.engine.scheduler.draft_tree import MAX_DRAFT_TOKENS
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import AttentionSpec, Backend, KVDtype, MixerSpec, PoolSpec, RecurrentSpec

_EXTRA_STATES = 8  # that have room beside the tokens asked for. Further ones take the room of tokens
_DRAFT_BYTES = 2**28  # the most that the inputs of a step's drafts take, for the recurrent layers to replay


class KVLayout:
    """The order of the pools is part of the disk cache's format.

    Recurrent states come last. Each lies in a slab of `slab_pages` of the first pool's pages.
    """

    def __init__(
        self,
        backend: Backend,
        layers: Sequence[MixerSpec],
        kv_dtype: KVDtype,
        settings: Settings,
        context_length: int,
        num_shared_layers: int | None = None,
    ) -> None:
        """Under tensor parallelism, the slabs are sized by the first layers, which every rank has."""
        kept = [_kind_of(layer) if isinstance(layer, AttentionSpec) else layer for layer in layers]
        recurrent = list({each for each in kept if isinstance(each, RecurrentSpec)})
        kinds = [each for each in dict.fromkeys(kept) if isinstance(each, CacheSpec)]
        if not kinds:
            raise StartupError("unsupported model: it has no attention layer")
        self.kinds = sorted(kinds, key=lambda kind: kind.window or 0)  # full attention first
        # For each layer: its pool, and its place among that pool's layers.
        order = [*self.kinds, *recurrent]
        self.places = [(order.index(kind), kept[:index].count(kind)) for index, kind in enumerate(kept)]

        def pool_spec(kind: CacheSpec, count: int) -> PoolSpec:
            return PoolSpec(
                count, kind.num_kv_heads, kind.head_dim, settings.page_size, kv_dtype, kind.latent
            )

        self.pool_specs = [pool_spec(kind, kept.count(kind)) for kind in self.kinds]
        self.page_bytes = [backend.page_bytes(spec) for spec in self.pool_specs]
        self.state_spec = recurrent[0].pool_spec(kept.count(recurrent[0])) if recurrent else None
        self.state_bytes = self.slab_pages = self.draft_bytes = self.num_draft_rows = 0
        if self.state_spec:
            self.state_bytes, first = backend.page_bytes(self.state_spec), self.kinds[0]
            shared_bytes = backend.page_bytes(pool_spec(first, kept[:num_shared_layers].count(first)))
            self.slab_pages = -(-self.state_bytes // shared_bytes)
            self.draft_bytes = backend.draft_bytes(self.state_spec)
            self.num_draft_rows = min(MAX_DRAFT_TOKENS, _DRAFT_BYTES // self.draft_bytes)
        self._page_size, self._num_slots = settings.page_size, settings.max_running
        self._context_length = context_length

    def page_counts(self, num_tokens: int) -> list[int]:
        """For each pool of KV, when the first one holds `num_tokens`."""
        others = (k.useful_tokens(num_tokens, self._num_slots, self._context_length) for k in self.kinds[1:])
        counts = [-(-count // self._page_size) for count in (num_tokens, *others)]
        if self.slab_pages:
            counts[0] = (-(-counts[0] // self.slab_pages) + _EXTRA_STATES) * self.slab_pages
        return counts

    def capacity_tokens(self, page_counts: Sequence[int]) -> int:
        """Of the longest sequence that fits."""
        return min([page_counts[0] - _EXTRA_STATES * self.slab_pages, *page_counts[1:]]) * self._page_size

    def num_bytes(self, num_tokens: int) -> int:
        return self.count_bytes(self.page_counts(num_tokens))

    def count_bytes(self, page_counts: Sequence[int]) -> int:
        pairs = zip(page_counts, self.page_bytes, strict=True)
        return sum(count * size for count, size in pairs) + self.num_draft_rows * self.draft_bytes

    def tokens_within(self, budget_bytes: float) -> int:
        """About the most tokens that fit, up to a whole context and its checkpoints for every slot."""
        num_tokens = self._num_slots * (self._context_length + 4 * self.slab_pages * self._page_size)
        while num_tokens and self.num_bytes(num_tokens) > budget_bytes:
            num_tokens = num_tokens * 63 // 64
        return num_tokens


def _kind_of(layer: AttentionSpec) -> CacheSpec:
    return CacheSpec(layer.num_kv_heads, layer.head_dim, layer.window, layer.latent_dim > 0)
