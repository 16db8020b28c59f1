"""Which tools a reply may call, and the grammar that holds a call to its schema."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from radixserve.engine.sampling.grammar import JSON_LAYOUT
from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.params import Grammar
from radixserve.handler.api.core.json_text import JsonObject

MAX_TOOLS = 128
MAX_FORCED_CALLS = 16  # a weak model would otherwise repeat a call until the context is full

_PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class Function(msgspec.Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None


@dataclass(frozen=True)
class ToolPolicy:
    functions: Sequence[Function]
    is_forced: bool
    allows_several: bool

    def constrain(self, field: str, wanted: Grammar | None) -> tuple[str, Grammar | None]:
        """The fields to blame and the grammar of the reply, whose text `field` wants to have a shape."""
        if wanted is None and not self.is_forced:
            return field, None
        if wanted is not None and wanted.kind != "json_schema":
            raise RequestError(field, "can't be combined with tools, unless tool_choice is none")
        if wanted is None or self.is_forced:  # a format is for content, and forced calls come with none
            return "tools", self._grammar()
        return f"{field} or tools", self._grammar(answer_schema=wanted.source)

    def _grammar(self, answer_schema: JsonObject | None = None) -> Grammar:
        """Calls as bare JSON, which any model can spell. With `answer_schema`, an answer may come instead."""
        names = [f"call_{index}" for index in range(len(self.functions))]
        start = "call"
        if answer_schema is not None:
            start = f"call | {_json_rule(answer_schema)}"
        elif self.allows_several:
            start = f'"[" call (", " call){{0,{MAX_FORCED_CALLS - 1}}} "]"'
        rules = [f"start: {start}", f"call: {' | '.join(names)}"]
        for name, function in zip(names, self.functions, strict=True):
            opening = f'{{"name": {json.dumps(function.name)}, "arguments": '
            rules.append(f'{name}: {json.dumps(opening)} {_json_rule(_arguments_schema(function))} "}}"')
        return Grammar("grammar", "\n".join(rules))


def _arguments_schema(function: Function) -> JsonObject:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    properties, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_OBJECT_KEYWORDS and isinstance(required, list)
    # JSON Schema allows undeclared keys by default, but a function fails on an argument that it lacks.
    if is_plain and isinstance(properties, dict) and all(str(name) in properties for name in required):
        return {**schema, "additionalProperties": False}
    return schema


def _json_rule(schema: JsonObject) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': JSON_LAYOUT})}"
