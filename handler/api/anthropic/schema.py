"""The shape of a request body."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from radixserve.handler.api.blocks.body import BlocksBody, refuse_misplaced
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.openai.schema import MAX_MESSAGES, ResponseFormat


class TextBlock(Struct):
    type: str
    text: str | None = None


Texts = str | list[TextBlock]


class Source(Struct):
    type: str
    media_type: str = "image/png"
    data: str | None = None
    url: str | None = None
    content: Texts | None = None


class _PartFields(TextBlock):
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    tool_name: str | None = None


class ResultPart(_PartFields):
    """The fields of any block in a tool's result. No shape holds itself, which bounds a check's cost."""

    content: Texts | None = None


class ContentBlock(_PartFields):
    """The fields of every type of block in a message."""

    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: JsonObject | None = None
    tool_use_id: str | None = None
    content: str | list[ResultPart] | None = None
    is_error: bool | None = None


Content = str | list[ContentBlock]


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content
    tool_calls: Any = None

    def __post_init__(self) -> None:
        refuse_misplaced(self, "tool_calls")


class Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    input_examples: list[JsonObject] | None = None
    strict: bool | None = None
    parameters: Any = None

    def __post_init__(self) -> None:
        refuse_misplaced(self, "parameters")


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None


class OutputConfig(Struct):
    effort: str | None = None
    format: ResponseFormat | None = None


class MessagesBody(BlocksBody, kw_only=True):
    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: Texts = ""
    tools: list[Tool] = []
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None  # the older place of output_config.format
    mcp_servers: list[Any] = []
    context_management: Any = None
    container: Any = None
    thread: Any = None
