"""From input items to the core's messages."""

from collections.abc import Iterable

from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.blocks.history import (
    AssistantTurn,
    assistant_turn,
    finish_turns,
    unpack_reasoning,
)
from radixserve.handler.api.core.conversation import Image, Message, ToolCall
from radixserve.handler.api.core.tools import CUSTOM_INPUT
from radixserve.handler.api.responses.schema import Content, Item, Part
from radixserve.handler.api.responses.tools import qualified_name

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")


def messages(instructions: str | None, items: Iterable[tuple[str, Item]]) -> list[Message]:
    """Each item comes after the field to blame for it."""
    turns: list[Message | AssistantTurn] = [Message("system", [instructions])] if instructions else []
    previous_kind = ""
    for field, item in items:
        kind = item.kind
        if kind in ("reasoning", *_CALLS) or (kind == "message" and item.role == "assistant"):
            _extend_turn(assistant_turn(turns, is_new=_starts_reply(kind, previous_kind)), field, item)
        elif kind in _RESULTS:
            turns.append(
                Message("tool", _parts(f"{field}.output", item.output), answered_call_id=item.call_id)
            )
        elif kind == "message":
            turns.append(_message(field, item))
        elif kind != "additional_tools":
            raise RequestError(field, f"items of type {kind[:40]!r} are not supported by this server")
        previous_kind = kind
    return finish_turns(turns)


def _starts_reply(kind: str, previous_kind: str) -> bool:
    """One reply is its reasoning, and then calls with at most one message before, between or after them."""
    return previous_kind != "reasoning" if kind == "reasoning" else kind == previous_kind == "message"


def _message(field: str, item: Item) -> Message:
    if item.role is None:
        raise RequestError(f"{field}.role", "is required")
    if item.role == "user":
        return Message("user", _parts(f"{field}.content", item.content))
    return Message("system", _texts(f"{field}.content", item.content))


def _extend_turn(turn: AssistantTurn, field: str, item: Item) -> None:
    if item.kind == "message":
        turn.texts += _texts(f"{field}.content", item.content)
    elif item.kind == "reasoning":
        turn.reasoning.append(
            "".join(_texts(f"{field}.content", item.content or ""))
            or unpack_reasoning(item.encrypted_content)
            or "\n\n".join(_texts(f"{field}.summary", item.summary or ""))
        )
    elif item.name is None:
        raise RequestError(f"{field}.name", "is required")
    else:
        arguments = item.arguments if item.kind == "function_call" else {CUSTOM_INPUT: item.input or ""}
        turn.calls.append(ToolCall(item.call_id or "", qualified_name(item.namespace, item.name), arguments))


def _listed(field: str, content: Content | None) -> Iterable[tuple[str, Part]]:
    if content is None:
        raise RequestError(field, "is required")
    if isinstance(content, str):
        return [(field, Part("text", content))]
    return ((f"{field}[{index}]", part) for index, part in enumerate(content))


def _texts(field: str, content: Content | None) -> list[str]:
    return [_text(*each) for each in _listed(field, content)]


def _parts(field: str, content: Content | None) -> list[str | Image]:
    return [
        _image(place, part) if part.type == "input_image" else _text(place, part)
        for place, part in _listed(field, content)
    ]


def _image(field: str, part: Part) -> Image:
    if part.image_url is None:
        raise RequestError(f"{field}.image_url", "is required: this server keeps no files")
    return Image(f"{field}.image_url", part.image_url, part.detail)


def _text(field: str, part: Part) -> str:
    if part.type not in _TEXT_PARTS:
        raise RequestError(field, f"parts of type {part.type[:40]!r} are not supported here: send text")
    name = "refusal" if part.type == "refusal" else "text"
    text: str | None = getattr(part, name)
    if text is None:
        raise RequestError(f"{field}.{name}", "is required")
    return text
