"""From Anthropic's messages to the core's."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.anthropic.schema import (
    Content,
    ContentBlock,
    MessagesBody,
    ResultPart,
    Source,
    TextBlock,
)
from radixserve.handler.api.blocks.history import (
    AssistantTurn,
    assistant_turn,
    finish_turns,
    unpack_reasoning,
)
from radixserve.handler.api.core.conversation import Image, Message, ToolCall
from radixserve.handler.api.openai.schema import MAX_MESSAGES

# Claude Code starts its system prompt with this line, which varies and so would defeat the cache.
_BILLING_LINE = "x-anthropic-billing-header:"

Value = TypeVar("Value")
Block = TypeVar("Block", bound=TextBlock)


def messages(body: MessagesBody) -> list[Message]:
    turns: list[Message | AssistantTurn] = []
    if system := [*filter(None, map(_without_billing_line, _texts("system", body.system)))]:
        turns.append(Message("system", system))
    for index, message in enumerate(body.messages):
        field = f"messages[{index}].content"
        if message.role == "system":
            turns.append(Message("system", _texts(field, message.content)))
        elif message.role == "user":
            turns += _user_messages(field, message.content)
        else:
            _extend_turn(assistant_turn(turns), field, message.content)  # several in a row are one turn
    if len(turns) > MAX_MESSAGES + 1:
        raise RequestError("messages", f"they and their tool results must be at most {MAX_MESSAGES:,}")
    return finish_turns(turns)


def _without_billing_line(text: str) -> str:
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_LINE) else text


def _blocks(field: str, content: str | Sequence[Block]) -> Iterator[tuple[str, Block | ContentBlock]]:
    if isinstance(content, str):
        yield field, ContentBlock("text", content)
    else:
        yield from ((f"{field}[{index}]", block) for index, block in enumerate(content))


def _required(field: str, value: Value | None) -> Value:
    if value is None:
        raise RequestError(field, "is required")
    return value


def _text(field: str, block: TextBlock) -> str:
    if block.type != "text":
        raise RequestError(field, f"blocks of type {block.type[:40]!r} are not supported here")
    return _required(f"{field}.text", block.text)


def _texts(field: str, content: str | Sequence[TextBlock]) -> list[str]:
    return [_text(*each) for each in _blocks(field, content)]


def _extend_turn(turn: AssistantTurn, field: str, content: Content) -> None:
    for place, block in _blocks(field, content):
        if block.type == "thinking":
            turn.reasoning.append(block.thinking or unpack_reasoning(block.signature))
        elif block.type == "tool_use":
            turn.calls.append(ToolCall(block.id or "", _required(f"{place}.name", block.name), block.input))
        elif block.type != "redacted_thinking":  # which only Anthropic can read
            turn.texts.append(_text(place, block))


def _user_messages(field: str, content: Content) -> Iterator[Message]:
    """Templates want each tool result as a message of its own, straight after the calls."""
    said: list[str | Image] = []
    instructions: list[Message] = []
    for place, block in _blocks(field, content):
        if block.type == "tool_result":
            yield _tool_result(place, block)
        elif block.type == "mid_conv_system":
            instructions.append(Message("system", _texts(f"{place}.content", block.content or "")))
        else:
            said += _parts(place, block)
    if said or not content:
        yield Message("user", said)
    yield from instructions


def _tool_result(field: str, block: ContentBlock) -> Message:
    parts: list[str | Image] = ["Error:"] if block.is_error else []  # no template has a flag for it
    parts += (part for each in _blocks(f"{field}.content", block.content or "") for part in _parts(*each))
    return Message("tool", parts, answered_call_id=_required(f"{field}.tool_use_id", block.tool_use_id))


def _parts(field: str, block: ContentBlock | ResultPart) -> list[str | Image]:
    place = f"{field}.source"
    heading = [*filter(None, (block.title, block.context))]
    match block.type, block.source:
        case "image", Source(type="base64", media_type=media_type, data=str(data)):
            return [Image(place, f"data:{media_type};base64,{data}", None)]
        case "image", Source(type="url", url=str(url)):
            return [Image(place, url, None)]
        case "image", _:
            raise RequestError(place, "must be of type base64, with data, or of type url, with a url")
        case "document", Source(type="text", data=str(text)):
            return [*heading, text]
        case "document", Source(type="content", content=str() | list() as content):
            return [*heading, *_texts(f"{place}.content", content)]
        case "document", _:
            raise RequestError(place, "must be of type text or content: this server reads no PDFs or files")
        case "search_result", str(source):
            return [*heading, source, *_texts(f"{field}.content", block.content or "")]
        case "tool_reference", _:
            return [_required(f"{field}.tool_name", block.tool_name)]
    return [_text(field, block)]
