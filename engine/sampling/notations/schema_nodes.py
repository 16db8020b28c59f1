"""Reads a JSON schema of any draft into nodes that spell each constraint one way."""

import math
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Any, NamedTuple

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

# The kinds of JSON value. Unlike the types, they don't overlap: a fraction is a number that is no integer.
KINDS = ("null", "boolean", "integer", "fraction", "string", "array", "object")
ALL_KINDS, NUMBER = frozenset(KINDS), frozenset({"integer", "fraction"})
STRING, ARRAY, OBJECT = frozenset({"string"}), frozenset({"array"}), frozenset({"object"})
_TYPES = {**{kind: frozenset({kind}) for kind in KINDS if kind != "fraction"}, "number": NUMBER}

Value = tuple[str, Any]  # a scalar with its kind, without which True would equal 1


class Place(NamedTuple):
    keyword: str
    path: str  # of the schema that has it, as a JSON pointer

    def __str__(self) -> str:
        return f"{self.keyword} at {self.path}"


class Node:
    """A schema. Its keywords are JSON Schema's, with nodes for subschemas, but for these:

    `type` is a set of kinds, and `enum` a dict of values. `allOf`, `$ref` and `const` are lists of nodes that
    all apply. `conditions` lists `if` and the dependencies, each as its place and its alternatives. `notEnum`
    and `notPattern` are negations, and `unenforced` stands for a constraint that was left out.
    """

    def __init__(self, keywords: dict[str, Any], origin: Place | None = None) -> None:
        self.keywords = keywords
        self.origin = origin  # of a node that stands for another keyword

    def place(self, keyword: str) -> Place:
        return self.origin or Place(keyword, "#")


TRUE, FALSE = Node({}), Node({"type": frozenset()})


@cache
def negation(node: Node, origin: Place) -> Node:
    return Node({"not": node}, origin)


def scalar(value: Any) -> Value:
    if isinstance(value, bool | str) or value is None:
        return {bool: "boolean", str: "string"}.get(type(value), "null"), value
    return "integer" if isinstance(value, int) or value.is_integer() else "fraction", value


def one_of_values(values: Iterable[Any], origin: Place | None = None) -> Node:
    scalars: dict[Value, None] = {}
    options = []
    for value in values:
        if isinstance(value, dict):
            members = {name: one_of_values([member], origin) for name, member in value.items()}
            shape = {"properties": members, "required": list(value), "additionalProperties": FALSE}
            options.append(Node({"type": OBJECT, **shape}, origin))
        elif isinstance(value, list):
            items = [one_of_values([item], origin) for item in value]
            shape = {"prefixItems": items, "minItems": len(value), "maxItems": len(value)}
            options.append(Node({"type": ARRAY, **shape}, origin))
        else:
            scalars[scalar(value)] = None
    listed = Node({"enum": scalars}, origin)
    return Node({"anyOf": [listed, *options]}, origin) if options else listed


