"""What the scheduler knows about one choice of a request."""

from dataclasses import dataclass, field
from typing import Self, TypeVar

from radixserve.engine.cache.block_table import CacheEntry

# For how many tries a sequence that finds no room lets other tenants go by.
PATIENCE = 128


@dataclass(eq=False)
class Sequence:
    """Known tokens and computed tokens: each step narrows the gap, and a closed gap yields a token."""

    token_ids: list[int]  # the prompt, then the reply
    max_length: int
    salt: int = 0
    tenant: str = ""
    priority: int = 0  # within a tenant, a lower one goes first
    num_prompt_tokens: int = field(init=False)
    num_computed_tokens: int = 0
    num_pending_tokens: int = 0  # sampled on the device, but not yet read
    num_cached_tokens: int | None = None  # of the prompt, when first admitted
    # While the prompt's logprobs are wanted: how many of its positions have been scored. The rest must be
    # computed even if their KV is cached.
    num_scored_tokens: int | None = None
    forks: list[Self] = field(default_factory=list)  # choices that start once this prompt is computed
    has_slow_inputs: bool = False  # whether `is_ready` can be false
    failure: str | None = None  # why its inputs will never be ready
    patience: int = PATIENCE  # at 0, nobody with a larger share is admitted before it
    slot: int = -1
    cache_entry: CacheEntry | None = None  # set while running

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_pending_tokens

    @property
    def num_reusable_tokens(self) -> int:
        """How much may come from the cache. The last token never does: sampling needs its logits."""
        return len(self.token_ids) - 1 if self.num_scored_tokens is None else self.num_scored_tokens

    def is_ready(self, num_cached: int) -> bool:
        """Whether the inputs past the cached tokens are at hand. Asking sets off any work that they need."""
        return True

    def cache_keys(self, start: int, stop: int) -> list[int]:
        return self.token_ids[start:stop]


S = TypeVar("S", bound=Sequence)
