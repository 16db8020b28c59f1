import math

import pytest
import torch

from radixserve.engine.speculation.heads.tree import TreeShape


def grow(shape, max_nodes, probabilities):
    """Token r is always guess number r. Returns the tree's paths, and the sizes of the levels expanded."""
    levels = []

    def expand(level, count):
        levels.append(level.width)
        guesses = torch.tensor([*probabilities, *[0.0] * count][:count]), torch.arange(count)
        return tuple(each.repeat(2 * level.width, 1) for each in guesses)

    search = shape.plan(max_nodes, torch.device("cpu"))
    tree = search.read(*(each[1].tolist() for each in search.run(torch.tensor([8, 9]), expand)), max_nodes)
    return [[tree.token_ids[node] for node in path] for path in tree.paths], levels


def test_the_likeliest_paths_come_first():
    paths, _ = grow(TreeShape(5), 5, [0.7, 0.25, 0.02, 0.01, 0.01])
    assert paths == [[0], [0, 0], [0, 0, 0], [1], [0, 0, 0, 0]]


@pytest.mark.parametrize(("max_nodes", "levels"), [(1, [1]), (2, [1, 1]), (3, [1, 1, 1])])
def test_a_smaller_tree_takes_fewer_passes(max_nodes, levels):
    assert grow(TreeShape(8), max_nodes, [1.0, 1e-9, 1e-9]) == (
        [[0] * (1 + i) for i in range(max_nodes)],
        levels,
    )


def test_an_unsure_head_gives_a_flat_tree():
    assert grow(TreeShape(8), 3, [0.2, 0.15, 0.15])[0] == [[0], [1], [2]]


def test_a_beam_follows_several_paths():
    assert {(1, 0), (1, 1), (0, 1, 0)} <= set(map(tuple, grow(TreeShape(8), 15, [0.5, 0.45])[0]))


@pytest.mark.parametrize("max_nodes", [1, 4, 15, 63])
def test_expanded_nodes_fit_the_room_reserved_for_the_tree(max_nodes):
    paths, levels = grow(TreeShape(8), max_nodes, [0.49, 0.49, *[0.002] * 6])
    assert len(paths) == max_nodes
    assert sum(levels[1:]) <= max_nodes


def test_a_static_tree_ignores_the_probabilities():
    shape = TreeShape(3, {(0,): 0.5, (2,): 0.1, (0, 0): 0.25, (2, 1): 0.01})
    assert grow(shape, 9, [0.1, 0.1, 0.1])[0] == [[0], [0, 0], [2], [2, 1]]
    assert grow(shape, 2, [0.1, 0.1, 0.1])[0] == [[0], [0, 0]]


def test_a_head_that_gives_nan_drafts_nothing():
    assert grow(TreeShape(3), 3, [math.nan] * 3)[0] == []
