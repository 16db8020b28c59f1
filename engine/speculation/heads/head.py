"""What the trained drafters share."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cache, partial
from typing import Literal

import torch
from torch import Tensor

from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.graphs import Capture, GraphCache
from radixserve.engine.scheduler.batch import kv_bucket
from radixserve.engine.scheduler.draft_tree import NO_DRAFT, DraftTree
from radixserve.engine.speculation.drafter import Drafter, Verified
from radixserve.engine.speculation.heads.tree import Expand, TreeShape
from radixserve.kernels.transfer import Download, upload_indices

_Size = tuple[int, int, int]  # of a draft: its trees, their nodes, and a bound on the length of their KV


class Head(Drafter):
    """Drafts from the state that the target had when it gave a choice's last token.

    All of a draft's levels run as one graph, and the host reads its candidates once.
    """

    hidden_states: Literal["none", "last", "all"] = "last"

    def __init__(self, shape: TreeShape, max_nodes: int | None, device: torch.device) -> None:
        self._device, self._plan = device, cache(partial(shape.plan, device=device))
        self._latest: dict[Choice, Verified] = {}
        self.max_nodes = max_nodes or (min(len(shape.paths), 63) if shape.paths else 15)
        self.graphs: GraphCache[_Size, tuple[Tensor, ...]] | None = None

    def use_graphs(self, capture: Capture | None) -> None:
        self.graphs = GraphCache(self._search, capture) if capture else None

    def observe(self, results: Sequence[Verified]) -> None:
        self._latest = {result.choice: result for result in results}

    def propose(self, choices: Sequence[Choice], max_nodes: int) -> list[DraftTree]:
        # A choice that has just come back from a preemption has no state until its next step.
        ready = [choice for choice in choices if self._has_state(choice)]
        if not ready:
            return [NO_DRAFT] * len(choices)
        roots = [(choice.token_ids[-1], len(choice.token_ids) - 1, choice.slot) for choice in ready]
        size = len(ready), max_nodes, kv_bucket(max(root[1] for root in roots) + max_nodes)
        inputs = self._root_states(ready), upload_indices(list(zip(*roots, strict=True)), self._device)
        found = Download(*(self._search if self.graphs is None else self.graphs.run)(size, *inputs)).read()
        drafts = dict(
            zip(ready, map(partial(self._plan(max_nodes).read, max_nodes=max_nodes), *found), strict=True)
        )
        return [drafts.get(choice, NO_DRAFT) for choice in choices]

    @abstractmethod
    def _start(self, states: Tensor, positions: Tensor, slots: Tensor, max_kv_len: int) -> Expand:
        """Begin a draft at each root. Only the device may read the tensors."""

    def _search(self, size: _Size, states: Tensor, roots: Tensor) -> tuple[Tensor, ...]:
        token_ids, positions, slots = roots.unbind()
        return self._plan(size[1]).run(token_ids, self._start(states, positions, slots, size[2]))

    def _has_state(self, choice: Choice) -> bool:
        result = self._latest.get(choice)
        if result is None or result.hidden is None:
            return False
        return result.start + len(result.hidden) == len(choice.token_ids) - 1

    def _root_states(self, choices: Sequence[Choice]) -> Tensor:
        states = (self._latest[choice].hidden for choice in choices)
        return torch.stack([each[-1] for each in states if each is not None])
