"""Grows draft trees a level at a time, for every kind of head."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from radixserve.engine.scheduler.draft_tree import ROOT, DraftTree
from radixserve.engine.speculation.heads.checkpoint import HeadCheckpoint
from radixserve.engine.speculation.heads.layers import Guesses

Ranks = tuple[int, ...]  # a path: at each level, which of the head's guesses it takes

_BEAM_WIDTH = 8
# A node is expanded only if a child this sure of itself would get into the tree.
_HOPED_CONFIDENCE = 0.6


@dataclass(eq=False, slots=True)
class Node:
    tree: int
    parent: "Node | None"
    parent_row: int  # the parent's place in the level that was expanded last
    token_id: int
    ranks: Ranks
    score: float  # never above its parent's


# Gives the likeliest few tokens after each node of a level. Nodes come in order of tree.
Expand = Callable[[Sequence[Node], int], Sequence[Guesses]]


@dataclass(frozen=True)
class TreeShape:
    """A dynamic tree keeps the likeliest paths. A static one has `paths`, each with a fixed score."""

    max_depth: int
    paths: Mapping[Ranks, float] | None = None

    @classmethod
    def read(cls, checkpoint: HeadCheckpoint, key: str, max_depth: int) -> "TreeShape":
        listed = checkpoint.config.get(key)
        if listed is None:
            return cls(max_depth)
        if not listed or not isinstance(listed, list) or not all(map(_is_path, listed)):
            checkpoint.refuse(f"its {key} must list paths, such as [[0], [1], [0, 0]]")
        # Where only part of the tree is wanted: a first guess is right about half the time, a second a sixth.
        paths = {tuple(path): prod(0.5 / (1 + rank) ** 1.6 for rank in path) for path in listed}
        for path in paths:
            if len(path) > max_depth:
                checkpoint.refuse(f"its {key} has {list(path)}, but it drafts {max_depth} tokens ahead")
            if len(path) > 1 and path[:-1] not in paths:
                checkpoint.refuse(f"its {key} has {list(path)}, but not {list(path[:-1])}")
        return cls(max_depth, paths)

    def grow(self, root_ids: Sequence[int], max_nodes: int, expand: Expand) -> list[DraftTree]:
        """A beam search from each root. Apart from the roots, a tree expands at most `max_nodes` nodes."""
        paths = self.paths and dict(sorted(self.paths.items(), key=lambda item: -item[1])[:max_nodes])
        count = 1 + max(map(max, paths)) if paths else min(max_nodes, _BEAM_WIDTH)
        trees: list[list[Node]] = [[] for _ in root_ids]
        num_expanded = [0] * len(root_ids)
        level = [Node(tree, None, tree, token_id, (), 1.0) for tree, token_id in enumerate(root_ids)]
        for depth in range(1, self.max_depth + 1):
            if not level:
                break
            for row, (parent, guesses) in enumerate(zip(level, expand(level, count), strict=True)):
                for rank, (token_id, probability) in enumerate(guesses):
                    ranks = (*parent.ranks, rank)
                    score = paths.get(ranks, 0.0) if paths else parent.score * probability
                    if score > 0:  # which a NaN is not
                        trees[parent.tree].append(Node(parent.tree, parent, row, token_id, ranks, score))
            level = []
            for tree, nodes in enumerate(trees):
                nodes.sort(key=lambda node: -node.score)  # stable, so a parent stays before its equals
                del nodes[max_nodes:]
                beam = _beam(nodes, depth, max_nodes, paths)[: max_nodes - num_expanded[tree]]
                num_expanded[tree] += len(beam)
                level += beam
        return [_to_draft(nodes) for nodes in trees]


def _beam(
    nodes: Sequence[Node], depth: int, max_nodes: int, paths: Mapping[Ranks, float] | None
) -> list[Node]:
    leaves = [node for node in nodes if len(node.ranks) == depth]
    if paths:
        inner = {path[:-1] for path in paths}
        return [node for node in leaves if node.ranks in inner]
    bar = nodes[-1].score if len(nodes) == max_nodes else 0.0
    return [node for node in leaves if node.score * _HOPED_CONFIDENCE > bar][:_BEAM_WIDTH]


def _to_draft(nodes: Sequence[Node]) -> DraftTree:
    indices: dict[Node | None, int] = {node: index for index, node in enumerate(nodes)}
    return DraftTree([node.token_id for node in nodes], [indices.get(node.parent, ROOT) for node in nodes])


def _is_path(path: object) -> bool:
    return isinstance(path, list) and path != [] and all(type(r) is int and 0 <= r < 64 for r in path)
