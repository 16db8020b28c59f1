"""Grows draft trees on the device, for every kind of head: a beam search whose sizes are fixed beforehand."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from radixserve.engine.scheduler.draft_tree import ROOT, DraftTree
from radixserve.engine.speculation.heads.checkpoint import HeadCheckpoint
from radixserve.engine.speculation.heads.layers import Guesses
from radixserve.kernels.transfer import upload

Ranks = tuple[int, ...]  # a path: at each level, which of the head's guesses it takes

_MAX_BEAM_WIDTH = 8


class Level(NamedTuple):
    """The nodes that are expanded together: `width` of each tree, in order of tree."""

    depth: int
    width: int
    token_ids: Tensor
    parents: Tensor | None  # rows of the level before. None while each tree is a chain

    def repeat(self, rows: Tensor) -> Tensor:
        """From a row for each tree to one for each node."""
        return rows if self.width == 1 else rows.repeat_interleave(self.width, 0)

    def inherit(self, rows: Tensor) -> Tensor:
        """From the rows of the level before."""
        return rows if self.parents is None else rows.index_select(0, self.parents)


Expand = Callable[[Level, int], Guesses]  # gives so many of the likeliest tokens after each node


@dataclass(frozen=True)
class BeamSearch:
    """Each node of a level has `count` candidates, and the best of a level's candidates form the next."""

    count: int
    widths: list[int]  # of each level, the roots' first
    fixed: list[tuple[Tensor, Tensor]] | None = None  # each level's scores, and which candidates go on

    def run(self, root_ids: Tensor, expand: Expand) -> tuple[Tensor, ...]:
        """For each tree, its candidates' token ids and scores, and which of a level's went on to the next."""
        num_trees, level = len(root_ids), Level(0, 1, root_ids, None)
        token_ids, scores, picks = [], [], [root_ids.new_zeros(num_trees, 1, dtype=torch.int64)]
        parent_scores = None
        for depth, width in enumerate([*self.widths[1:], 0], 1):
            probabilities, guessed = expand(level, self.count)
            if self.fixed:
                probabilities = self.fixed[depth - 1][0].repeat(num_trees)
            elif parent_scores is not None:
                probabilities = probabilities * parent_scores.reshape(-1, 1)
            token_ids.append(guessed.reshape(num_trees, -1))
            scores.append(probabilities.reshape(num_trees, -1))
            if not width:
                break
            if self.fixed:
                picked = self.fixed[depth - 1][1].expand(num_trees, -1)
            else:
                parent_scores, picked = scores[-1].topk(width)
            parents = None
            if max(self.widths) > 1:
                firsts = torch.arange(num_trees, device=root_ids.device)[:, None] * level.width
                parents = (picked // self.count + firsts).flatten()
            picks.append(picked)
            level = Level(depth, width, token_ids[-1].gather(1, picked).flatten().int(), parents)
        return tuple(torch.cat(each, 1) for each in (token_ids, scores, picks))

    @cached_property
    def _parent_starts(self) -> list[int]:
        """For each expanded node, the first of the candidates that it was picked from."""
        starts = np.cumsum([0, *self.widths[:-1]]) * self.count
        return list(np.repeat([ROOT, *starts[:-1]], self.widths).tolist())

    def read(self, token_ids: list[int], scores: list[float], picks: list[int], max_nodes: int) -> DraftTree:
        """The best of one tree's candidates. The sort is stable, so a parent stays before its equals."""
        expanded = [start + pick for start, pick in zip(self._parent_starts, picks, strict=True)]
        possible = [candidate for candidate, score in enumerate(scores) if score > 0]  # and not NaN
        best = sorted(possible, key=scores.__getitem__, reverse=True)[:max_nodes]
        nodes = {candidate: index for index, candidate in enumerate(best)}
        parents = [nodes.get(expanded[candidate // self.count], ROOT) for candidate in nodes]
        return DraftTree([token_ids[candidate] for candidate in nodes], parents)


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

    def plan(self, max_nodes: int, device: torch.device) -> BeamSearch:
        """Apart from the roots, a tree expands at most `max_nodes` nodes."""
        if not self.paths:
            depth = min(self.max_depth, max_nodes, 1 + max_nodes.bit_length())
            width = min(_MAX_BEAM_WIDTH, max_nodes // depth)
            return BeamSearch(min(max_nodes, _MAX_BEAM_WIDTH), [1] + [width] * (depth - 1))
        paths = dict(sorted(self.paths.items(), key=lambda item: -item[1])[:max_nodes])
        count, inner, widths, fixed = 1 + max(map(max, paths)), {path[:-1] for path in paths}, [], []
        level: list[Ranks] = [()]
        while level:
            candidates = [(*path, rank) for path in level for rank in range(count)]
            widths.append(len(level))
            level = [path for path in candidates if path in inner]
            scores, picks = (
                np.array([paths.get(each, 0) for each in candidates], np.float32),
                [*map(candidates.index, level)],
            )
            fixed.append((upload(scores, device), upload(np.array(picks, np.int64), device)))
        return BeamSearch(count, widths, fixed)


def _is_path(path: object) -> bool:
    return isinstance(path, list) and path != [] and all(type(r) is int and 0 <= r < 64 for r in path)
