"""Writes a rewritten schema as a Lark grammar, for the arguments of a tool call that aren't JSON."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from .backend import INTERSECTED, ArgumentSyntax, Schema
from .lark_writer import split_at_tokens, write_literal
from .regex_reader import UnsupportedRegex, read_regex
from .regex_writer import write_regex
from .terms import literal

_DATE = r"[0-9]{4}-(?:(?:0[13578]|1[02])-31|(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9]|30))"
_CLOCK = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_CLOCK})"
_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_GROUP = r"[0-9a-fA-F]{1,4}"
_SPAN = r"T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_URI_PART = r"(?:[a-zA-Z0-9._~:\/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*"
# llguidance knows these only inside JSON. Each pattern has the common spellings of its format.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(?:[0-9]+W|{_SPAN}|(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
    rf"(?:{_SPAN})?)",
    "email": rf"[a-zA-Z0-9_%+-]+(?:\.[a-zA-Z0-9_%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": rf"{_GROUP}(?::{_GROUP}){{7}}|"
    rf"(?:{_GROUP}(?::{_GROUP}){{0,3}})?::(?:{_GROUP}(?::{_GROUP}){{0,2}})?",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_PART}(?:#{_URI_PART})?",
}
_ANY_TEXT = "/(?s:.*)/"
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_-]*/"
_EVERY_TYPE: list[Schema] = [
    *({"type": name} for name in ("string", "number", "array")),
    *({"const": value} for value in (True, False, None)),
    {"type": "object", "additionalProperties": True},
]
_REFERENCE = re.compile(r'"#/\$defs/([0-9]+)"')


def write_arguments(
    schema: Schema, syntax: ArgumentSyntax, token_ids: Mapping[str, int]
) -> tuple[str, list[str]]:
    """The grammar, and the keywords that it doesn't enforce."""
    writer = _Writer(schema, syntax, token_ids)
    objects = [each for each in writer.options(schema["allOf"][0]) if each.get("type") == "object"]
    if not objects:
        raise ValueError("no object satisfies the schema")
    start = " | ".join(writer.pairs(each) for each in objects)
    return "\n".join([f"start: {start}", *writer.lines]), list(writer.unenforced)


