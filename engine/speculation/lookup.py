"""Drafters that copy from existing text: a caller's prediction, or n-grams seen before."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from radixserve.engine.requests.choice import Choice
from radixserve.engine.requests.ngram_index import NGRAM_SIZES
from radixserve.engine.scheduler.draft_tree import DraftTree
from radixserve.engine.speculation.drafter import Drafter

_MAX_NODES = 15
_OWN_SIZES = (2, 4, 8)
_MAX_SHARED_NGRAMS = 200_000
_MAX_SHARED_TOKENS = 4096  # the end of a text, which is indexed inside a step


class GrowingIndex:
    """Where each n-gram of some texts last occurred with a token after it."""

    def __init__(self, sizes: Sequence[int], capacity: int | None = None) -> None:
        self._sizes = sorted(sizes, reverse=True)
        self._capacity = capacity
        self._ends: OrderedDict[Hashable, tuple[Sequence[int], int]] = OrderedDict()

    def add(self, text: Sequence[int], start: int = 0, salt: int = 0) -> None:
        """Index the n-grams that precede positions `start` onwards. The text is kept by reference."""
        for size in self._sizes:
            for end in range(max(start, size), len(text)):
                self._ends[salt, *text[end - size : end]] = (text, end)
        while self._capacity and len(self._ends) > self._capacity:
            self._ends.popitem(last=False)

    def find(self, context: Sequence[int], limit: int, salt: int = 0) -> tuple[int, Sequence[int]]:
        """The size of the longest known n-gram that ends `context`, and up to `limit` tokens after it."""
        for size in self._sizes:
            if size <= len(context) and (found := self._ends.get((salt, *context[-size:]))):
                text, end = found
                return size, text[end : end + limit]
        return 0, []


def _in_proportion(size: int, continuation: Sequence[int]) -> DraftTree:
    """A short match is often a coincidence, so it earns only a short draft."""
    return DraftTree.chain(continuation[: 2 * size])


def _look_up(choice: Choice, context: Sequence[int], limit: int) -> tuple[int, Sequence[int]]:
    index = choice.request.ngram_index
    return index.find(context, limit) if index else (0, [])


class PredictionDrafter(Drafter):
    """Follows a request's predicted reply, and finds its place in it again after a difference."""

    max_nodes = _MAX_NODES

    def propose(self, choices: Sequence[Choice], max_nodes: int) -> list[DraftTree]:
        return [self._propose(choice, max_nodes) for choice in choices]

    def _propose(self, choice: Choice, max_nodes: int) -> DraftTree:
        if choice.follows_prediction():
            start = choice.num_generated_tokens
            return DraftTree.chain(choice.request.predicted_ids[start : start + max_nodes])
        return _in_proportion(*_look_up(choice, choice.reply_tail(max(NGRAM_SIZES)), max_nodes))


class _IndexedReply:
    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self.index = GrowingIndex(_OWN_SIZES)
        self.num_indexed = choice.num_prompt_tokens


class NgramDrafter(Drafter):
    """Looks in the request's own text, and in what was lately cached under the same salt."""

    def __init__(self, max_nodes: int | None, shares_between_requests: bool) -> None:
        self.max_nodes = max_nodes or _MAX_NODES
        self._shared = GrowingIndex((4, 8), _MAX_SHARED_NGRAMS) if shares_between_requests else None
        self._replies: dict[int, _IndexedReply] = {}  # by slot

    def reset(self, choices: Sequence[Choice]) -> None:
        self._share_finished()
        self._replies.update((choice.slot, _IndexedReply(choice)) for choice in choices)

    def propose(self, choices: Sequence[Choice], max_nodes: int) -> list[DraftTree]:
        return [self._propose(choice, max_nodes) for choice in choices]

    def _propose(self, choice: Choice, max_nodes: int) -> DraftTree:
        reply, text = self._replies[choice.slot], choice.token_ids
        reply.index.add(text, reply.num_indexed)
        reply.num_indexed = len(text)
        matches = [reply.index.find(text, max_nodes), _look_up(choice, text, max_nodes)]
        if self._shared:
            matches.append(self._shared.find(text, max_nodes, choice.salt))
        return _in_proportion(*max(matches, key=lambda match: match[0]))

    def _share_finished(self) -> None:
        """A text joins the shared index when it leaves its slot, just as its KV joins the cached."""
        for slot in [slot for slot, reply in self._replies.items() if reply.choice.held_slot != slot]:
            choice = self._replies.pop(slot).choice
            if self._shared:
                num_known = choice.num_prompt_tokens if choice.index else choice.num_cached_tokens or 0
                start = max(num_known, len(choice.token_ids) - _MAX_SHARED_TOKENS)
                self._shared.add(choice.token_ids, start, choice.salt)
