"""What the scheduler knows about one choice of a request."""

from dataclasses import dataclass, field
from typing import Self, TypeVar

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.scheduler.status import TRANSITIONS, SequenceStatus
from radixserve.engine.scheduler.token_layout import TokenLayout

# For how many tries a sequence that finds no room lets other tenants go by.
MAX_SKIPS = 128


@dataclass(eq=False, slots=True)
class Sequence:
    """Known tokens and computed tokens: each step narrows the gap, and a closed gap yields a token."""

    token_ids: list[int]  # the prompt, then the reply
    max_length: int
    salt: int = 0
    tenant: str = ""
    priority: int = 0  # within a tenant, a lower one goes first
    status: SequenceStatus = SequenceStatus.NEW
    num_prompt_tokens: int = field(init=False)
    num_computed_tokens: int = 0
    num_pending_tokens: int = 0  # sampled on the device, but not yet read
    num_cached_tokens: int | None = None  # of the prompt, when first admitted
    admission_time: float | None = None  # the first
    # While the prompt's logprobs are wanted: how many of its positions have been scored. The rest must be
    # computed even if their KV is cached.
    num_scored_tokens: int | None = None
    forks: list[Self] = field(default_factory=list)  # choices that start once this prompt is computed
    # Where other prompts are likely to branch off, for a recurrent state to have checkpoints there.
    boundaries: tuple[int, ...] = ()
    layout: TokenLayout | None = None
    is_whole: bool = False  # whether it is computed in one chunk, and nothing of it comes from the cache
    has_slow_inputs: bool = False  # whether `is_ready` can be false
    has_adapter: bool = False
    failure: str | None = None  # why it can't go on
    skips_left: int = MAX_SKIPS  # at 0, nobody with a larger share is admitted before it
    held_slot: int | None = None
    cache_entry: CacheEntry | None = None  # set while running

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)

    def move_to(self, status: SequenceStatus) -> None:
        if status not in TRANSITIONS[self.status]:
            raise RuntimeError(f"a sequence can't go from {self.status.name} to {status.name}")
        self.status = status

    @property
    def is_queued(self) -> bool:
        return self.status in (SequenceStatus.WAITING, SequenceStatus.PREEMPTED)

    @property
    def slot(self) -> int:
        """Its row of the block tables and of the sampling settings."""
        if self.held_slot is None:
            raise RuntimeError(f"a sequence that is {self.status.name} has no slot")
        return self.held_slot

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_pending_tokens

    @property
    def num_reusable_tokens(self) -> int:
        """How much may come from the cache. The last token never does: sampling needs its logits."""
        if self.is_whole:
            return 0
        return len(self.token_ids) - 1 if self.num_scored_tokens is None else self.num_scored_tokens

    def is_ready(self, num_cached: int) -> bool:
        """Whether the inputs past the cached tokens are at hand. Asking sets off any work that they need."""
        return True

    def acquire_adapter(self) -> bool:
        """Whether any adapter that it has is on the device for this step. Asking sets off its loading."""
        return True

    def adapter_slots(self, start: int, stop: int) -> list[int]:
        """As `Batch.adapters` has them, for these positions."""
        return [-1] * (stop - start)

    def cache_keys(self, start: int, stop: int) -> list[int]:
        return self.token_ids[start:stop]


S = TypeVar("S", bound=Sequence)
