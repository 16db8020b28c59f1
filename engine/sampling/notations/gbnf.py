"""Translates llama.cpp's GBNF to Lark."""

import re
from collections.abc import Mapping, Sequence
from functools import cache

from . import terms
from .lark_writer import write_lark
from .lexemes import lexemes_to_split, with_longest_runs
from .terms import EMPTY, NOTHING, Term

_SPACE = re.compile(r"(?:\s|#[^\r\n]*)*+")
_RULE_HEAD = r"([\w-]+)[ \t]*::="
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", **{letter: letter for letter in '\\"[]-'}}


def gbnf_to_lark(text: str, token_ids: Mapping[str, int], eos_token_ids: Sequence[int]) -> str:
    """`token_ids` has the tokens that the grammar may name, such as `<think>`."""
    written = _Reader(text, token_ids, eos_token_ids).read()
    rules: dict[Term, Term] = {}
    entered: set[Term] = set()

    @cache
    def inlined(term: Term) -> Term:
        """With the body in place of each rule that isn't recursive, so that it can be part of a lexeme."""
        if term.is_regular or term.kind == "token" or term in entered:
            return term
        if term.kind != "rule":
            return terms.with_items(term, [inlined(item) for item in term.items])
        if term not in written:
            raise ValueError(f"has no rule named {term.data[:100]!r}")
        entered.add(term)
        loop, way_out = _around_tail_call(written[term], term)
        body = inlined(terms.sequence(terms.repeat(loop, 0, None), way_out))
        if body.is_regular:
            return body
        rules[term] = body
        return term

    root = terms.placeholder("rule", "root")
    start = inlined(root)
    if endless := _endless_rules(rules):
        written |= dict.fromkeys(endless, NOTHING)
        rules.clear()
        entered.clear()
        inlined.cache_clear()
        start = inlined(root)
    rules = with_longest_runs(rules)
    return write_lark(start, rules, lexemes_to_split(start, rules))


def _endless_rules(rules: Mapping[Term, Term]) -> list[Term]:
    """Those with no way out of their recursion. A reply that entered one would be stuck."""
    pending = dict(rules)

    def can_end(term: Term) -> bool:
        if term.is_regular or (term.kind == "repeat" and term.data[0] == 0):
            return True
        return (any if term.kind == "union" else all)(map(can_end, term.items)) and term not in pending

    while ending := [rule for rule, body in pending.items() if can_end(body)]:
        for rule in ending:
            del pending[rule]
    return list(pending)


def _around_tail_call(body: Term, rule: Term) -> tuple[Term, Term]:
    """`a` and `b` of `rule ::= a rule | b`, which is `a* b`. An Earley parser is slow at the first form."""
    if body is rule:
        return EMPTY, NOTHING
    if body.kind == "union":
        loops, ways_out = zip(*(_around_tail_call(item, rule) for item in body.items), strict=True)
        return terms.union(*loops), terms.union(*ways_out)
    if body.kind == "sequence" and body.items:
        loop, way_out = _around_tail_call(body.items[-1], rule)
        return terms.sequence(*body.items[:-1], loop), terms.sequence(*body.items[:-1], way_out)
    return NOTHING, body


class _Reader:
    def __init__(self, text: str, token_ids: Mapping[str, int], eos_token_ids: Sequence[int]) -> None:
        self._text = text
        self._token_ids = token_ids
        self._eos_token_ids = eos_token_ids
        self._position = 0

    def read(self) -> dict[Term, Term]:
        rules = {}
        while not self._take(r"\Z"):
            name = self._expect(_RULE_HEAD, "a rule, as in root ::=")[1]
            rules[terms.placeholder("rule", name)] = self._alternatives()
        return rules

    def _take(self, pattern: str, after_space: bool = True) -> re.Match[str] | None:
        if after_space and (space := _SPACE.match(self._text, self._position)):
            self._position = space.end()
        if found := re.compile(pattern, re.DOTALL).match(self._text, self._position):
            self._position = found.end()
        return found

    def _expect(self, pattern: str, wanted: str, after_space: bool = True) -> re.Match[str]:
        if found := self._take(pattern, after_space):
            return found
        raise self._error(f"expected {wanted}, not {self._text[self._position :][:20]!r}")

    def _error(self, message: str) -> ValueError:
        line = self._text.count("\n", 0, self._position) + 1
        return ValueError(f"line {line}: {message}")

    def _alternatives(self) -> Term:
        options: list[Term] = []
        while not options or self._take(r"\|"):
            items = []
            while not self._take(rf"(?=[|)]|\Z|{_RULE_HEAD})"):
                items.append(self._repeated(self._atom()))
            options.append(terms.sequence(*items))
        return terms.union(*options)

    def _repeated(self, term: Term) -> Term:
        while found := self._take(r"[*+?]|\{\s*([0-9]+)\s*(?:,\s*([0-9]*)\s*)?\}"):
            if found[1] is None:
                term = terms.repeat(term, int(found[0] == "+"), 1 if found[0] == "?" else None)
            else:
                most = found[1] if found[2] is None else found[2]
                term = terms.repeat(term, int(found[1]), int(most) if most else None)
        return term

    def _atom(self) -> Term:
        if self._take('"'):
            pieces = []
            while not self._take('"', after_space=False):
                plain = self._take(r'[^"\\]+', after_space=False)
                pieces.append(terms.literal(plain[0]) if plain else terms.character(self._character()))
            return terms.sequence(*pieces)
        if found := self._take(r"\[(\^?)"):
            return terms.characters(self._ranges(), negated=bool(found[1]))
        if self._take(r"\("):
            term = self._alternatives()
            self._expect(r"\)", "')'")
            return term
        if self._take(r"\."):
            return terms.ANY_CHARACTER
        if found := self._take(r"(!?)(<[^>]*>)"):
            return self._token(found[2], negated=bool(found[1]))
        return terms.placeholder("rule", self._expect(r"[\w-]+", "a string, a class or a rule's name")[0])

    def _ranges(self) -> list[tuple[int, int]]:
        ranges = []
        while not self._take(r"\]", after_space=False):
            low = self._character()
            high = self._character() if self._take(r"-(?!\])", after_space=False) else low
            if high < low:
                raise self._error("a range of characters ends before it starts")
            ranges.append((low, high))
        return ranges

    def _character(self) -> int:
        if found := self._take(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})", after_space=False):
            return int(found[1][1:], 16)
        found = self._expect(r'\\([trn\\"\[\]-])|[^\\]', "a character or a known escape", after_space=False)
        return ord(_ESCAPES[found[1]] if found[1] else found[0])

    def _token(self, text: str, negated: bool) -> Term:
        if re.fullmatch(r"<\[[0-9,\s-]+\]>", text):
            ids = "".join(text[2:-2].split())
        elif text in self._token_ids:
            ids = str(self._token_ids[text])
        else:
            raise self._error(f"{text[:100]!r} is not one token of this model")
        if negated:  # the end of the reply is no token to go on from
            ids = ",".join([f"^{ids}", *map(str, self._eos_token_ids)])
        return terms.placeholder("token", f"<[{ids}]>")
