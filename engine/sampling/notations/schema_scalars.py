"""Writes the strings, numbers, booleans and nulls of a case as schemas that llguidance takes."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from . import terms
from .backend import Schema, is_unsatisfiable, schema_problem
from .regex_reader import UnsupportedRegex, read_regex
from .schema_case import Case
from .schema_nodes import NUMBER, STRING, Place, Value
from .schema_patterns import (
    FORMAT_PATTERNS,
    LLGUIDANCE_FORMATS,
    pattern_mistake,
    pattern_schemas,
    term_schemas,
)
from .terms import Term

Report = Callable[[Place], None]

_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a float, and then as 64 bits
_LONGEST_STRING = 2**31


class _Constraint(NamedTuple):
    schema: Schema
    place: Callable[[], Place]


def write_scalars(case: Case, report: Report) -> list[Schema]:
    options: list[Schema | None] = []
    refused = [value for values, _ in case.each("notEnum") for value in values]
    for value in [("null", None), ("boolean", True), ("boolean", False)]:
        if value[0] in case.kinds and value not in refused and (case.values is None or value in case.values):
            options.append({"const": value[1]})
    if case.kinds & STRING:
        options.append(_write_string(case, report))
    if case.kinds & NUMBER:
        options.append(_write_number(case, report))
    return [option for option in options if option]


def string_language(case: Case, report: Report) -> Term:
    """The strings of a case, as one term."""
    patterns = [pattern for pattern, _ in case.each("pattern")]
    for name, part in case.each("format"):
        if name in LLGUIDANCE_FORMATS:
            report(part.place("format"))
        patterns += FORMAT_PATTERNS.get(name, [])
    longest = case.most("maxLength")
    return terms.intersection(
        terms.ANYTHING if case.values is None else _any_string_of(case.values),
        terms.repeat(terms.ANY_CHARACTER, case.least("minLength"), None if longest == math.inf else longest),
        *(read_regex(pattern, search=True) for pattern in patterns),
        *(terms.complement(read_regex(pattern, search=True)) for pattern, _ in case.each("notPattern")),
        *(terms.complement(_any_string_of(values)) for values, _ in case.each("notEnum")),
    )


def _write_string(case: Case, report: Report) -> Schema | None:
    constraints = []
    for keyword in ("minLength", "maxLength", "pattern", "notPattern", "notEnum", "format"):
        for value, part in case.each(keyword):
            if keyword == "notEnum" and case.values is not None:
                continue
            schemas, is_exact = _string_schemas(keyword, value)
            if not is_exact and keyword == "pattern" and (mistake := pattern_mistake(value)):
                raise ValueError(f"{part.place(keyword)} is not a regular expression: {mistake}")
            if not is_exact:
                report(part.place(keyword))
            constraints += [_Constraint(schema, partial(part.place, keyword)) for schema in schemas]
    listed = [value for kind, value in case.values or () if kind == "string"]
    return _as_much_as_compiles({"enum": listed} if listed else {"type": "string"}, constraints, report)


def _string_schemas(keyword: str, value: Any) -> tuple[list[Schema], bool]:
    """Schemas that all apply, and whether they are the whole of the constraint."""
    match keyword:
        case "pattern":
            return pattern_schemas(value)
        case "format":
            schemas: list[Schema] = [{"format": value}] if value in LLGUIDANCE_FORMATS else []
            return schemas + [{"pattern": pattern} for pattern in FORMAT_PATTERNS.get(value, [])], True
        case "minLength" | "maxLength":
            return [{keyword: min(value, _LONGEST_STRING)}], True
    try:
        refused = _any_string_of(value) if keyword == "notEnum" else read_regex(value, search=True)
        return term_schemas(terms.complement(refused)), True
    except UnsupportedRegex:
        return [], False


def _any_string_of(values: dict[Value, None]) -> Term:
    return terms.union(*(terms.literal(text) for kind, text in values if kind == "string"))


def _write_number(case: Case, report: Report) -> Schema | None:
    constraints = []
    for keyword in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"):
        for value, part in case.each(keyword):
            if keyword != "multipleOf":
                value = _readable_bound(value, inwards=1 if keyword.endswith("inimum") else -1)
            constraints.append(_Constraint({keyword: value}, partial(part.place, keyword)))
    base: Schema = {"type": "number" if "fraction" in case.kinds else "integer"}
    listed = [value for kind, value in case.values or () if kind in NUMBER]
    if listed and all(abs(value) <= 2**53 for value in listed):
        return _as_much_as_compiles({"enum": listed}, constraints, report)
    if listed:  # llguidance would round it
        report(case.each("enum")[0][1].place("enum"))
    elif "integer" not in case.kinds:
        report(next(part.origin for _, part in case.each("type") if part.origin))
    for values, part in case.each("notEnum"):
        if points := sorted(value for kind, value in values if kind in case.kinds & NUMBER):
            between = [
                {
                    k: v
                    for k, v in {"exclusiveMinimum": low, "exclusiveMaximum": high}.items()
                    if v is not None
                }
                for low, high in itertools.pairwise([None, *points, None])
            ]
            constraints.append(_Constraint({"anyOf": between}, partial(part.place, "notEnum")))
    return _as_much_as_compiles(base, constraints, report)


def _readable_bound(bound: float, inwards: int) -> float:
    if bound * inwards < -_LARGEST_BOUND:
        return -inwards * _LARGEST_BOUND
    if 2**53 < abs(bound) <= _LARGEST_BOUND:  # the next float inwards, where the nearest might lie outside
        return math.nextafter(bound, inwards * math.inf)
    return bound


def _as_much_as_compiles(base: Schema, constraints: list[_Constraint], report: Report) -> Schema | None:
    """None if nothing satisfies it."""
    if not constraints:
        return base
    whole = _together(base, [constraint.schema for constraint in constraints])
    problem = schema_problem(whole)
    if not problem or is_unsatisfiable(problem):
        return None if problem else whole
    kept: list[Schema] = []
    for schema, place in constraints:
        if schema_problem(_together(base, [*kept, schema])):
            report(place())
        else:
            kept.append(schema)
    return _together(base, kept)


def _together(base: Schema, schemas: list[Schema]) -> Schema:
    """Flat where it can be, since llguidance limits the number of subschemas."""
    whole = dict(base)
    for schema in schemas:
        if whole.keys().isdisjoint(schema):
            whole |= schema
        else:
            whole.setdefault("allOf", []).append(schema)
    return whole
