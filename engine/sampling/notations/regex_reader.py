"""Reads the regular expressions of JavaScript and Python that llguidance can't, above all look-ahead."""

import re
from functools import cache

from . import terms
from .terms import ANY_CHARACTER, ANYTHING, EMPTY, NOTHING, Ranges, Term

_SPACES = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000"
_CLASSES: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": ((0x2000, 0x200A), *((ord(space), ord(space)) for space in _SPACES)),
}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "b": 8, "0": 0}
_START, _END = terms.placeholder("start"), terms.placeholder("end")
_UNKNOWN = terms.placeholder("unknown")  # asserts or matches something that no term can


class UnsupportedRegex(ValueError):
    pass


def read_regex(text: str, *, search: bool, widen: bool = False) -> Term:
    """The strings that the expression matches whole or, with `search`, anywhere.

    With `widen`, look-around, word boundaries and back-references are left out, which allows more strings.
    """
    term = _Reader(text, widen).read()
    rest = ANYTHING if search else EMPTY
    at_start = _followed_by(term, rest, True)
    if not search:
        return at_start
    return terms.union(at_start, terms.sequence(ANY_CHARACTER, ANYTHING, _followed_by(term, rest, False)))


@cache
def _followed_by(term: Term, rest: Term, is_at_start: bool | None) -> Term:
    """`term` and then `rest`, with no assertion left: one that looks ahead constrains both."""
    if term.is_regular:
        return terms.sequence(term, rest)
    match term.kind:
        case "start" if is_at_start is not None:
            return rest if is_at_start else NOTHING
        case "end":
            return EMPTY if rest in (EMPTY, ANYTHING) else terms.intersection(EMPTY, rest)
        case "ahead":
            wanted = _followed_by(term.items[0], ANYTHING, is_at_start)
            return terms.intersection(wanted if term.data else terms.complement(wanted), rest)
        case "union":
            return terms.union(*(_followed_by(item, rest, is_at_start) for item in term.items))
        case "sequence":
            starts = [is_at_start]
            for item in term.items:
                stays = starts[-1] is False or item.kind in ("start", "ahead")
                starts.append(starts[-1] if stays else False if _consumes(item) else None)
            for item, start in reversed(list(zip(term.items, starts, strict=False))):
                rest = _followed_by(item, rest, start)
            return rest
        case "repeat" if _consumes(term.items[0]):
            (item,), (least, most) = term.items, term.data
            again = terms.repeat(item, max(0, least - 1), most and most - 1)
            once = _followed_by(item, terms.deferred(_followed_by, again, rest, False), is_at_start)
            return once if least else terms.union(rest, once)
    raise UnsupportedRegex


def _consumes(term: Term) -> bool:
    """Whether every match has a character or more."""
    if term.is_regular:
        return not terms.matches_empty(term)
    if term.kind == "sequence":
        return any(map(_consumes, term.items))
    is_needed = term.kind == "union" or (term.kind == "repeat" and term.data[0] > 0)
    return is_needed and all(map(_consumes, term.items))


class _Reader:
    def __init__(self, text: str, widen: bool) -> None:
        self._text = text
        self._widen = widen
        self._position = 0

    def read(self) -> Term:
        term = self._alternatives()
        self._expect(r"\Z")
        return term

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern, re.DOTALL).match(self._text, self._position):
            self._position = found.end()
        return found

    def _expect(self, pattern: str) -> str:
        if found := self._take(pattern):
            return found[0]
        raise UnsupportedRegex

    def _alternatives(self) -> Term:
        options = [self._sequence()]
        while self._take(r"\|"):
            options.append(self._sequence())
        return terms.union(*options)

    def _sequence(self) -> Term:
        items: list[Term] = []
        while not self._take(r"(?=[|)]|\Z)"):
            item = self._repeated(self._atom())
            if item.kind == "behind" and items and items[-1].is_regular and _consumes(items[-1]):
                last = terms.characters(item.items[0].data, negated=not item.data)
                item = terms.intersection(items.pop(), terms.sequence(ANYTHING, last))
            items.append(item)
        return terms.sequence(*items)

    def _repeated(self, term: Term) -> Term:
        if found := self._take(r"([*+?])\??"):
            return terms.repeat(term, int(found[1] == "+"), 1 if found[1] == "?" else None)
        if found := self._take(r"\{([0-9]+)(?:,([0-9]*))?\}\??"):
            most = found[1] if found[2] is None else found[2]
            if most and int(most) < int(found[1]):
                raise UnsupportedRegex
            return terms.repeat(term, int(found[1]), int(most) if most else None)
        return term

    def _atom(self) -> Term:
        if found := self._take(r"\(\?(<?)([=!])"):
            inner = self._group()
            if self._widen:
                return EMPTY
            if found[1] and inner.kind != "characters":
                return _UNKNOWN
            return terms.placeholder("behind" if found[1] else "ahead", found[2] == "=", inner)
        if self._take(r"\((?:\?:|\?P?<\w+>|(?!\?))"):
            return self._group()
        if found := self._take(r"\[(\^?)"):
            return terms.characters(self._class(), negated=bool(found[1]))
        if self._take(r"\^|\\A"):
            return _START
        if self._take(r"\$|\\[Zz]"):
            return _END
        if self._take(r"\\[bB]"):
            return EMPTY if self._widen else _UNKNOWN
        if self._take(r"\\[1-9][0-9]*|\\k<\w+>|\(\?P=\w+\)"):
            return ANYTHING if self._widen else _UNKNOWN
        if self._take(r"\."):
            return terms.characters([(10, 10)], negated=True)
        self._expect(r"(?![(*+?])")
        return terms.characters(self._named_class() or self._range(may_span=False))

    def _group(self) -> Term:
        term = self._alternatives()
        self._expect(r"\)")
        return term

    def _class(self) -> list[tuple[int, int]]:
        ranges: list[tuple[int, int]] = []
        while not self._take(r"\]"):
            ranges += self._named_class() or self._range(may_span=True)
        return ranges

    def _named_class(self) -> Ranges:
        if not (found := self._take(r"\\([dwsDWS]|[pP](?:\{[\w=]+\}|[A-Z]))")):
            return ()
        letter, name = found[1][0], found[1][1:]
        ranges = _unicode_property(name) if name else _CLASSES[letter.lower()]
        return terms.complement_of_ranges(ranges) if letter.isupper() else ranges

    def _range(self, may_span: bool) -> Ranges:
        low = self._character()
        high = self._character() if may_span and self._take(r"-(?!\]|\\[dwspDWSP])") else low
        if high < low:
            raise UnsupportedRegex
        return ((low, high),)

    def _character(self) -> int:
        if found := self._take(r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self._take(r"\\(?:[ux]\{[0-9a-fA-F]+\}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"):
            return int(found[0][2:].strip("{}"), 16)
        if found := self._take(r"\\([tnvfrb]|0(?![0-9]))"):
            return _CONTROLS[found[1]]
        return ord(self._expect(r"\\[^0-9A-Za-z]|[^\\]")[-1])


@cache
def _unicode_property(name: str) -> Ranges:
    import regex  # knows Unicode's properties, as `re` does not

    try:
        runs = regex.finditer(rf"\p{name}+", "".join(map(chr, range(0x110000))))
    except regex.error:
        raise UnsupportedRegex from None
    return tuple((run.start(), run.end() - 1) for run in runs)
