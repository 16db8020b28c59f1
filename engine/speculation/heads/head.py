"""What the trained drafters share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from radixserve.engine.requests.choice import Choice
from radixserve.engine.scheduler.draft_tree import NO_DRAFT, DraftTree
from radixserve.engine.speculation.drafter import Drafter, Verified
from radixserve.engine.speculation.heads.tree import Expand, TreeShape


class Head(Drafter):
    """Drafts from the state that the target had when it gave a choice's last token."""

    hidden_states: Literal["none", "last", "all"] = "last"

    def __init__(self, shape: TreeShape, max_nodes: int | None) -> None:
        self._shape = shape
        self._latest: dict[Choice, Verified] = {}
        self.max_nodes = max_nodes or (min(len(shape.paths), 63) if shape.paths else 15)

    def observe(self, results: Sequence[Verified]) -> None:
        self._latest = {result.choice: result for result in results}

    def propose(self, choices: Sequence[Choice], max_nodes: int) -> list[DraftTree]:
        # A choice that has just come back from a preemption has no state until its next step.
        ready = [choice for choice in choices if self._has_state(choice)]
        if not ready:
            return [NO_DRAFT] * len(choices)
        trees = self._shape.grow([choice.token_ids[-1] for choice in ready], max_nodes, self._start(ready))
        drafts = dict(zip(ready, trees, strict=True))
        return [drafts.get(choice, NO_DRAFT) for choice in choices]

    @abstractmethod
    def _start(self, choices: Sequence[Choice]) -> Expand:
        """Begin a draft for each choice."""

    def _has_state(self, choice: Choice) -> bool:
        result = self._latest.get(choice)
        if result is None or result.hidden is None:
            return False
        return result.start + len(result.hidden) == len(choice.token_ids) - 1

    def _last_states(self, choices: Sequence[Choice]) -> Tensor:
        states = (self._latest[choice].hidden for choice in choices)
        return torch.stack([each[-1] for each in states if each is not None])
