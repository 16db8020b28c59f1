"""From a request's tools to the core's functions, and back from a call to its tool."""

from collections.abc import Iterable
from typing import NamedTuple

from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.params import Grammar
from radixserve.handler.api.core.tools import Function, ToolPolicy, choose_tools, custom_tool
from radixserve.handler.api.responses.schema import (
    InputFormat,
    NamedTool,
    PlainTool,
    ResponsesBody,
    Tool,
    ToolChoice,
)

_CALLABLE = ("function", "custom")
_MAX_NAMESPACE_CHARACTERS = 128  # it is repeated for each of its tools


class Callee(NamedTuple):
    namespace: str | None
    name: str
    is_custom: bool


def qualified_name(namespace: str | None, name: str) -> str:
    """Templates know no namespaces, and some formats of call give a dot a meaning."""
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    def __init__(self, tools: Iterable[tuple[str, Tool]]) -> None:
        """Each tool comes after the field to blame for it."""
        self._defined: dict[str, tuple[str, Function]] = {}  # each with its field
        self.callees: dict[str, Callee] = {}  # by the name that the model is shown
        self.kept: list[Tool] = []
        self.left_out: list[str] = []  # their types
        for field, tool in tools:
            if tool.type == "namespace":
                self._add_namespace(field, tool)
            elif tool.type in _CALLABLE:
                self._add(field, tool, None)
            else:
                self.left_out.append(tool.type)
                continue
            self.kept.append(tool)
        self.functions = [function for _, function in self._defined.values()]

    def policy(self, body: ResponsesBody) -> ToolPolicy | None:
        """None if the reply can't call a tool."""
        choice, several = body.tool_choice, body.parallel_tool_calls
        if choice == "none":
            return None
        if not isinstance(choice, ToolChoice):
            names, is_forced = None, choice == "required"
        elif choice.type != "allowed_tools":
            names, is_forced, several = [_chosen_name(choice)], True, False
        elif names := [_chosen_name(each) for each in choice.tools or () if each.type in _CALLABLE]:
            is_forced = choice.mode == "required"
        else:
            raise RequestError("tool_choice.tools", "must list a function or a custom tool")
        return choose_tools(self.functions, names=names, is_forced=is_forced, allows_several=several)

    def _add_namespace(self, field: str, group: Tool) -> None:
        if not 0 < len(group.name or "") <= _MAX_NAMESPACE_CHARACTERS:
            raise RequestError(f"{field}.name", f"must have 1 to {_MAX_NAMESPACE_CHARACTERS} characters")
        for index, tool in enumerate(group.tools or ()):
            if tool.type not in _CALLABLE:
                raise RequestError(f"{field}.tools[{index}].type", "must be function or custom")
            self._add(f"{field}.tools[{index}]", tool, group.name, None if index else group.description)

    def _add(self, field: str, tool: PlainTool, namespace: str | None, preface: str | None = None) -> None:
        if not tool.name:
            raise RequestError(f"{field}.name", "is required, beside the tool's type")
        name = qualified_name(namespace, tool.name)
        description = f"{preface}\n\n{tool.description or ''}" if preface else tool.description
        self.callees[name] = Callee(namespace, tool.name, tool.type == "custom")
        if tool.type == "custom":
            function: Function = custom_tool(name, description, _grammar(f"{field}.format", tool.format))
        else:
            function = Function(name, description, tool.parameters, tool.strict)
        # A new definition replaces one from an earlier turn.
        if name in self._defined and not self._defined[name][0].startswith("previous_response_id"):
            raise RequestError(f"{field}.name", "must be unique")
        self._defined[name] = field, function


def _grammar(field: str, wanted: InputFormat | None) -> Grammar | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.syntax is None or wanted.definition is None:
        raise RequestError(field, "a grammar needs a syntax and a definition")
    return Grammar("regex" if wanted.syntax == "regex" else "grammar", wanted.definition)


def _chosen_name(choice: NamedTool) -> str:
    if choice.type not in _CALLABLE:
        raise RequestError(
            "tool_choice", f"asks for {choice.type[:40]!r}, but this server has no built-in tools"
        )
    if choice.name is None:
        raise RequestError("tool_choice.name", "is required")
    return qualified_name(choice.namespace, choice.name)
