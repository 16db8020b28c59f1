"""From a grammar in any notation to llguidance's definition of it."""

import contextlib
import json
import re
from typing import Any

from .backend import ArgumentSyntax, SchemaSource, Source, definition_problem
from .gbnf import gbnf_to_lark
from .lark_pattern import lark_to_pattern
from .lark_writer import write_lark
from .regex_reader import UnsupportedRegex, read_regex

_MAX_WARNINGS = 100
_LARK = re.compile(r"(?m)^[ \t]*(%llguidance\b|[?!]?start[ \t]*:(?!:=))")


def translate(source: Source) -> tuple[str, list[str]]:
    """The definition, and a warning for each keyword that it doesn't enforce."""
    grammars: list[dict[str, Any]] = [] if source["kind"] == "json_schema" else [_from_text(source)]
    warnings: list[str] = []
    for index, each in enumerate(source["schemas"]):
        prefix = each["label"] and f"{each['label'][:200]}: "
        try:
            grammar, places = _from_schema(each, source["token_ids"])
        except ValueError as error:
            if not each["is_optional"]:
                raise ValueError(f"{prefix}{error}") from error
            warnings.append(f"{prefix}the schema is not enforced: {str(error)[:500]}")
            any_object = each | {"text": '{"type": "object"}', "lark_by_property": {}}
            grammar, places = _from_schema(any_object, source["token_ids"])
        grammars.append({"name": f"schema_{index}", **grammar})
        warnings += [f"{prefix}{place} is not enforced" for place in places]
    if len(warnings) > _MAX_WARNINGS:
        warnings[_MAX_WARNINGS:] = [f"{len(warnings) - _MAX_WARNINGS} more keywords are not enforced"]
    return json.dumps({"grammars": grammars}), warnings


def _from_schema(source: SchemaSource, token_ids: dict[str, int]) -> tuple[dict[str, Any], list[str]]:
    from .arguments import write_arguments
    from .schema_writer import rewrite_schema  # other notations needn't wait for its imports

    if not isinstance(schema := json.loads(source["text"]), dict):
        raise ValueError("a JSON schema must be an object")
    unenforced = []
    for name, lark in source["lark_by_property"].items():
        try:
            schema["properties"][name]["pattern"] = lark_to_pattern(lark)
        except UnsupportedRegex as reason:
            unenforced.append(f"the grammar ({reason})")
    rewritten, places, approximate = rewrite_schema(schema)
    unenforced += map(str, places)
    grammar: dict[str, Any] = {"json_schema": rewritten}
    if source["syntax"]:
        lark, keywords = write_arguments(rewritten, ArgumentSyntax(*source["syntax"]), token_ids)
        grammar, unenforced = {"lark_grammar": lark}, unenforced + keywords
    if unenforced and source["strict"]:
        raise ValueError(f"strict is set, but these can't be enforced: {', '.join(unenforced[:20])}")
    return grammar, [*unenforced, *map(str, approximate)]


def _from_text(source: Source) -> dict[str, Any]:
    text = source["text"]
    match source["kind"]:
        case "choice":
            choices = " | ".join(json.dumps(each, ensure_ascii=False) for each in json.loads(text))
            lark = "start: CHOICE\nCHOICE: " + choices.replace("\x7f", r"\u007f")
        case "regex":
            return _from_regex(text)
        case _:
            lark = text.removeprefix("\ufeff")
            if not _LARK.search(lark):
                lark = gbnf_to_lark(lark, source["token_ids"], source["eos_token_ids"])
            elif not source["schemas"]:
                # In `start: /a+/ "a"` the lexer never leaves /a+/, and llguidance would force "a" for ever.
                lark += '\n%llguidance {"no_forcing": true}'
    return {"lark_grammar": lark}


def _from_regex(text: str) -> dict[str, Any]:
    from llguidance import LLMatcher

    definition = LLMatcher.grammar_from_regex(text)
    if definition_problem(definition):
        with contextlib.suppress(UnsupportedRegex):  # llguidance will then say what is wrong
            return {"lark_grammar": write_lark(read_regex(text, search=False), {})}
    grammar: dict[str, Any] = json.loads(definition)["grammars"][0]
    return grammar
