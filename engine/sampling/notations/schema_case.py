"""One way of satisfying a schema: constraints that all apply, with no alternatives left among them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .schema_nodes import ALL_KINDS, FALSE, TRUE, Node, Place, Value
from .schema_patterns import pattern_matches


@dataclass(frozen=True)
class Case:
    kinds: frozenset[str] = ALL_KINDS
    values: dict[Value, None] | None = None  # if they are listed
    parts: tuple[Node, ...] = ()  # of which only the keywords about one kind of value count
    exclusions: tuple[tuple[Node, Place], ...] = ()  # schemas that must not match, still to be worked in

    def with_part(self, node: Node) -> "Case":
        return replace(self, parts=(*self.parts, node))

    def leaving_out(self, place: Place) -> "Case":
        return self.with_part(Node({"unenforced": True}, place))

    def each(self, keyword: str) -> list[tuple[Any, Node]]:
        """Every value of the keyword, with the part that has it."""
        return [(part.keywords[keyword], part) for part in self.parts if keyword in part.keywords]

    def least(self, keyword: str) -> Any:
        return max((value for value, _ in self.each(keyword)), default=0)

    def most(self, keyword: str) -> Any:
        return min((value for value, _ in self.each(keyword)), default=math.inf)

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for names, _ in self.each("required") for name in names)

    @cached_property
    def names(self) -> dict[str, None]:
        """The properties that are mentioned, in the order in which a reply has them."""
        return dict.fromkeys(name for names, _ in self.each("properties") for name in names) | self.required

    @cached_property
    def patterns(self) -> list[str]:
        return list(
            dict.fromkeys(each for patterns, _ in self.each("patternProperties") for each in patterns)
        )

    @cached_property
    def is_closed(self) -> bool:
        """Whether the only keys are the names, and those that match a pattern.

        JSON Schema allows others by default, but a small model then invents keys until its tokens run out.
        So an object that declares its keys has no others, unless it says that it may.
        """
        additional = [node for node, _ in self.each("additionalProperties")]
        if additional or self.each("propertyNames"):
            return FALSE in additional
        declarations = self.each("properties") + self.each("patternProperties")
        declares_keys = any(declared and part.origin is None for declared, part in declarations)
        return declares_keys and bool(self.patterns or self.least("minProperties") <= len(self.names))

    def property_nodes(self, name: str) -> list[Node]:
        return self.member_nodes(name, [each for each in self.patterns if pattern_matches(each, name)])

    def member_nodes(self, name: str | None, matched_patterns: Iterable[str]) -> list[Node]:
        """What applies to the value of a key."""
        nodes = []
        for keywords in (part.keywords for part in self.parts):
            by_pattern = keywords.get("patternProperties", {})
            found = [by_pattern[pattern] for pattern in matched_patterns if pattern in by_pattern]
            if name in keywords.get("properties", ()):
                found.insert(0, keywords["properties"][name])
            nodes += found or [keywords.get("additionalProperties", TRUE)]
        return nodes

    @cached_property
    def num_prefix_items(self) -> int:
        return max((len(nodes) for nodes, _ in self.each("prefixItems")), default=0)

    def item_nodes(self, index: int) -> list[Node]:
        nodes = []
        for keywords in (part.keywords for part in self.parts):
            prefix = keywords.get("prefixItems", ())
            nodes.append(prefix[index] if index < len(prefix) else keywords.get("items", TRUE))
        return nodes
