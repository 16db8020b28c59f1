"""Tools, and which of them a reply may call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.params import Grammar
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.parsers.custom_input import CUSTOM_INPUT

__all__ = ["CUSTOM_INPUT", "MAX_TOOLS", "CustomTool", "Function", "ToolPolicy", "choose_tools", "custom_tool"]

MAX_TOOLS = 512


class Function(msgspec.Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None  # refuse parameters that a forced call can't be held to in full


class CustomTool(Function):
    """Its input is free text. Models know only functions, so they see one with a single string parameter."""

    grammar: Grammar | None = None


def custom_tool(name: str, description: str | None = None, grammar: Grammar | None = None) -> CustomTool:
    """The grammar is a `regex`, or a `grammar` in Lark."""
    text = "The tool's input."
    if grammar:
        notation = "regular expression" if grammar.kind == "regex" else "Lark grammar"
        text += f" It must match this {notation}:\n{grammar.source}"
    properties = {CUSTOM_INPUT: {"type": "string", "description": text}}
    parameters = {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}
    return CustomTool(name, description, parameters, grammar=grammar)


@dataclass(frozen=True)
class ToolPolicy:
    functions: Sequence[Function]
    is_forced: bool
    allows_several: bool

    @cached_property
    def schemas(self) -> dict[str, JsonObject]:
        return {each.name: each.parameters or {} for each in self.functions}

    @cached_property
    def custom_names(self) -> set[str]:
        return {each.name for each in self.functions if isinstance(each, CustomTool)}


def choose_tools(
    functions: Sequence[Function],
    *,
    names: Sequence[str] | None = None,
    is_forced: bool = False,
    allows_several: bool = True,
    field: str = "tools[{}]",
) -> ToolPolicy | None:
    """Check the tools, each at its `field`, and allow those of `names` or else all. None if that is none."""
    if len(functions) > MAX_TOOLS:
        raise RequestError("tools", f"takes at most {MAX_TOOLS} tools, not {len(functions)}")
    offered: dict[str, Function] = {}
    for index, function in enumerate(functions):
        if not function.name or function.name in offered:
            raise RequestError(f"{field.format(index)}.name", "must be unique and not empty")
        if (function.parameters or {}).get("type", "object") != "object":
            raise RequestError(f"{field.format(index)}.parameters", "must be a schema of type object")
        offered[function.name] = function
    if not offered and (is_forced or names):
        raise RequestError("tool_choice", "asks for a tool, but tools is empty")
    for name in names or ():
        if name not in offered:
            raise RequestError("tool_choice", f"names {name[:100]!r}, which is not in tools")
    allowed = [offered[name] for name in dict.fromkeys(offered if names is None else names)]
    if is_forced and not allowed:
        raise RequestError("tool_choice", "asks for a tool, but allows none")
    return ToolPolicy(allowed, is_forced, allows_several) if allowed else None
