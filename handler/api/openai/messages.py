"""From OpenAI's messages and tools to the core's."""

from collections.abc import Sequence
from typing import TypeGuard

from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.core.conversation import Conversation, Image, Message, ToolCall, effort_variables
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.tools import ToolPolicy, choose_tools
from radixserve.handler.api.openai.fields import parse_body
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


def chat_body(fields: JsonObject) -> ChatBody:
    """The older `functions` and `function_call` are put in the place of the fields that followed them."""
    body = parse_body(fields, ChatBody)
    if body.functions and body.tools:
        raise RequestError("functions", "can't be combined with tools")
    if body.functions:
        body.tools, body.parallel_tool_calls = [*map(Tool, body.functions)], False
        if (wanted := body.function_call) is not None:
            body.tool_choice = wanted if isinstance(wanted, str) else ToolChoice(function=wanted)
    elif body.function_call not in (None, "none", "auto"):
        raise RequestError("function_call", "asks for a function, but functions is empty")
    return body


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
            case str(effort) | ReasoningOptions(effort=str(effort)):
                variables |= effort_variables(effort)
            case ReasoningOptions(kind, enabled) if kind is not None or enabled is not None:
                variables["enable_thinking"] = kind != "disabled" and enabled is not False
    return variables


def thinking_budget(body: ChatBody) -> tuple[str, int | None]:
    """After the field that sets it."""
    budgets = {"thinking_token_budget": body.thinking_token_budget}
    for name in ("reasoning", "thinking"):
        if isinstance(options := getattr(body, name), ReasoningOptions):
            budgets |= {f"{name}.{key}": getattr(options, key) for key in ("max_tokens", "budget_tokens")}
    given = [(field, budget) for field, budget in budgets.items() if budget not in (None, -1)]
    for field, budget in given[1:]:
        if budget != given[0][1]:
            raise RequestError(field, f"means the same as {given[0][0]}, but differs from it")
    return given[0] if given else ("thinking_token_budget", None)


def content_texts(field: str, content: Content) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_part_text(f"{field}[{index}]", part) for index, part in enumerate(content)]


def _message(field: str, message: ChatMessage) -> Message:
    if message.audio is not None:
        raise RequestError(f"{field}.audio", "is not supported by this server")
    if message.content is None and message.role not in ("assistant", "tool", "function"):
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
    if message.function_call:  # it has no id, and its result names the function
        calls.append(
            ToolCall(message.function_call.name, message.function_call.name, message.function_call.arguments)
        )
    if message.role == "function":
        return Message("tool", parts, message.name, answered_call_id=message.name)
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
    choice, names, allows_several = body.tool_choice, None, body.parallel_tool_calls
    is_forced = choice == "required"
    if choice == "none":
        names = []
    elif isinstance(choice, ToolChoice) and choice.function is not None:
        names, is_forced, allows_several = [choice.function.name], True, False
    elif isinstance(choice, ToolChoice):
        if choice.allowed_tools is None or not choice.allowed_tools.tools:
            raise RequestError("tool_choice", "must name a function, or list allowed_tools")
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        is_forced = choice.allowed_tools.mode == "required"
    return choose_tools(
        [tool.function for tool in body.tools],
        names=names,
        is_forced=is_forced,
        allows_several=allows_several,
        field="functions[{}]" if body.functions else "tools[{}].function",
    )
