"""From OpenAI's messages and tools to the core's."""

from collections.abc import Sequence
from typing import TypeGuard

from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.core.conversation import Conversation, Image, Message, ToolCall
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.tools import MAX_TOOLS, Function, ToolPolicy
from radixserve.handler.api.openai.schema import (
    ChatBody,
    ChatMessage,
    Content,
    ContentPart,
    ImageUrl,
    ReasoningOptions,
    Tool,
    ToolChoice,
)


def conversation(body: ChatBody) -> Conversation:
    return Conversation(
        [_message(f"messages[{index}]", message) for index, message in enumerate(body.messages)],
        functions=[] if body.tool_choice == "none" else [tool.function for tool in body.tools],
        reasoning_effort=body.reasoning_effort,
        template_variables=_thinking_variables(body) | body.chat_template_kwargs,
        adds_generation_prompt=body.add_generation_prompt,
        continues_final_message=body.continue_final_message
        or any(last.prefix is True for last in body.messages[-1:]),
        adds_special_tokens=body.add_special_tokens,
    )


def _thinking_variables(body: ChatBody) -> JsonObject:
    """Other servers' switches for reasoning. As there, a template that has no such switch is unmoved."""
    variables: JsonObject = {}
    for name in ("reasoning", "thinking", "enable_thinking"):
        match getattr(body, name):
            case bool(is_on):
                variables["enable_thinking"] = is_on
            case str(effort) | ReasoningOptions(effort=str(effort), max_tokens=None, budget_tokens=None):
                variables |= {
                    "enable_thinking": effort not in ("none", "off", "disabled"),
                    "reasoning_effort": effort,
                }
            case ReasoningOptions(kind, enabled, max_tokens=None, budget_tokens=None):
                if kind is not None or enabled is not None:
                    variables["enable_thinking"] = kind != "disabled" and enabled is not False
            case ReasoningOptions():
                raise RequestError(name, "a budget of tokens is not supported by this server")
    return variables


def content_texts(field: str, content: Content) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_part_text(f"{field}[{index}]", part) for index, part in enumerate(content)]


def _message(field: str, message: ChatMessage) -> Message:
    for name in ("audio", "function_call"):
        if getattr(message, name) is not None:
            raise RequestError(f"{field}.{name}", "is not supported by this server")
    if message.content is None and message.role not in ("assistant", "tool"):
        raise RequestError(f"{field}.content", "is required")
    content = message.content or message.refusal or ""
    reasoning = message.reasoning_content
    if not reasoning and isinstance(message.reasoning, str):
        reasoning = message.reasoning
    parts: Sequence[str | Image]
    if message.role == "user" and isinstance(content, list):
        parts = [_user_part(f"{field}.content[{index}]", part) for index, part in enumerate(content)]
    elif message.role == "assistant" and isinstance(content, list):
        reasoning = reasoning or "\n".join(_thought(part) for part in content if _is_thought(part)) or None
        said = ((index, part) for index, part in enumerate(content) if not _is_thought(part))
        parts = [_part_text(f"{field}.content[{index}]", part) for index, part in said]
    else:
        parts = content_texts(f"{field}.content", content)
    calls = [
        ToolCall(call.id or "", call.function.name, call.function.arguments)
        for call in message.tool_calls or ()
    ]
    role = "system" if message.role == "developer" else message.role
    return Message(role, parts, message.name, reasoning, calls, message.tool_call_id)


def _is_thought(part: ContentPart | str) -> TypeGuard[ContentPart]:
    return isinstance(part, ContentPart) and part.type in ("thinking", "reasoning", "redacted_thinking")


def _thought(part: ContentPart) -> str:
    if isinstance(part.thinking, list):
        return "".join(each.text for each in part.thinking)
    return part.thinking or part.text or ""


def _user_part(field: str, part: ContentPart | str) -> str | Image:
    if isinstance(part, str) or part.type != "image_url":
        return _part_text(field, part)
    if part.image_url is None:
        raise RequestError(f"{field}.image_url", "is required")
    source = ImageUrl(part.image_url) if isinstance(part.image_url, str) else part.image_url
    return Image(f"{field}.image_url", source.url, source.detail)


def _part_text(field: str, part: ContentPart | str) -> str:
    if isinstance(part, str):
        return part
    if part.type not in ("text", "refusal"):
        raise RequestError(field, f"parts of type {part.type[:40]!r} are not supported here: send text")
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise RequestError(f"{field}.{part.type}", "is required")
    return text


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