class _Writer:
    def __init__(self, root: Schema, syntax: ArgumentSyntax, token_ids: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self.unenforced: dict[str, None] = {}
        self._root = root
        self._syntax = syntax
        self._token_ids = token_ids
        self._names: dict[str, str] = {}  # of values' rules, by their schemas' JSON

    def options(self, schema: Schema | bool) -> Iterator[Schema]:
        if isinstance(schema, bool):
            yield from _EVERY_TYPE if schema else ()
        elif "$ref" in schema:
            yield from self.options(self._root["$defs"][schema["$ref"].rpartition("/")[2]])
        elif schema.keys() == {"anyOf"}:
            for each in schema["anyOf"]:
                yield from self.options(each)
        else:
            yield schema

    def pairs(self, schema: Schema) -> str:
        """An object's keys and values, without its brackets."""
        syntax, properties = self._syntax, schema.get("properties", {})
        self.unenforced |= dict.fromkeys(sorted(schema.keys() & {"minProperties", "maxProperties"}))
        separator = self._text(syntax.separator)
        first = following = '""'
        if others := " | ".join(self._undeclared_pairs(schema)):
            pair = self._define(others)
            following = self._define(f"({separator} {pair})*")
            first = f"({pair} {following})?"
        names = sorted(properties, key=str.lower) if syntax.sorts_keys else list(properties)
        for name in reversed([name for name in names if properties[name]]):
            pair = self._pair(self._text(name), properties[name])
            is_required = name in schema.get("required", ())
            first = self._define(f"{pair} {following}" + ("" if is_required else f" | {first}"))
            following = self._define(f"({separator} {pair}){'' if is_required else '?'} {following}")
        return first

    def _undeclared_pairs(self, schema: Schema) -> Iterator[str]:
        free = [_ANY_KEY, *(f"~{self._exactly(name)}" for name in schema.get("properties", ()))]
        for pattern, value in schema.get("patternProperties", {}).items():
            if (matching := self._pattern(pattern, "patternProperties")) is None:
                continue
            if value:
                yield self._pair(self._define(" & ".join([*free, matching]), "T"), value)
            free.append(f"~{matching}")
        if value := schema.get("additionalProperties"):
            yield self._pair(self._define(" & ".join(free), "T"), value)

    def _pair(self, key: str, schema: Schema | bool) -> str:
        opening, closing = self._text(self._syntax.key_opening), self._text(self._syntax.key_closing)
        return self._define(f"{opening} {key} {closing} {self._value(schema)}")

    def _value(self, schema: Schema | bool) -> str:
        """With the text that closes it."""
        if (key := json.dumps(schema)) not in self._names:
            name = self._names[key] = f"value{len(self._names)}"
            options = list(self.options(schema))
            if self._syntax.values == "raw" and {"type": "string"} in options:
                options = [{"type": "string"}]  # any other value is such a text too
            self.lines.append(f"{name}: {' | '.join(map(self._option, options))}")
        return self._names[key]

    def _option(self, schema: Schema) -> str:
        values, closing = self._syntax.values, self._text(self._syntax.value_closing)
        listed = schema.get("enum", [None])
        if schema.get("type") == "string" or isinstance(listed[0], str):
            return self._string(schema)
        if "const" in schema:  # true, false or null, which some templates print as Python does
            spellings = [json.dumps(schema["const"]), *([] if values == "quoted" else [str(schema["const"])])]
            return f"({' | '.join(map(self._text, spellings))}) {closing}"
        if values == "quoted" and isinstance(listed[0], list | tuple):
            return " | ".join(self._text(self._quoted(each)) for each in listed)
        if values == "quoted" and schema.get("type") == "object":
            return f'"{{" {self.pairs(schema)} "}}"'
        if values != "raw" and schema.get("type") == "array":
            return f'"[" {self._items(schema)} "]"'
        return f"{self._json(schema)} {closing}"

    def _items(self, schema: Schema) -> str:
        prefix, rest = schema.get("prefixItems", []), schema.get("items", True)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        separator, items = self._text(self._syntax.separator), '""'
        if rest:
            prefix = prefix or [rest]
            if most is None or most > len(prefix):
                counts = f"{max(0, least - len(prefix))},{'' if most is None else most - len(prefix)}"
                items = f"({separator} {self._value(rest)}){{{counts}}}"
        for index, item in reversed(list(enumerate(prefix))):
            run = f"({separator if index else ''} {self._value(item)} {items})"
            items = self._define(run if index < least else f"{run}?")
        return items

    def _string(self, schema: Schema) -> str:
        syntax = self._syntax
        if syntax.values == "python":  # in single quotes, only what needs no escape is held to a constraint
            plain = r"/[^'\\]*/" if schema != {"type": "string"} else r"/(?:[^'\\]|\\[\\'\x22nrt])*/"
            reported, body = dict(self.unenforced), " & ".join([plain, *self._constraints(schema)])
            is_exact, self.unenforced = reported == self.unenforced, reported
            quoted = self._define(f'"\'" ({body}) "\'"', "T")
            return f"{self._json(schema)} | {quoted}" if is_exact else self._json(schema)
        closing = syntax.quote + syntax.value_closing
        body = " & ".join([*self._constraints(schema), _ANY_TEXT, f"~{self._holding(closing.strip())}"])
        # The lexer can't go back, so plain text that closes the string is part of its lexeme.
        plain, *rest = split_at_tokens(closing, self._token_ids)
        lexeme = self._define(f"({body}) {self._text(plain)}", "T")
        return f"{self._text(syntax.quote)} {lexeme} {self._text(''.join(rest))}"

    def _constraints(self, schema: Schema) -> Iterator[str]:
        if "enum" in schema:
            yield f"({' | '.join(map(self._exactly, schema['enum']))})"
        if "minLength" in schema or "maxLength" in schema:
            yield f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
        if "format" in schema:
            yield f"/{_FORMATS[schema['format']]}/"
        if "pattern" in schema and (matching := self._pattern(schema["pattern"], "pattern")):
            yield matching
        for each in schema.get("allOf", ()):
            yield from self._constraints(each)

    def _pattern(self, pattern: str, keyword: str) -> str | None:
        try:
            regex = write_regex(read_regex(pattern, search=True))
        except UnsupportedRegex:
            self.unenforced[f"{keyword} {pattern[:100]!r}"] = None
            return None
        self.lines.append(f"// {INTERSECTED}")
        return f"/(?:{regex})/"

    def _json(self, schema: Schema) -> str:
        """With only the definitions that it needs, or the grammar would grow as the schema's square."""
        definitions: dict[str, Any] = {}
        pending = [schema]
        for each in pending:
            for name in _REFERENCE.findall(json.dumps(each)):
                if name not in definitions and name in self._root["$defs"]:
                    pending.append(definitions.setdefault(name, self._root["$defs"][name]))
        return self._define(f"%json {json.dumps(self._root | {'allOf': [schema], '$defs': definitions})}")

    def _quoted(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{self._syntax.separator.join(map(self._quoted, value))}]"
        return self._syntax.quote.join(["", value, ""]) if isinstance(value, str) else json.dumps(value)

    def _define(self, body: str, prefix: str = "r") -> str:
        self.lines.append(f"{prefix}{len(self.lines)}: {body}")
        return f"{prefix}{len(self.lines) - 1}"

    def _text(self, text: str) -> str:
        return write_literal(text, self._token_ids)

    def _exactly(self, text: str) -> str:
        return write_literal(text, {})

    def _holding(self, text: str) -> str:
        return f"/(?s:.*){write_regex(literal(text))}(?s:.*)/"
