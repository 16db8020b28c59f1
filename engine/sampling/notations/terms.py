"""Expressions over characters, with intersection and complement, and their Brzozowski derivatives.

Terms are interned and simplified as they are built, so a term has finitely many derivatives, which are the
states of its automaton.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

Ranges = tuple[tuple[int, int], ...]  # of code points, inclusive
_SCALAR_VALUES = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # UTF-8 has no surrogates


@dataclass(frozen=True, eq=False)
class Term:
    kind: str
    items: tuple["Term", ...]
    data: Any
    is_regular: bool  # false if it holds a placeholder
    serial: int = field(default_factory=itertools.count().__next__)


@cache
def _term(kind: str, items: tuple[Term, ...], data: Hashable) -> Term:
    return Term(kind, items, data, all(item.is_regular for item in items))


@cache
def placeholder(kind: str, data: Hashable = None, *items: Term) -> Term:
    """What only its notation gives a meaning: a rule's name, a token, an anchor, a look-ahead."""
    return Term(kind, items, data, is_regular=False)


def deferred(function: Callable[..., Term], *arguments: Hashable) -> Term:
    """The term that a cached function returns, when it is needed. It may hold itself, after a character."""
    return _term("deferred", (), (function, *arguments))


def complement_of_ranges(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted([*ranges, (0xD800, 0xDFFF), (0x110000, 0x110000)]):
        if start < low <= 0x110000:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


def characters(ranges: Iterable[tuple[int, int]], negated: bool = False) -> Term:
    """Any one of these characters, or of the others."""
    others = complement_of_ranges(ranges)
    return _term("characters", (), others if negated else complement_of_ranges(others))


NOTHING = characters(())
ANY_CHARACTER = characters(_SCALAR_VALUES)
EMPTY = _term("sequence", (), None)
ANYTHING = _term("repeat", (ANY_CHARACTER,), (0, None))


@cache
def character(code_point: int) -> Term:
    return characters([(code_point, code_point)])


def literal(text: str) -> Term:
    return sequence(*(character(ord(letter)) for letter in text))


def sequence(*terms: Term) -> Term:
    items = _flattened("sequence", terms)
    if NOTHING in items:
        return NOTHING
    return items[0] if len(items) == 1 else _term("sequence", tuple(items), None)


def union(*terms: Term) -> Term:
    items = set(_flattened("union", terms)) - {NOTHING}
    if ANYTHING in items:
        return ANYTHING
    if len(classes := [item for item in items if item.kind == "characters"]) > 1:
        items = items.difference(classes) | {characters(r for each in classes for r in each.data)}
    return _unordered("union", items) if items else NOTHING


def intersection(*terms: Term) -> Term:
    items = set(_flattened("intersection", terms)) - {ANYTHING}
    if NOTHING in items:
        return NOTHING
    return _unordered("intersection", items) if items else ANYTHING


def complement(term: Term) -> Term:
    if term in (NOTHING, ANYTHING):
        return ANYTHING if term is NOTHING else NOTHING
    return term.items[0] if term.kind == "complement" else _term("complement", (term,), None)


def repeat(term: Term, least: int, most: int | None) -> Term:
    if most is not None and most < least:
        raise ValueError(f"the repetition {{{least},{most}}} has its bounds in the wrong order")
    if most == 0 or term is EMPTY or (term is NOTHING and least == 0):
        return EMPTY
    if most == 1 or term is NOTHING:
        return term if least else union(EMPTY, term)
    return _term("repeat", (term,), (least, most))


def with_items(term: Term, items: Iterable[Term]) -> Term:
    """A sequence, union or repetition of other items."""
    if term.kind == "repeat":
        (item,) = items
        return repeat(item, *term.data)
    return {"sequence": sequence, "union": union}[term.kind](*items)


def _flattened(kind: str, terms: Iterable[Term]) -> list[Term]:
    return [item for term in terms for item in (term.items if term.kind == kind else (term,))]


def _unordered(kind: str, terms: set[Term]) -> Term:
    items = tuple(sorted(terms, key=lambda term: term.serial))
    return items[0] if len(items) == 1 else _term(kind, items, None)


def _unfolded(term: Term) -> Term:
    function, *arguments = term.data
    result: Term = function(*arguments)
    return result


@cache
def matches_empty(term: Term) -> bool:
    match term.kind:
        case "sequence" | "intersection":
            return all(matches_empty(item) for item in term.items)
        case "union":
            return any(matches_empty(item) for item in term.items)
        case "complement":
            return not matches_empty(term.items[0])
        case "repeat":
            return term.data[0] == 0 or matches_empty(term.items[0])
        case "deferred":
            return matches_empty(_unfolded(term))
    return False


def _leading_items(term: Term) -> tuple[Term, ...]:
    """The items that may match the first character."""
    if term.kind == "sequence":
        for index, item in enumerate(term.items):
            if not matches_empty(item):
                return term.items[: index + 1]
    return (_unfolded(term),) if term.kind == "deferred" else term.items


@cache
def boundaries(term: Term) -> frozenset[int]:
    """The code points at which the derivative may differ from that of the code point before."""
    if term.kind == "characters":
        return frozenset(edge for low, high in term.data for edge in (low, high + 1))
    return frozenset().union(*map(boundaries, _leading_items(term)))


@cache
def derivative(term: Term, code_point: int) -> Term:
    """What may follow this first character."""
    if term.kind == "characters":
        return EMPTY if any(low <= code_point <= high for low, high in term.data) else NOTHING
    rests = [derivative(item, code_point) for item in _leading_items(term)]
    match term.kind:
        case "sequence":
            return union(*(sequence(rest, *term.items[index + 1 :]) for index, rest in enumerate(rests)))
        case "intersection":
            return intersection(*rests)
        case "complement":
            return complement(rests[0])
        case "repeat":
            least, most = term.data
            return sequence(rests[0], repeat(term.items[0], max(0, least - 1), most and most - 1))
    return union(*rests)
