"""Rewrites a JSON schema into one that llguidance enforces, and says what had to be left out."""

import itertools
import json
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from . import terms
from .backend import JSON_LAYOUT, MAX_OPTIONAL_PROPERTIES, Schema, schema_problem
from .regex_reader import UnsupportedRegex, read_regex
from .regex_writer import without_set_operations, write_pattern
from .schema_case import Case
from .schema_nodes import FALSE, STRING, Node, Place, one_of_values, read_schema
from .schema_patterns import pattern_matches
from .schema_scalars import string_language, write_scalars
from .schema_solver import Solver, distinct_nodes

_MAX_LISTED_ARRAYS = 400  # every order of every subset of five values
_MAX_OVERLAPPING_PATTERNS = 4
_MAX_CHOICES_OF_ONE = 24  # llguidance's "at least one property" grows with the square of their number
_LONGEST_CONTAINER = 2**20
_A_STRING = Node({"type": STRING})

_Written = Schema | bool


class Rewritten(NamedTuple):
    schema: Schema
    unenforced: list[Place]
    # llguidance counts a repeated key twice. That is told, but isn't refused: models hardly repeat one.
    approximate: list[Place]


def rewrite_schema(schema: dict[str, Any]) -> Rewritten:
    root = read_schema(schema)
    for may_split in (True, False):  # the second way is smaller, and lets alternatives overlap
        rewritten = _Writer(Solver(may_split)).write_root(root)
        problem = schema_problem(rewritten.schema) if rewritten else "no value satisfies the schema"
        if rewritten and not problem:
            return rewritten
    raise ValueError(
        f"{problem}, once its alternatives are written out" if "too large" in problem else problem
    )


