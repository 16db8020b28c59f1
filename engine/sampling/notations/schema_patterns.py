"""A schema's patterns and formats, as patterns that llguidance takes."""

import contextlib
from functools import cache

from .backend import INTERSECTED, Schema, is_unsatisfiable, schema_problem
from .regex_reader import UnsupportedRegex, read_regex
from .regex_writer import write_pattern
from .terms import Term

LLGUIDANCE_FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri"}
_LEAP_YEAR = "[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00"
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_DATE = f"(?:(?:{_LEAP_YEAR})-02-29|....-(?:02-(?:[01].|2[0-8])|(?:0[^2]|1.)-..))"
_HEX = "[0-9a-fA-F]"
_UUID = "^h{{8}}-h{{4}}-{}h{{3}}-{}h{{3}}-h{{12}}$".replace("h", _HEX)
# What a format needs beyond llguidance's check, which allows any 29 February, the year 0 and leap seconds.
FORMAT_PATTERNS = {
    "date": [f"^{_DATE}$", f"^(?:{_YEAR})"],
    "date-time": [f"^{_DATE}.......[0-5]", f"^(?:{_YEAR})"],
    "time": ["^......[0-5]"],
    "uuid": [_UUID.format(_HEX, _HEX)],
    **{f"uuid{version}": [_UUID.format(version, "[89abAB]")] for version in range(1, 9)},  # pydantic's
}


def is_enforced_format(name: str) -> bool:
    return name in LLGUIDANCE_FORMATS or name in FORMAT_PATTERNS


def pattern_matches(pattern: str, text: str) -> bool:
    """True also if the pattern is too hard to tell."""
    return not is_unsatisfiable(schema_problem({"const": text, "allOf": pattern_schemas(pattern)[0]}))


@cache
def pattern_schemas(pattern: str) -> tuple[list[Schema], bool]:
    if _compiles([{"pattern": pattern}]):
        return [{"pattern": pattern}], True
    for widen in (False, True):
        with contextlib.suppress(UnsupportedRegex):
            if _compiles(schemas := term_schemas(read_regex(pattern, search=True, widen=widen))):
                return schemas, not widen
    return [{}], False


def pattern_mistake(pattern: str) -> str:
    """Why it is no pattern in any dialect, as far as the most tolerant parser can tell."""
    import regex

    try:
        read_regex(pattern, search=True, widen=True)
    except UnsupportedRegex:
        try:
            regex.compile(pattern)
        except regex.error as error:
            return str(error)
    return ""


def term_schemas(term: Term) -> list[Schema]:
    """llguidance intersects patterns lazily, where one pattern for them all could be very long."""
    if term.kind != "intersection":
        return [{"pattern": write_pattern(term)}]
    return [{"pattern": write_pattern(each), "$comment": INTERSECTED} for each in term.items]


def _compiles(schemas: list[Schema]) -> bool:
    problem = schema_problem({"type": "string", "allOf": schemas})
    return not problem or is_unsatisfiable(problem)
