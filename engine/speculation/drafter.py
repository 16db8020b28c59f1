"""What every speculative method provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from radixserve.engine.requests.choice import Choice
from radixserve.engine.scheduler.draft_tree import DraftTree
from radixserve.kernels.interface import AttentionSpec, Batch, LayerCache


@dataclass(frozen=True)
class Verified:
    """What a step did for a choice. Its new tokens are already appended, and may have ended it."""

    choice: Choice
    # The target's states at positions `start` onwards, up to the choice's last computed token: the final,
    # normalized one, then the input of each tapped layer. Only the last row unless the drafter asks for
    # all. None if it asks for none, or if the step left no such position.
    hidden: Tensor | None
    start: int
    draft: DraftTree
    predictions: Sequence[int]  # the target's token after each node of the draft


class Drafter(ABC):
    """Proposes tokens. A drafter can only make decoding slower or faster, never different."""

    max_nodes: int
    min_nodes = 1  # the smallest tree worth asking for
    hidden_states: Literal["none", "last", "all"] = "none"
    tapped_layers: tuple[int, ...] = ()
    # Attention layers of its own, which get room in the target's pages and so share its prefix cache. KV
    # at a position may depend on the next token: a cache hit then recomputes one token. `observe` may
    # write KV from `Verified.start` on, and `propose` from just before the root to `scratch_tokens` past it.
    mixer_specs: tuple[AttentionSpec, ...] = ()
    scratch_tokens = 0

    def bind(self, caches: Sequence[LayerCache]) -> None:  # noqa: B027
        """Receive the KV of `mixer_specs`. A choice's row of the block tables is its slot."""

    def reset(self, choices: Sequence[Choice]) -> None:  # noqa: B027
        """These choices have just been given their slots."""

    def observe(self, results: Sequence[Verified]) -> None:  # noqa: B027
        """Called after each step, whether or not it had drafts, but for those that `follow` is given."""

    def follow(self, hidden: Tensor, token_ids: Tensor, batch: Batch) -> None:  # noqa: B027
        """While no drafts are asked for: write its own KV for a pass in which every sequence decoded."""

    @abstractmethod
    def propose(self, choices: Sequence[Choice], max_nodes: int) -> list[DraftTree]:
        """A tree, perhaps empty, for each choice. All of a choice's tokens but the last are computed."""