def read_schema(schema: dict[str, Any]) -> Node:
    return _Document(schema).root


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and not math.isnan(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and scalar(value)[0] == "integer"


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_a(*types: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, types)


_COUNT, _SCHEMA = (_is_count, "an integer from 0"), (_is_a(dict, bool), "a schema")
_TEXT, _LIST, _MAP = (_is_a(str), "a string"), (_is_a(list), "an array"), (_is_a(dict), "an object")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
# Each keyword that constrains: the kinds that it applies to, a test of its value, and the test in words.
_KEYWORDS: dict[str, tuple[frozenset[str], Callable[[Any], bool], str]] = {
    keyword: (kinds, *form)
    for kinds, form, keywords in [
        (ALL_KINDS, _TEXT, _REFERENCES),
        (ALL_KINDS, _LIST, ["allOf", "anyOf", "oneOf", "enum"]),
        (ALL_KINDS, _SCHEMA, ["not", "if", "then", "else"]),
        (ALL_KINDS, (_is_a(object), ""), ["const"]),
        (NUMBER, (_is_number, "a number"), ["minimum", "maximum", "multipleOf"]),
        (NUMBER, (_is_a(int, float), "a number"), ["exclusiveMinimum", "exclusiveMaximum"]),
        (STRING, _COUNT, ["minLength", "maxLength"]),
        (STRING, _TEXT, ["pattern", "format"]),
        (ARRAY, _COUNT, ["minItems", "maxItems", "minContains", "maxContains"]),
        (ARRAY, _SCHEMA, ["contains", "unevaluatedItems"]),
        (ARRAY, _LIST, ["prefixItems"]),
        (ARRAY, (_is_a(dict, bool, list), "a schema"), ["items"]),
        (ARRAY, (_is_a(bool), "true or false"), ["uniqueItems"]),
        (OBJECT, _COUNT, ["minProperties", "maxProperties"]),
        (OBJECT, _SCHEMA, ["additionalProperties", "unevaluatedProperties", "propertyNames"]),
        (OBJECT, _MAP, ["properties", "patternProperties", *_DEPENDENCIES]),
        (OBJECT, (_is_names, "an array of strings"), ["required"]),
    ]
    for keyword in keywords
}


class _Document:
    def __init__(self, schema: dict[str, Any]) -> None:
        self.draft = specification_with(str(schema.get("$schema")), default=DRAFT202012)
        self._nodes: dict[int, Node] = {}
        self._parents: dict[int, tuple[int, str | int]] = {}
        pending: list[Any] = [schema]
        for parent in pending:
            for key, child in parent.items() if isinstance(parent, dict) else enumerate(parent):
                if isinstance(child, dict | list):
                    self._parents[id(child)] = id(parent), key
                    pending.append(child)
        # The registry is empty and retrieves nothing, so only references within the schema resolve.
        registry: Registry[Any] = Registry().with_resource("", self.draft.create_resource(schema))
        self.root = self.node(schema, registry.resolver())

    def node(self, schema: dict[str, Any] | bool, resolver: Any, is_entered: bool = False) -> Node:
        if isinstance(schema, bool):
            return TRUE if schema else FALSE
        if id(schema) not in self._nodes:
            if not is_entered and any(isinstance(schema.get(key), str) for key in ("$id", "id")):
                resolver = resolver.in_subresource(self.draft.create_resource(schema))
            self._nodes[id(schema)] = _WrittenNode(self, schema, resolver)
        return self._nodes[id(schema)]

    def path(self, schema: dict[str, Any]) -> str:
        steps, identity = [], id(schema)
        while identity in self._parents:
            identity, key = self._parents[identity]
            steps.append(str(key)[:100].replace("~", "~0").replace("/", "~1"))
        return "/".join(["#", *reversed(steps)])


class _WrittenNode(Node):
    """Read when first needed, so that references may form cycles, and unused definitions cost nothing."""

    origin = None

    def __init__(self, document: _Document, schema: dict[str, Any], resolver: Any) -> None:
        self._document = document
        self._schema = schema
        self._resolver = resolver

    def place(self, keyword: str) -> Place:
        return Place(keyword, self._document.path(self._schema))

    @cached_property
    def keywords(self) -> dict[str, Any]:  # type: ignore[override]
        kinds = self._kinds()
        keywords: dict[str, Any] = {} if kinds == ALL_KINDS else {"type": kinds}
        for keyword, value in self._schema.items():
            if keyword in _KEYWORDS and kinds & _KEYWORDS[keyword][0]:
                _, is_valid, form = _KEYWORDS[keyword]
                if not is_valid(value):
                    raise ValueError(f"{self.place(keyword)} must be {form}")
                self._read(keyword, int(value) if is_valid is _is_count else value, keywords)
        return keywords

    def _kinds(self) -> frozenset[str]:
        written = self._schema.get("type", list(_TYPES))
        names = [written] if isinstance(written, str) else written
        if not (_is_names(names) and _TYPES.keys() >= set(names)):
            wanted = f"one or more of {', '.join(_TYPES)}"
            raise ValueError(f"{self.place('type')} must be {wanted}, not {str(written)[:60]!r}")
        return frozenset().union(*(_TYPES[name] for name in names))

    def _read(self, keyword: str, value: Any, keywords: dict[str, Any]) -> None:
        has_tuple_items = isinstance(self._schema.get("items"), list)
        match keyword:
            case _ if keyword in _REFERENCES:
                keywords.setdefault("$ref", []).append(self._referent(keyword, value))
            case "const" | "enum":
                values = [value] if keyword == "const" else value
                keywords.setdefault("const", []).append(one_of_values(values, self.place(keyword)))
            case "allOf" | "anyOf" | "oneOf":
                keywords[keyword] = [self._child(keyword, each) for each in value]
            case "properties" | "patternProperties":
                keywords[keyword] = {name: self._child(keyword, each) for name, each in value.items()}
            case "items" if has_tuple_items:  # the spelling before 2020
                keywords["prefixItems"] = [self._child(keyword, each) for each in value]
                keywords["items"] = self._child("additionalItems", self._schema.get("additionalItems", True))
            case "prefixItems":
                if self._document.draft is DRAFT202012 and not has_tuple_items:
                    keywords[keyword] = [self._child(keyword, each) for each in value]
            case "exclusiveMinimum" | "exclusiveMaximum" if isinstance(value, bool):  # draft 4's spelling
                if value and _is_number(bound := self._schema.get(keyword[-7:].lower())):
                    keywords[keyword] = bound
            case "if":
                if self._schema.keys() & {"then", "else"}:
                    keywords.setdefault("conditions", []).append(self._conditional())
            case _ if keyword in _DEPENDENCIES:
                conditions = [self._dependency(keyword, name, each) for name, each in value.items()]
                keywords.setdefault("conditions", []).extend(conditions)
            case "then" | "else":
                pass
            case _:
                keywords[keyword] = (
                    self._child(keyword, value) if _KEYWORDS[keyword][2] == "a schema" else value
                )

    def _child(self, keyword: str, schema: Any) -> Node:
        if not isinstance(schema, dict | bool):
            raise ValueError(f"{self.place(keyword)} holds {repr(schema)[:100]}, which is not a schema")
        return self._document.node(schema, self._resolver)

    def _referent(self, keyword: str, reference: str) -> Node:
        try:
            found = self._resolver.lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError):  # the others, for a malformed schema
            found = None
        if found is None or not isinstance(found.contents, dict | bool):
            raise ValueError(f"{self.place(keyword)} names {reference[:100]!r}, which is not in the schema")
        return self._document.node(found.contents, found.resolver, is_entered=True)

    def _conditional(self) -> tuple[Place, list[Node]]:
        place = self.place("if")
        test, then, otherwise = (
            self._child(key, self._schema.get(key, True)) for key in ("if", "then", "else")
        )
        alternatives = [[test, then], [negation(test, place), otherwise]]
        return place, [Node({"allOf": nodes}, place) for nodes in alternatives]

    def _dependency(self, keyword: str, name: str, needs: Any) -> tuple[Place, list[Node]]:
        place = self.place(keyword)
        needs = [needs] if isinstance(needs, str) else needs  # draft 3's spelling
        needed = Node({"required": needs}, place) if _is_names(needs) else self._child(keyword, needs)
        present = {"type": OBJECT, "required": [name], "allOf": [needed]}
        return place, [Node({"properties": {name: FALSE}}, place), Node(present, place)]
