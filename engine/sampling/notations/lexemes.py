"""Chooses lexemes for a grammar that was written without a lexer.

llguidance's lexer is greedy and never goes back. If one lexeme could end while another goes on with a
character that may also come next, the first reading is lost. Lexemes of one character can't do that, but
make masks a hundred times slower. So lexemes start as large as they can be, and those that go on are split.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache

from . import terms
from .terms import NOTHING, Term

_MAX_WORK = 1_000_000  # about a second, after which every character becomes a lexeme
_MAX_COUNTED_REPEATS = 8
_MAX_FOLLOWED_ITEMS = 2000  # words of a list, or characters of a string

# Each lexeme that is being read, as the node after it and what remains of it.
_LexerState = frozenset[tuple[int, Term]]


class _TooMuchWork(Exception):
    pass


def with_longest_runs(rules: Mapping[Term, Term]) -> dict[Term, Term]:
    """Writes `(text | other)*` as `text* (other text*)*`, where a run of text can't overrun the next."""
    rewritten: dict[Term, Term] = {}

    @cache
    def rewrite(term: Term) -> Term:
        if term.is_regular or not term.items:
            return term
        if term.kind == "repeat" and term.data in ((0, None), (1, None)):
            item = rules.get(term.items[0], term.items[0])
            if item.kind == "union" and (texts := [each for each in item.items if each.is_regular]):
                other = terms.placeholder("rule", item)
                pending.append((other, terms.union(*(each for each in item.items if not each.is_regular))))
                run = terms.repeat(terms.union(*texts), 0, None)
                mixed = terms.sequence(run, terms.repeat(terms.sequence(other, run), *term.data))
                return (
                    terms.union(terms.repeat(terms.union(*texts), 1, None), mixed) if term.data[0] else mixed
                )
        return terms.with_items(term, [rewrite(item) for item in term.items])

    pending = list(rules.items())
    for rule, body in pending:
        rewritten[rule] = rewrite(body)
    return rewritten


def lexemes_to_split(start: Term, rules: Mapping[Term, Term]) -> set[Term]:
    split: set[Term] = set()
    work_left = _MAX_WORK
    if start.is_regular:  # nothing comes after the only lexeme
        return split
    try:
        while True:
            network = _Network(start, rules, split, work_left)
            if not (greedy := network.greedy_lexemes()):
                return split
            split |= greedy
            work_left = network.work_left
    except _TooMuchWork:
        pending = list(rules.values())
        split.clear()
        while pending:
            if (term := pending.pop()) not in split:
                split.add(term)
                pending += term.items
        return split


class _Network:
    """Which lexemes may follow which. A rule returns to all its callers, which only adds conflicts."""

    def __init__(self, start: Term, rules: Mapping[Term, Term], split: set[Term], work_left: int) -> None:
        self.work_left = work_left
        self._split = split
        self._num_nodes = 0
        self._free_moves: dict[int, list[int]] = defaultdict(list)
        self._moves: dict[int, list[int]] = defaultdict(list)  # over a lexeme or a token
        self._leading_to: dict[int, Term] = {}
        self._ends = {rule: (self._node(), self._node()) for rule in rules}
        self._start = self._ends[start][0]
        for rule, (first, last) in self._ends.items():
            self._free_moves[self._add(rules[rule], first)].append(last)
        self._expected_at = cache(self._find_expected)
        self._advance = cache(self._find_advanced)

    def greedy_lexemes(self) -> set[Term]:
        """Runs the lexer on every text at once."""
        greedy: set[Term] = set()
        seen: set[tuple[_LexerState, bool]] = set()
        pending = [(self._expected_at(frozenset([self._start])), False)]
        while pending:
            state, has_begun = step = pending.pop()
            if step in seen:
                continue
            seen.add(step)
            pending += [(self._advance(state, code_point), True) for code_point in _boundaries(state)]
            if has_begun:
                ended = frozenset(node for node, rest in state if terms.matches_empty(rest))
            else:
                ended = frozenset(node for node, rest in state if rest.kind == "token")
            pending.append((following := self._expected_at(ended), False))
            if has_begun and following and _boundaries(state):
                for code_point in _boundaries(state) | _boundaries(following):
                    if self._advance(following, code_point):
                        greedy.update(self._leading_to[node] for node, _ in self._advance(state, code_point))
        return greedy

    def _find_advanced(self, state: _LexerState, code_point: int) -> _LexerState:
        self._spend(2 + sum(1 + len(rest.items) // 4 for _, rest in state))
        rests = ((node, terms.derivative(rest, code_point)) for node, rest in state)
        return frozenset(each for each in rests if each[1] is not NOTHING)

    def _find_expected(self, nodes: frozenset[int]) -> _LexerState:
        reached, pending = set(nodes), list(nodes)
        targets = []
        while pending:
            node = pending.pop()
            targets += self._moves[node]
            fresh = set(self._free_moves[node]) - reached
            reached |= fresh
            pending += fresh
        self._spend(len(reached))
        return frozenset((node, _simplified(self._leading_to[node])) for node in targets)

    def _add(self, term: Term, first: int) -> int:
        """Adds a path for `term` from the node `first`, and returns its last node."""
        self._spend(2)
        last = self._node()
        if term.kind == "rule":
            self._free_moves[first].append(self._ends[term][0])
            self._free_moves[self._ends[term][1]].append(last)
        elif term.kind == "token" or (term.is_regular and term not in self._split):
            self._moves[first].append(last)
            self._leading_to[last] = term
            if terms.matches_empty(term):
                self._free_moves[first].append(last)
        elif term.kind == "sequence":
            for item in term.items:
                first = self._add(item, first)
            return first
        elif term.kind == "union":
            for item in term.items:
                self._free_moves[self._add(item, first)].append(last)
        else:
            again = self._node()
            self._free_moves[first] += [again] if term.data[0] else [again, last]
            self._free_moves[self._add(term.items[0], again)] += [again, last]
        return last

    def _node(self) -> int:
        self._num_nodes += 1
        return self._num_nodes

    def _spend(self, work: int) -> None:
        self.work_left -= work
        if self.work_left < 0:
            raise _TooMuchWork


@cache
def _boundaries(state: _LexerState) -> frozenset[int]:
    return frozenset().union(*(terms.boundaries(rest) for _, rest in state))


@cache
def _simplified(term: Term) -> Term:
    """A term with more strings and fewer states."""
    if not term.items:
        return term
    if len(term.items) > _MAX_FOLLOWED_ITEMS:
        letters = _alphabet(term)
        return terms.repeat(letters, 0 if terms.matches_empty(term) else 1, None)
    items = [_simplified(item) for item in term.items]
    if term.kind == "repeat" and (term.data[1] or term.data[0]) > _MAX_COUNTED_REPEATS:
        return terms.repeat(items[0], min(1, term.data[0]), None)
    return terms.with_items(term, items)


@cache
def _alphabet(term: Term) -> Term:
    return term if term.kind == "characters" else terms.union(*map(_alphabet, term.items))
