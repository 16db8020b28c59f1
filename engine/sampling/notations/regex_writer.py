"""Writes a term as a plain regular expression, which is all that a schema's `pattern` can hold."""

import itertools
from functools import cache

from . import terms
from .regex_reader import UnsupportedRegex
from .terms import EMPTY, NOTHING, Term

_MAX_STATES = 600
_MAX_CHARACTERS = 40_000


def write_pattern(term: Term) -> str:
    return f"^(?:{write_regex(term)})$"


@cache
def write_regex(term: Term) -> str:
    match term.kind:
        case "characters":
            text = _class(term.data)
        case "sequence":
            text = "".join(map(write_regex, term.items))
        case "union":
            text = f"(?:{'|'.join(map(write_regex, term.items))})"
        case "repeat":
            least, most = term.data
            text = f"(?:{write_regex(term.items[0])}){{{least},{most or ''}}}"
        case _:
            text = write_regex(without_set_operations(term))
    if len(text) > _MAX_CHARACTERS:
        raise UnsupportedRegex
    return text


def _class(ranges: terms.Ranges) -> str:
    text = "".join(_escaped(low) + ("" if low == high else f"-{_escaped(high)}") for low, high in ranges)
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return text
    return f"[{text}]" if ranges else r"[^\s\S]"


def _escaped(code_point: int) -> str:
    if code_point < 128:
        return chr(code_point) if chr(code_point).isalnum() else f"\\x{code_point:02x}"
    return f"\\U{code_point:08x}"


@cache
def without_set_operations(term: Term) -> Term:
    """The same strings, by eliminating the states of the term's automaton one by one."""
    entry, exit_ = terms.placeholder("entry"), terms.placeholder("exit")
    edges = _automaton(term)
    sources: dict[Term, dict[Term, None]] = {state: {} for state in [*edges, exit_]}
    for state, targets in edges.items():
        if terms.matches_empty(state):
            targets[exit_] = EMPTY
    inner = list(edges)
    edges[entry] = {term: EMPTY}
    for state, targets in edges.items():
        for target in targets:
            sources[target][state] = None
    while inner:
        state = min(reversed(inner), key=lambda each: len(sources[each]) * len(edges[each]))
        inner.remove(state)
        loop = terms.repeat(edges[state].pop(state, NOTHING), 0, None)
        sources[state].pop(state, None)
        for target in edges[state]:
            del sources[target][state]
        for source in sources[state]:
            way_in = edges[source].pop(state)
            for target, way_out in edges[state].items():
                way = terms.union(edges[source].get(target, NOTHING), terms.sequence(way_in, loop, way_out))
                write_regex(way)  # gives up as soon as a part is too long
                edges[source][target] = way
                sources[target][source] = None
    return edges[entry].get(exit_, NOTHING)


def _automaton(start: Term) -> dict[Term, dict[Term, Term]]:
    """For each state, the characters that lead to each next one."""
    edges: dict[Term, dict[Term, Term]] = {}
    pending = [start]
    while pending:
        if (state := pending.pop()) in edges:
            continue
        if len(edges) == _MAX_STATES:
            raise UnsupportedRegex
        ranges: dict[Term, list[tuple[int, int]]] = {}
        for low, stop in itertools.pairwise(sorted({0, 0x110000, *terms.boundaries(state)})):
            ranges.setdefault(terms.derivative(state, low), []).append((low, stop - 1))
        ranges.pop(NOTHING, None)
        edges[state] = {target: terms.characters(each) for target, each in ranges.items()}
        pending += ranges
    return edges
