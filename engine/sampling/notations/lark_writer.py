"""Writes terms in llguidance's Lark."""

import json
import re
from collections.abc import Collection, Mapping

from .backend import INTERSECTED
from .regex_writer import without_set_operations, write_regex
from .terms import EMPTY, NOTHING, Term

_OPERATORS = {"sequence": " ", "union": " | ", "intersection": " & "}


def _is_short_text(term: Term) -> bool:
    return term.kind == "sequence" and len(term.items) < 100 and all(_is_letter(item) for item in term.items)


def _is_letter(term: Term) -> bool:
    return term.kind == "characters" and len(term.data) == 1


def split_at_tokens(text: str, token_ids: Collection[str]) -> list[str]:
    """Plain text and the names of tokens in turn, starting and ending with plain text."""
    names = sorted((name for name in token_ids if name in text), key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]


def write_literal(text: str, token_ids: Mapping[str, int]) -> str:
    """No string in Lark matches a special token, so those of `token_ids` are written by number."""
    pieces = [
        f"<[{token_ids[piece]}]>" if index % 2 else json.dumps(piece, ensure_ascii=False)
        for index, piece in enumerate(split_at_tokens(text, token_ids))
        if piece
    ]
    return " ".join(pieces).replace("\x7f", r"\u007f") or '""'


def write_lark(start: Term, rules: Mapping[Term, Term], split: Collection[Term] = ()) -> str:
    """`rules` has the body of each rule. A regular term is one lexeme, unless it is `split`."""
    if start is NOTHING:
        raise ValueError("matches no text at all")
    pending: list[tuple[str, Term, bool]] = []
    names: set[str] = set()

    def refer(term: Term, is_in_lexeme: bool) -> str:
        is_lexeme = is_in_lexeme or (term.is_regular and term not in split)
        if term is EMPTY:
            return '""'
        if term.kind == "token":
            return str(term.data)
        if term.kind == "deferred":
            return refer(without_set_operations(term), True)
        if term.kind == "characters" or (is_lexeme and _is_short_text(term)):
            return f"/{write_regex(term)}/"
        name = f"{'T' if is_lexeme else 'r'}{term.serial}"
        if name not in names:
            names.add(name)
            pending.append((name, term, is_lexeme))
        return name

    lines = [f"start: {refer(start, False)}"]
    for name, term, is_lexeme in pending:
        if term.kind == "rule" and rules[term].items and not rules[term].is_regular:
            term = rules[term]  # a name less, since llguidance's stack grows with each
        items = [refer(item, is_lexeme) for item in term.items]
        match term.kind:
            case "rule":
                body = refer(rules[term], False)
            case "repeat":
                body = f"{items[0]}{{{term.data[0]},{term.data[1] or ''}}}"
            case "complement":
                body = f"/(?s:.*)/ & ~{items[0]}"  # alone, ~ also allows bytes that aren't UTF-8
            case _:
                body = _OPERATORS[term.kind].join(items)
        lines.append(f"{name}: {body}" + (f" // {INTERSECTED}" if term.kind == "intersection" else ""))
    return "\n".join(lines)
