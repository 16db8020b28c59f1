"""Which tools a reply may call, and the grammar that holds a call to its schema."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from radixserve.engine.sampling.grammar import JSON_LAYOUT
from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.params import Grammar
from radixserve.handler.api.openai.schema import ChatBody, Function, JsonObject, Tool, ToolChoice

MAX_TOOLS = 128
MAX_FORCED_CALLS = 16  # a weak model would otherwise repeat a call until the context is full

_PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


@dataclass(frozen=True)
class ToolPolicy:
    functions: Sequence[Function]
    is_forced: bool
    allows_several: bool

    def grammar(self, answer_schema: JsonObject | None = None) -> Grammar:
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


def tool_policy(body: ChatBody) -> ToolPolicy | None:
    """None if the reply can't call a tool."""
    offered = _by_name(body.tools)
    choice = body.tool_choice
    if choice == "none" or (choice == "auto" and not offered):
        return None
    if not offered:
        raise RequestError("tool_choice", "asks for a tool, but tools is empty")
    if not isinstance(choice, ToolChoice):
        return ToolPolicy(list(offered.values()), choice == "required", body.parallel_tool_calls)
    if choice.function is not None:
        return ToolPolicy([_find(offered, choice.function)], is_forced=True, allows_several=False)
    if choice.allowed_tools is None or not choice.allowed_tools.tools:
        raise RequestError("tool_choice", "must name a function, or list allowed_tools")
    allowed = {tool.function.name: _find(offered, tool.function) for tool in choice.allowed_tools.tools}
    return ToolPolicy(
        list(allowed.values()), choice.allowed_tools.mode == "required", body.parallel_tool_calls
    )


def _by_name(tools: Sequence[Tool]) -> dict[str, Function]:
    if len(tools) > MAX_TOOLS:
        raise RequestError("tools", f"takes at most {MAX_TOOLS} tools, not {len(tools)}")
    functions: dict[str, Function] = {}
    for index, tool in enumerate(tools):
        if not tool.function.name or tool.function.name in functions:
            raise RequestError(f"tools[{index}].function.name", "must be unique and not empty")
        if (tool.function.parameters or {}).get("type", "object") != "object":
            raise RequestError(f"tools[{index}].function.parameters", "must be a schema of type object")
        functions[tool.function.name] = tool.function
    return functions


def _find(offered: dict[str, Function], wanted: Function) -> Function:
    if wanted.name not in offered:
        raise RequestError("tool_choice", f"names {wanted.name[:100]!r}, which is not in tools")
    return offered[wanted.name]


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
