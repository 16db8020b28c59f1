"""What a translation starts from, and the options and limits with which llguidance is asked about it."""

import json
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

if TYPE_CHECKING:
    from llguidance import LLParserLimits

Schema = dict[str, Any]

# One space after a comma or a colon, and nowhere else: models can't loop on whitespace, and whole runs
# of punctuation and keys are forced, which is what lets the engine jump over them.
JSON_LAYOUT: dict[str, Any] = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
INTERSECTED = "an intersection of patterns"  # a comment in a definition that holds one of our making
MAX_OPTIONAL_PROPERTIES = 1000  # of one object; each takes five items in a row of the parser


class ArgumentSyntax(NamedTuple):
    """How a model writes the arguments of a call, where that isn't as a JSON object."""

    # raw: a string as it is, and the rest as JSON. quoted: JSON with bare keys, and strings that are
    # unescaped between two of `quote`. python: Python's literals.
    values: Literal["raw", "quoted", "python"]
    key_opening: str = ""
    key_closing: str = ""
    value_closing: str = ""
    separator: str = ""
    quote: str = ""
    sorts_keys: bool = False


class SchemaSource(TypedDict):
    label: str  # what messages call it; empty for a grammar's only schema
    text: str
    strict: bool
    syntax: ArgumentSyntax | None
    lark_by_property: dict[str, str]
    is_optional: bool


class Source(TypedDict):
    kind: str
    text: str  # a grammar in Lark calls the schemas @schema_0, @schema_1 and so on
    schemas: list[SchemaSource]
    token_ids: dict[str, int]
    eos_token_ids: list[int]


def parser_limits(definition: str) -> "LLParserLimits":
    """A mask can't be interrupted, so these bound how long one holds up a step."""
    from llguidance import LLParserLimits

    # Intersections need more work for a mask. Fewer states then bound the text that one mask can force.
    fuel, states = (1_000_000, 60_000) if INTERSECTED in definition else (None, None)
    return LLParserLimits(
        max_items_in_row=6000,
        step_max_items=150_000,
        step_lexer_fuel=fuel,
        max_lexer_states=states,
        verbose_errors=False,
    )


def definition_problem(definition: str) -> str:
    """Why llguidance refuses a grammar, if it does."""
    from llguidance import LLMatcher

    return LLMatcher.validate_grammar(definition, limits=parser_limits(definition))


def schema_problem(schema: Any) -> str:
    return _remembered_problem(json.dumps({"grammars": [{"json_schema": schema}]}))


_remembered_problem = cache(definition_problem)


def is_unsatisfiable(problem: str) -> bool:
    return "Unsatisfiable schema" in problem
