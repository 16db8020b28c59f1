"""Finds n-grams in a text that doesn't change: a prompt, or a caller's prediction."""

from collections.abc import Sequence

import numpy as np

NGRAM_SIZES = (8, 4, 2, 1)
# An n-gram's hash weighs its tokens by these, from the last one back. A collision only spoils a draft.
_WEIGHTS = np.random.default_rng(0).integers(2**64, size=max(NGRAM_SIZES), dtype=np.uint64) | np.uint64(1)


class NgramIndex:
    """Sorted hashes, 12 bytes a token for each size. Build it outside the step."""

    def __init__(self, text: Sequence[int], min_size: int) -> None:
        self._text = text
        self._tables = {}
        tokens = np.asarray(text, np.uint64)
        hashes = np.zeros_like(tokens)  # of the n-gram that precedes each position
        for size, weight in enumerate(_WEIGHTS, 1):
            hashes[size:] += tokens[:-size] * weight
            if size >= min_size and size in NGRAM_SIZES:
                order = hashes[size:].argsort(kind="stable")
                self._tables[size] = hashes[size:][order], (order + size).astype(np.int32)

    def find(self, context: Sequence[int], limit: int) -> tuple[int, Sequence[int]]:
        """The size of the longest known n-gram that ends `context`, and what followed its last occurrence."""
        latest = np.asarray(context[: -len(_WEIGHTS) - 1 : -1], np.uint64)
        wanted = (latest * _WEIGHTS[: len(latest)]).cumsum()
        for size, (hashes, ends) in reversed(self._tables.items()):
            if size <= len(wanted):
                place = int(hashes.searchsorted(wanted[size - 1], "right")) - 1
                if place >= 0 and hashes[place] == wanted[size - 1]:
                    return size, self._text[ends[place] : ends[place] + limit]
        return 0, []
