"""Which tools a reply may call, and the grammar that holds a call to its schema."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from radixserve.engine.sampling.grammar import GrammarWithSchemas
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
    strict: bool | None = None  # refuse parameters that a forced call can't be held to in full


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
        return f"{field} or tools", self._grammar(answer=(field, wanted))

    def _grammar(self, answer: tuple[str, Grammar] | None = None) -> Grammar:
        """Calls as bare JSON, which any model can spell. An `answer`, with its field, may come instead."""
        names = [f"call_{index}" for index in range(len(self.functions))]
        schemas = {f"the parameters of {each.name!r}": _arguments_schema(each) for each in self.functions}
        start = "call"
        if answer is not None:
            start = f"call | @schema_{len(schemas)}"
            schemas.update([answer])
        elif self.allows_several:
            start = f'"[" call (", " call){{0,{MAX_FORCED_CALLS - 1}}} "]"'
        rules = [f"start: {start}", f"call: {' | '.join(names)}"]
        for index, function in enumerate(self.functions):
            opening = f'{{"name": {json.dumps(function.name)}, "arguments": '
            rules.append(f'{names[index]}: {json.dumps(opening)} @schema_{index} "}}"')
        return GrammarWithSchemas("grammar", "\n".join(rules), schemas=schemas)


def _arguments_schema(function: Function) -> Grammar:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    # An object that declares no keys takes any, but a function that declares no arguments takes none.
    if (
        schema.get("properties") == {}
        and schema.keys() <= _PLAIN_OBJECT_KEYWORDS
        and not schema.get("required")
    ):
        schema["additionalProperties"] = False
    return Grammar("json_schema", schema, strict=bool(function.strict))
