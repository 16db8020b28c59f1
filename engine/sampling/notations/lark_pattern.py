"""Turns a Lark grammar that isn't recursive into a pattern, which can then hold a string inside JSON."""

import re

from .regex_reader import UnsupportedRegex

_LEXEME = re.compile(
    r"""(?P<dropped>//[^\n]*|\#[^\n]*|->[ \t]*\w+|(?<=\w)\.-?[0-9]+(?=[ \t]*:)|^[ \t]*[?!]+)
      | (?P<kept>"(?:\\.|[^"\\\n])*"i?|/(?:\\.|[^/\\])+/[imslux]*|^%import[ \t]+common\b[^\n]*)
      | (?P<directive>%\w*)
      | (?P<rule>\b_*[a-z]\w*)""",
    re.MULTILINE | re.VERBOSE,
)


def lark_to_pattern(source: str) -> str:
    """lark makes one regular expression of a terminal, so every rule is renamed into one."""
    from lark import Lark
    from lark.exceptions import LarkError

    def rename(found: re.Match[str]) -> str:
        if found["directive"] is not None:  # another %import would read a file
            raise UnsupportedRegex(f"it has {found[0]}")
        return f"RULE_{found[0].upper()}" if found["rule"] else found["kept"] or ""

    # A terminal may not be empty, so it gets a first letter, which is taken off again.
    terminals = f'{_LEXEME.sub(rename, source)}\nstart: WHOLE_\nWHOLE_: "x" RULE_START'
    try:
        whole = Lark(terminals, parser="lalr", regex=True).get_terminal("WHOLE_")
    except LarkError as error:
        problem = str(error).strip().partition("\n")[0].replace("RULE_", "")
        if "Recursion" in problem:
            raise UnsupportedRegex("it is recursive") from None
        raise ValueError(f"its grammar is not valid Lark: {problem}") from None
    return f"^(?:{whole.pattern.to_regexp().removeprefix('x')})$"
