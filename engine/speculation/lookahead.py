"""Lookahead decoding (Fu et al., 2024): Jacobi iteration over future positions yields n-grams to verify."""

from collections.abc import Sequence

from radixserve.engine.requests.choice import Choice
from radixserve.engine.scheduler.draft_tree import ROOT, DraftTree
from radixserve.engine.speculation.drafter import Drafter, Verified


class _Trajectories:
    """One choice's window of Jacobi iterates, and the n-grams that have come out of it."""

    def __init__(self, text: Sequence[int], window: int) -> None:
        # Row r is the r-th oldest iterate, and its column c guesses at depth r + c + 1. Any tokens will do
        # as a first guess.
        self.rows = [[text[(7 * column) % len(text)] for column in range(window)]]
        self.pool: dict[int, dict[tuple[int, ...], None]] = {}  # by first token, least recent first


class LookaheadDrafter(Drafter):
    def __init__(self, window: int, ngram: int, guesses: int) -> None:
        self._window, self._ngram, self._guesses = window, ngram, guesses
        self.min_nodes = self.max_nodes = (window + guesses) * (ngram - 1)
        self._states: dict[int, _Trajectories] = {}

    def reset(self, choices: Sequence[Choice]) -> None:
        for choice in choices:
            self._states[choice.slot] = _Trajectories(choice.token_ids, self._window)

    def propose(self, choices: Sequence[Choice], max_nodes: int) -> list[DraftTree]:
        return [self._tree(self._states[choice.slot], choice.token_ids[-1]) for choice in choices]

    def observe(self, results: Sequence[Verified]) -> None:
        for result in results:
            if result.draft.num_probes:
                self._iterate(self._states[result.choice.slot], list(result.predictions[-self._window :]))

    def _tree(self, state: _Trajectories, last_token: int) -> DraftTree:
        nodes: dict[tuple[int, int], int] = {}  # guesses that start alike share their nodes
        for guess in reversed(state.pool.get(last_token, {})):
            parent = ROOT
            for token_id in guess:
                parent = nodes.setdefault((parent, token_id), len(nodes))
        parents, token_ids = [parent for parent, _ in nodes], [token_id for _, token_id in nodes]

        # The oldest iterate is a chain from the root, and each column continues from its own token in it.
        first = len(nodes)
        parents += [ROOT, *range(first, first + self._window - 1)]
        parents += range(first, first + self._window * (len(state.rows) - 1))
        token_ids += [token_id for row in state.rows for token_id in row]
        return DraftTree(token_ids, parents, num_probes=len(token_ids) - first)

    def _iterate(self, state: _Trajectories, newest: list[int]) -> None:
        state.rows.append(newest)
        if len(state.rows) < self._ngram:
            return
        for first, *rest in zip(*state.rows, strict=True):
            guesses = state.pool.setdefault(first, {})
            guesses.pop(tuple(rest), None)
            guesses[tuple(rest)] = None
            if len(guesses) > self._guesses:
                del guesses[next(iter(guesses))]
        del state.rows[0]