class _Writer:
    def __init__(self, solver: Solver) -> None:
        self._solver = solver
        self._unsatisfiable: set[frozenset[Node]] = set()
        self._unfinished: set[frozenset[Node]] = set()

    def write_root(self, root: Node) -> Rewritten | None:
        while True:
            self._written: dict[frozenset[Node], _Written] = dict.fromkeys(self._unsatisfiable, False)
            self._definitions: dict[str, _Written] = {}
            self._names: dict[str, str] = {}  # by the definition's JSON
            self._recursive: set[frozenset[Node]] = set()
            self._unenforced: dict[Place, None] = {}
            self._approximate: dict[Place, None] = {}
            self._has_keys_beside_names = False
            schema = self._write([root])
            # A schema that is referred to from within may turn out to allow nothing.
            if not (found := {key for key in self._recursive if not self._written[key]}):
                break
            self._unsatisfiable |= found
        if schema is False:
            return None
        schema = {"allOf": [schema], "$defs": self._definitions, "x-guidance": JSON_LAYOUT}
        if self._has_keys_beside_names and not re.search(
            r"\\u00|\x7f", json.dumps(schema, ensure_ascii=False)
        ):
            # Or "\u0061" would be another key than "a", with a value that the schema of "a" doesn't allow.
            schema["x-guidance"] = {**JSON_LAYOUT, "json_allowed_escapes": 'nrbtf\\"'}
        return Rewritten(schema, list(self._unenforced), list(self._approximate))

    def _report(self, place: Place) -> None:
        self._unenforced[place] = None

    def _report_each(self, case: Case, keyword: str) -> None:
        for _, part in case.each(keyword):
            self._report(part.place(keyword))

    def _write(self, nodes: Iterable[Node]) -> _Written:
        nodes = distinct_nodes(nodes)
        if not nodes:
            return True
        if (key := frozenset(nodes)) in self._written:
            if key in self._unfinished:
                self._recursive.add(key)
            return self._written[key]
        name = str(len(self._written))
        self._written[key] = {"$ref": f"#/$defs/{name}"}
        self._unfinished.add(key)
        options: dict[str, _Written] = {}
        has_containers = False
        for case in self._solver.cases(nodes):
            arrays = self._write_array(case) if "array" in case.kinds else False
            objects = self._write_object(case) if "object" in case.kinds else False
            has_containers |= bool(arrays or objects)
            for option in filter(None, [*write_scalars(case, self._report), arrays, objects]):
                options[json.dumps(option)] = option
                self._report_each(case, "unenforced")
        schema: _Written = (
            {"anyOf": [*options.values()]} if len(options) > 1 else next(iter(options.values()), False)
        )
        self._unfinished.remove(key)
        if schema and key in self._recursive:
            self._definitions[name] = schema
        elif schema and has_containers:  # equal ones share a definition
            name = self._names.setdefault(json.dumps(schema), name)
            self._definitions[name] = schema
            self._written[key] = {"$ref": f"#/$defs/{name}"}
        else:
            self._written[key] = schema
        return self._written[key]

    def _write_array(self, case: Case) -> _Written:
        least, most = case.least("minItems"), case.most("maxItems")
        items: list[_Written] = []
        while len(items) <= case.num_prefix_items and len(items) < most:
            if not (item := self._write(case.item_nodes(len(items)))):
                most = len(items)
                break
            items.append(item)
        if least > most:
            return False
        for _, part in case.each("contains"):
            if part.keywords.get("minContains", 1) or "maxContains" in part.keywords:
                self._report(part.place("contains"))
        if most > 1 and (unique := [part for is_wanted, part in case.each("uniqueItems") if is_wanted]):
            if (listed := self._unique_arrays(case, least, most)) is not None:
                return bool(listed) and {"enum": listed}
            self._report(unique[0].place("uniqueItems"))
        schema = {"type": "array", "minItems": least, "items": items.pop() if len(items) < most else False}
        if items:
            schema["prefixItems"] = items
        return schema | ({"maxItems": most} if most < _LONGEST_CONTAINER else {})

    def _unique_arrays(self, case: Case, least: int, most: float) -> list[tuple[Any, ...]] | None:
        """All the arrays without a repeated item, if they are few."""
        nodes = case.item_nodes(0)
        values = None if case.num_prefix_items or not self._solver.may_split else self._listed_values(nodes)
        if values is None:
            return None
        lengths = range(least, int(min(most, len(values))) + 1)
        arrays = (array for length in lengths for array in itertools.permutations(values, length))
        listed = list(itertools.islice(arrays, _MAX_LISTED_ARRAYS + 1))
        return listed if len(listed) <= _MAX_LISTED_ARRAYS else None

    def _listed_values(self, nodes: list[Node]) -> list[Any] | None:
        """The values that the nodes allow, if an `enum` lists them."""
        cases = self._solver.cases(nodes)
        if any(case.values is None for case in cases):
            return None
        values = dict.fromkeys(value for case in cases for value in case.values or ())
        return [value for _, value in values if self._allows(nodes, value)]

    def _allows(self, nodes: list[Node], value: Any) -> bool:
        return not nodes or bool(self._write([one_of_values([value]), *nodes]))

    def _write_object(self, case: Case) -> _Written:
        name_nodes = [node for node, _ in case.each("propertyNames")]
        listed_names = self._listed_values([_A_STRING, *name_nodes]) if name_nodes else None
        properties: dict[str, _Written] = {}
        for name in case.names | dict.fromkeys(listed_names or ()):
            properties[name] = self._allows(name_nodes, name) and self._write(case.property_nodes(name))
            if name in case.required and not properties[name]:
                return False
        others: Schema = (
            {"additionalProperties": False}
            if listed_names is not None
            else self._other_keys(case, name_nodes)
        )
        has_others = any(others.get("patternProperties", {}).values()) or bool(others["additionalProperties"])
        self._has_keys_beside_names |= bool(others["additionalProperties"] and (properties or case.patterns))
        optional = [name for name, schema in properties.items() if schema and name not in case.required]
        if len(optional) > MAX_OPTIONAL_PROPERTIES:
            place = (case.each("properties") or case.each("propertyNames"))[0][1].place("the object")
            raise ValueError(
                f"{place} has {len(optional)} optional properties; the limit is {MAX_OPTIONAL_PROPERTIES}"
            )
        schema = {"type": "object", "properties": properties, "required": list(case.required), **others}
        return self._with_counts(schema, case, optional, has_others)

    def _with_counts(self, schema: Schema, case: Case, optional: list[str], has_others: bool) -> _Written:
        """llguidance counts either the undeclared keys, or up to one of the optional ones."""
        num_required, num_free = len(case.required), math.inf if has_others else len(optional)
        least, most = case.least("minProperties") - num_required, case.most("maxProperties") - num_required
        if least > num_free or most < 0:
            return False
        if least == num_free:
            return schema | {"required": schema["required"] + optional}
        if most == 0:
            properties = {name: each for name, each in schema["properties"].items() if name in case.required}
            return schema | {"properties": properties, "patternProperties": {}, "additionalProperties": False}
        has_one = bool(optional) and not has_others and not case.patterns
        if most < min(num_free, _LONGEST_CONTAINER):
            if not optional or (has_one and most == 1):
                schema["maxProperties"] = num_required + most
            else:
                self._report_each(case, "maxProperties")
        if least > 0:
            if not optional or (
                has_one and least == 1 and (most == 1 or len(optional) <= _MAX_CHOICES_OF_ONE)
            ):
                schema["minProperties"] = num_required + least
                if least > 1:
                    self._approximate[case.each("minProperties")[0][1].place("minProperties")] = None
            else:
                self._report_each(case, "minProperties")
        return schema

    def _other_keys(self, case: Case, name_nodes: list[Node]) -> Schema:
        """`patternProperties` and `additionalProperties`, for the keys that aren't among the names."""
        try:
            cases = self._solver.cases([_A_STRING, *name_nodes])
            for each in cases:
                self._report_each(each, "unenforced")
            return self._keys_within(
                case, terms.union(*(string_language(each, self._report) for each in cases))
            )
        except UnsupportedRegex:
            self._report_each(case, "propertyNames")
        try:
            return self._keys_within(case, terms.ANYTHING)
        except UnsupportedRegex:
            self._report_each(case, "patternProperties")
        return {"additionalProperties": self._write([])}

    def _keys_within(self, case: Case, allowed: terms.Term) -> Schema:
        """llguidance needs patterns that don't overlap, and would apply one to a name a second time."""

        def value_for(matched: Iterable[str]) -> _Written:
            return self._write(
                [FALSE] if case.is_closed and not matched else case.member_nodes(None, matched)
            )

        def unnamed(pattern: str) -> str:
            if not (names := [terms.literal(name) for name in case.names if pattern_matches(pattern, name)]):
                return pattern
            keys = terms.intersection(read_regex(pattern, search=True), terms.complement(terms.union(*names)))
            return write_pattern(keys)

        if allowed is terms.ANYTHING and not _keys_problem(case.patterns):
            by_pattern = {unnamed(pattern): value_for([pattern]) for pattern in case.patterns}
            if not _keys_problem(by_pattern):
                return {"patternProperties": by_pattern, "additionalProperties": value_for([])}
        if len(case.patterns) > _MAX_OVERLAPPING_PATTERNS:
            raise UnsupportedRegex
        languages = {pattern: read_regex(pattern, search=True) for pattern in case.patterns}
        allowed = terms.intersection(allowed, terms.complement(terms.union(*map(terms.literal, case.names))))
        by_pattern = {}
        for size in range(len(languages) + 1):
            for matched in itertools.combinations(languages, size):
                sides = (
                    each if name in matched else terms.complement(each) for name, each in languages.items()
                )
                keys = terms.intersection(allowed, *sides)
                keys = without_set_operations(keys) if keys.kind == "intersection" else keys
                if keys is not terms.NOTHING and (value := value_for(matched)):
                    by_pattern[write_pattern(keys)] = value
        if _keys_problem(by_pattern):
            raise UnsupportedRegex
        return {"patternProperties": by_pattern, "additionalProperties": False}


def _keys_problem(patterns: Iterable[str]) -> str:
    by_pattern = {pattern: {"type": "null"} for pattern in patterns}
    return schema_problem({"type": "object", "patternProperties": by_pattern}) if by_pattern else ""
