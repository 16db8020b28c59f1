"""Works references, `allOf`, `anyOf`, `oneOf`, `not` and conditions into a plain list of cases."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from .backend import MAX_OPTIONAL_PROPERTIES
from .schema_case import Case
from .schema_nodes import ALL_KINDS, ARRAY, FALSE, NUMBER, OBJECT, STRING, TRUE, Node, Place, Value, negation
from .schema_patterns import is_enforced_format

_MAX_COMBINATIONS = 4096  # of the alternatives of several `anyOf`
_MAX_SPLIT_CASES = 128
_MAX_PAIRED_ALTERNATIVES = 8
_MAX_WORK = 60_000  # on negations and conditions: about a second
_COUNTS = [("Length", STRING), ("Items", ARRAY), ("Properties", OBJECT)]
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}


def distinct_nodes(nodes: Iterable[Node]) -> tuple[Node, ...]:
    """Without those that say nothing, and with a bare reference replaced by what it names."""
    found = {}
    for node in nodes:
        if node.keywords.keys() == {"$ref"}:
            found.update(dict.fromkeys(node.keywords["$ref"]))
        elif node.keywords:
            found[node] = None
    return tuple(found)


class Solver:
    """The cases allow what the schema allows, and more only where they name what they leave out."""

    def __init__(self, may_split: bool) -> None:
        self.may_split = may_split  # whether a negation or a condition may multiply the cases
        self._work_left = _MAX_WORK
        self._solved: dict[frozenset[Node], list[Case] | None] = {}

    def cases(self, nodes: Iterable[Node]) -> list[Case]:
        """The ways of satisfying all the nodes."""
        return self._solve(distinct_nodes(nodes)) or []

    def is_impossible(self, nodes: Iterable[Node]) -> bool:
        """False may also mean that it isn't known."""
        return self._solve(distinct_nodes(nodes)) == []

    def _solve(self, nodes: tuple[Node, ...]) -> list[Case] | None:
        if (key := frozenset(nodes)) not in self._solved:
            self._solved[key] = None  # while a recursive schema asks about itself
            cases = [Case()]
            for node in nodes:
                cases = self._apply(node, cases, ())
            self._solved[key] = self._without_exclusions(self._possible(cases))
        return self._solved[key]

    def _apply(self, node: Node, cases: list[Case], within: tuple[Node, ...]) -> list[Case]:
        if node in within:
            raise ValueError(f"{node.place('the schema')} refers to itself without going into a value")
        within = (*within, node)
        keywords = node.keywords
        cases = [narrowed for case in cases if (narrowed := _narrowed(case, keywords)).kinds]
        if "unevaluatedProperties" in keywords or "unevaluatedItems" in keywords:
            return [
                result.with_part(_for_unevaluated(keywords, Case(parts=result.parts[len(case.parts) :])))
                for case in cases
                for result in self._apply_keywords(node, [case], within)
            ]
        return self._apply_keywords(node, cases, within)

    def _apply_keywords(self, node: Node, cases: list[Case], within: tuple[Node, ...]) -> list[Case]:
        # A reply has its properties in the order in which they are met, which is also llguidance's.
        own_turn = next(
            (each for each in node.keywords if each in ("properties", "additionalProperties")), None
        )
        if own_turn is None:
            cases = [case.with_part(node) for case in cases]
        for keyword, value in node.keywords.items():
            match keyword:
                case _ if keyword == own_turn:
                    cases = [case.with_part(node) for case in cases]
                case "allOf" | "$ref" | "const":
                    for child in value:
                        cases = self._apply(child, cases, within)
                case "anyOf" | "oneOf" if len(cases) > 1 and len(cases) * len(value) > _MAX_COMBINATIONS:
                    cases = [case.leaving_out(node.place(keyword)) for case in cases]
                case "anyOf":
                    cases = self._apply_any(value, cases, within)
                case "oneOf":
                    cases = self._apply_one(value, cases, within, node.place(keyword))
                case "not":
                    cases = [_excluding(case, [value], node.place(keyword)) for case in cases]
        for place, alternatives in node.keywords.get("conditions", ()):
            split = self._apply_any(alternatives, cases, within) if self._spend(cases) else None
            fits = split is not None and self._fits(split, cases)
            cases = split or [] if fits else [case.leaving_out(place) for case in cases]
        return cases

    def _apply_any(self, options: list[Node], cases: list[Case], within: tuple[Node, ...]) -> list[Case]:
        return [case for option in options for case in self._possible(self._apply(option, cases, within))]

    def _apply_one(
        self, options: list[Node], cases: list[Case], within: tuple[Node, ...], place: Place
    ) -> list[Case]:
        groups = [self._apply_any([option], cases, within) for option in options]
        if self._are_tagged(groups):
            return [case for group in groups for case in group]
        possible = [option for option, group in zip(options, groups, strict=True) if group]
        return [
            _excluding(case, possible[:index] + possible[index + 1 :], place)
            for index, group in enumerate(filter(None, groups))
            for case in group
        ]

    def _are_tagged(self, groups: list[list[Case]]) -> bool:
        """Whether the groups differ in their values, or in a property's. Comparing pairs is slower."""
        cases = [case for group in groups for case in group]
        if not all(case.kinds == OBJECT for case in cases):
            return _have_distinct_values(groups)
        return any(
            all(name in case.required for case in cases)
            and _have_distinct_values(
                [tag for case in group for tag in self.cases(case.property_nodes(name)) or [Case()]]
                for group in groups
            )
            for name in (cases[0].required if cases else ())
        )

    def _possible(self, cases: Iterable[Case]) -> list[Case]:
        """Drops the kinds that plainly contradict themselves, and the cases that have no other."""
        results = []
        for case in cases:
            kinds = case.kinds
            for name, kind in _COUNTS:
                if kind <= kinds and case.least(f"min{name}") > case.most(f"max{name}"):
                    kinds -= kind
            if kinds & NUMBER and _has_no_numbers(case):
                kinds -= NUMBER
            if "object" in kinds and any(self.is_impossible(case.property_nodes(n)) for n in case.required):
                kinds -= OBJECT
            num_items = min(case.least("minItems"), case.num_prefix_items + 1) if "array" in kinds else 0
            if any(self.is_impossible(case.item_nodes(index)) for index in range(num_items)):
                kinds -= ARRAY
            if kinds:
                results.append(case if kinds == case.kinds else _narrowed(case, {"type": kinds}))
        return results

    def _without_exclusions(self, cases: list[Case]) -> list[Case]:
        while any(case.exclusions for case in cases):
            splits = [self._exclude_first(case) for case in cases]
            fits = self._fits([case for split in splits for case in split], cases)
            cases = [
                result
                for case, split in zip(cases, splits, strict=True)
                for result in (split if fits or len(split) <= 1 else [_giving_up(case)])
            ]
        return cases

    def _exclude_first(self, case: Case) -> list[Case]:
        if not case.exclusions:
            return [case]
        if not self._spend([case]):
            return [_giving_up(case)]
        node, place = case.exclusions[0]
        case = replace(case, exclusions=case.exclusions[1:])
        if not self._possible(self._apply(node, [case], ())):
            return [case]
        violations = [Node(each, place) for each in self._violations(node.keywords, case, place)]
        self._spend([case] * len(violations))
        split = self._apply_any(violations, [case], ())
        return _without_undeclared_keys(split, case) if case.is_closed else split

    def _violations(self, keywords: dict[str, Any], case: Case, place: Place) -> Iterator[dict[str, Any]]:
        """Schemas that, between them, match what the keywords don't, as far as the case goes."""
        for keyword, value in keywords.items():
            match keyword:
                case "type":
                    yield {"type": ALL_KINDS - value}
                case "enum":
                    yield {"notEnum": value}
                case "notEnum":
                    yield {"enum": value}
                case "not":
                    yield {"allOf": [value]}
                case "allOf" | "$ref" | "const":
                    yield from ({"not": child} for child in value)
                case "anyOf" | "oneOf":
                    yield {"allOf": [negation(child, place) for child in value]}
                    if keyword == "oneOf" and len(value) > _MAX_PAIRED_ALTERNATIVES:
                        yield {"unenforced": True}
                    elif keyword == "oneOf":
                        yield from ({"allOf": list(pair)} for pair in itertools.combinations(value, 2))
                case "conditions":
                    yield from ({"allOf": [negation(child, place) for child in each]} for _, each in value)
                case "pattern":
                    yield {"type": STRING, "notPattern": value}
                case "format" if is_enforced_format(value):
                    yield {"type": STRING, "unenforced": True}
                case "multipleOf":
                    yield {"type": NUMBER, "unenforced": True}
                case _ if keyword in _OPPOSITE_BOUNDS:
                    yield {"type": NUMBER, _OPPOSITE_BOUNDS[keyword]: value}
        if "array" in case.kinds:
            yield from ({"type": ARRAY, **each} for each in self._array_violations(keywords, case, place))
        if "object" in case.kinds:
            if absent := _undeclared_requirement(keywords, case):
                yield {"type": OBJECT, "properties": absent}
                keywords = {
                    keyword: value for keyword, value in keywords.items() if "Properties" not in keyword
                }
            else:
                yield from (
                    {"type": OBJECT, **each} for each in self._object_violations(keywords, case, place)
                )
        for name, kind in _COUNTS:
            if keywords.get(f"min{name}"):
                yield {"type": kind, f"max{name}": keywords[f"min{name}"] - 1}
            if f"max{name}" in keywords:
                yield {"type": kind, f"min{name}": keywords[f"max{name}"] + 1}

    def _array_violations(
        self, keywords: dict[str, Any], case: Case, place: Place
    ) -> Iterator[dict[str, Any]]:
        other = Case(parts=(Node(keywords),))
        num_listed = max(case.num_prefix_items, other.num_prefix_items)
        for index in range(num_listed + 1):
            (wanted,), own = other.item_nodes(index), case.item_nodes(index)
            if not wanted.keywords or self.is_impossible([*own, negation(wanted, place)]):
                continue
            if index < num_listed or self.is_impossible([*own, wanted]):
                yield {"minItems": index + 1, "prefixItems": [*[TRUE] * index, negation(wanted, place)]}
            else:
                yield {"minItems": index + 1, "unenforced": True}
        if keywords.get("uniqueItems") or keywords.keys() & {"contains", "unevaluatedItems"}:
            yield {"unenforced": True}

    def _object_violations(
        self, keywords: dict[str, Any], case: Case, place: Place
    ) -> Iterator[dict[str, Any]]:
        other = Case(parts=(Node(keywords),))
        yield from ({"properties": {name: FALSE}} for name in other.required)
        for name in case.names | other.names:
            for wanted in distinct_nodes(other.property_nodes(name)):
                yield {"required": [name], "properties": {name: negation(wanted, place)}}
        limits_other_keys = other.patterns or distinct_nodes(other.member_nodes(None, ()))
        has_other_keys = case.patterns or not case.is_closed
        if (limits_other_keys and has_other_keys) or keywords.keys() & {
            "propertyNames",
            "unevaluatedProperties",
        }:
            yield {"unenforced": True}

    def _spend(self, cases: list[Case]) -> bool:
        self._work_left -= sum(4 + len(case.parts) * (1 + len(case.required)) // 8 for case in cases)
        return self._work_left > 0

    def _fits(self, split: list[Case], unsplit: list[Case]) -> bool:
        """The parser follows all the cases at once, with an item for each property that may come next."""
        if len(split) <= len(unsplit):
            return True
        width = sum(1 + len(case.names) - len(case.required) for case in split)
        return self.may_split and len(split) <= _MAX_SPLIT_CASES and width <= MAX_OPTIONAL_PROPERTIES // 2


def _narrowed(case: Case, keywords: dict[str, Any]) -> Case:
    kinds, values = case.kinds & keywords.get("type", ALL_KINDS), case.values
    if "enum" in keywords or values is not None:
        listed: list[dict[Value, None]] = [
            each for each in (values, keywords.get("enum")) if each is not None
        ]
        refused = [each for each, _ in case.each("notEnum")] + [keywords.get("notEnum", ())]
        fewer, more = min(listed, key=len), max(reversed(listed), key=len)
        values = {v: None for v in fewer if v in more and v[0] in kinds and not any(v in r for r in refused)}
        kinds = frozenset(kind for kind, _ in values)
    return Case(kinds, values, case.parts, case.exclusions)


def _excluding(case: Case, nodes: list[Node], place: Place) -> Case:
    referents = [(distinct_nodes([node]) or (TRUE,))[0] for node in nodes]
    return replace(case, exclusions=(*case.exclusions, *((node, place) for node in referents)))


def _giving_up(case: Case) -> Case:
    """Leaves out the keyword behind the first exclusion."""
    place = case.exclusions[0][1]
    others = tuple(exclusion for exclusion in case.exclusions if exclusion[1] != place)
    return replace(case, exclusions=others).leaving_out(place)


def _without_undeclared_keys(split: list[Case], closed: Case) -> list[Case]:
    """A closed object takes a key that it doesn't declare only if it has no other way."""
    trimmed = [
        each if each.required.keys() <= closed.names.keys() else _narrowed(each, {"type": ALL_KINDS - OBJECT})
        for each in split
    ]
    return (
        [each for each in trimmed if each.kinds] if any("object" in each.kinds for each in trimmed) else split
    )


def _undeclared_requirement(keywords: dict[str, Any], case: Case) -> dict[str, Node]:
    """A required property that no reply of this case would have anyway, as a constraint that it is absent."""
    if case.is_closed and not case.patterns:
        for name in keywords.get("required", ()):
            if name not in case.names:
                return {name: FALSE}
    return {}


def _have_distinct_values(groups: Iterable[list[Case]]) -> bool:
    seen: set[Value] = set()
    for group in groups:
        values = {value for case in group for value in case.values or ()}
        if any(case.values is None for case in group) or not seen.isdisjoint(values):
            return False
        seen |= values
    return True


def _has_no_numbers(case: Case) -> bool:
    lows, highs = (
        [(bound, keyword.startswith("exclusive")) for keyword in keywords for bound, _ in case.each(keyword)]
        for keywords in (["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"])
    )
    return any(
        low > high or (low == high and (is_above or is_below))
        for (low, is_above), (high, is_below) in itertools.product(lows, highs)
    )


def _for_unevaluated(keywords: dict[str, Any], evaluated: Case) -> Node:
    """The `additionalProperties` and `items` that do the same, now that the subschemas are chosen."""
    same: dict[str, Any] = {}
    if "unevaluatedProperties" in keywords and not evaluated.each("additionalProperties"):
        same["properties"] = {name: TRUE for names, _ in evaluated.each("properties") for name in names}
        same["patternProperties"] = dict.fromkeys(evaluated.patterns, TRUE)
        same["additionalProperties"] = keywords["unevaluatedProperties"]
    if "unevaluatedItems" in keywords and not evaluated.each("items"):
        same |= {"prefixItems": [TRUE] * evaluated.num_prefix_items, "items": keywords["unevaluatedItems"]}
    return Node(same)
