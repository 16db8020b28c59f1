"""Tokens that a drafter expects to come next."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

ROOT = -1
MAX_DRAFT_TOKENS = 1024  # in a step. More never pay, and their logits would take gigabytes


@dataclass(frozen=True)
class DraftTree:
    """Nodes that hang from a sequence's last token, the root.

    A parent comes before its children, and likelier nodes come first. The last `num_probes` nodes are
    computed only for what the model predicts after them, and are never accepted.
    """

    token_ids: Sequence[int] = ()
    parents: Sequence[int] = ()
    num_probes: int = 0

    @classmethod
    def chain(cls, token_ids: Sequence[int]) -> "DraftTree":
        return cls(token_ids, range(ROOT, len(token_ids) - 1))

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def num_candidates(self) -> int:
        return len(self) - self.num_probes

    @property
    def is_chain(self) -> bool:
        return all(parent == node - 1 for node, parent in enumerate(self.parents))

    @cached_property
    def paths(self) -> list[list[int]]:
        """For each node, the nodes from just below the root down to itself."""
        paths: list[list[int]] = []
        for node, parent in enumerate(self.parents):
            paths.append([node] if parent == ROOT else [*paths[parent], node])
        return paths

    def find_child(self, parent: int, token_id: int) -> int | None:
        for node in range(parent + 1, self.num_candidates):
            if self.parents[node] == parent and self.token_ids[node] == token_id:
                return node
        return None


NO_DRAFT = DraftTree()
