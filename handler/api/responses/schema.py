"""The shape of a request body."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from radixserve.handler.api.blocks.body import BlocksBody, refuse_misplaced
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.openai.schema import MAX_MESSAGES, ResponseFormat


class InputFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class PlainTool(Struct, omit_defaults=True):
    """The fields of every type of tool that a client runs itself."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: InputFormat | None = None  # of a custom tool
    input_schema: Any = None

    def __post_init__(self) -> None:
        refuse_misplaced(self, "input_schema")


class Tool(PlainTool):
    tools: list[PlainTool] | None = None  # of a namespace


class NamedTool(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None


class ToolChoice(NamedTool):
    mode: Literal["auto", "required"] | None = None
    tools: list[NamedTool] | None = None


class Part(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high", "original"] | None = None


Content = str | list[Part]


class Item(Struct, omit_defaults=True):
    """The fields of every type of item."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | JsonObject | None = None
    input: str | None = None
    output: Content | None = None
    tools: list[Tool] | None = None
    tool_calls: Any = None

    def __post_init__(self) -> None:
        refuse_misplaced(self, "tool_calls")

    @property
    def kind(self) -> str:
        """A message and a reference may leave their type out."""
        return self.type or ("item_reference" if self.id and not self.role else "message")


class TextOptions(Struct):
    format: ResponseFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(Struct, omit_defaults=True):
    effort: str | None = None
    enabled: Any = None
    exclude: Any = None
    max_tokens: Any = None

    def __post_init__(self) -> None:
        refuse_misplaced(self, "enabled", "exclude", "max_tokens")


_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class ResponsesBody(BlocksBody, kw_only=True):
    input: str | Annotated[list[Item], Meta(max_length=MAX_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] = []
    top_logprobs: int = 0
    metadata: Annotated[_Metadata, Meta(max_length=16)] = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: Any = None
    background: Any = None
    conversation: Any = None
    prompt: Any = None
