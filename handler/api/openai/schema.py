"""The shapes of request bodies. The engine checks the ranges of the fields that reach it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.tools import Function

MAX_MESSAGES = 16_384
MAX_DEADLINE_SECONDS = 86_400


class StreamOptions(Struct):
    include_usage: bool | None = None


class NamedSchema(Struct):
    schema: JsonObject | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    strict: bool | None = None
    schema: JsonObject | None = None  # llama.cpp's and SGLang's place for it
    value: JsonObject | None = None  # TGI's


class StructuredOutputs(Struct):
    json: JsonObject | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_additional_properties: Any = None


class ImageUrl(Struct):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class TextPart(Struct):
    text: str = ""


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | list[TextPart] | None = None
    image_url: ImageUrl | str | None = None


Content = str | list[ContentPart | str]


class Prediction(Struct):
    content: Content
    type: Literal["content"] | None = None


class DraftFields(Struct):
    token_ids: list[int]
    distributions: list[dict[int, float]] | None = None
    acceptance_threshold: float | None = None


class SamplingFields(Struct, kw_only=True):
    """The fields that go into SamplingParams under their own names."""

    max_tokens: int | None = None
    min_tokens: int = 0
    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    bad_words: str | list[str] = []
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    allowed_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    pin_seconds: float = 0
    priority: int | bool = 0
    use_beam_search: bool = False
    length_penalty: float | None = None


class GenerationBody(SamplingFields, kw_only=True):
    model: str = ""  # the URL picks the model, and this may pick one of its adapters
    max_completion_tokens: int | None = None
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    deadline_seconds: Annotated[float, Meta(gt=0, le=MAX_DEADLINE_SECONDS)] | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    prediction: Prediction | None = None
    draft: DraftFields | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    # llama.cpp's and SGLang's spellings
    json_schema: JsonObject | str | None = None
    regex: str | None = None
    grammar: str | None = None
    ebnf: str | None = None


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    suffix: str = ""
    echo: bool = False
    logprobs: int | bool | None = None
    add_special_tokens: bool = True


class FunctionCall(Struct):
    name: str
    arguments: str | JsonObject | None = None


class ToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # vLLM's name for it
    prefix: Any = None  # true asks Mistral and DeepSeek to continue it
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    function_call: FunctionCall | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] | None = None


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(Struct):
    type: Literal["function", "allowed_tools"] | None = None
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ReasoningOptions(Struct):
    """OpenRouter's and SGLang's `reasoning`, and DeepSeek's `thinking`."""

    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    exclude: bool | None = None
    max_tokens: int | None = None
    budget_tokens: int | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[Function] = []
    function_call: Literal["none", "auto"] | Function | None = None
    thinking_token_budget: int | None = None
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions | bool | str | None = None
    thinking: ReasoningOptions | bool | str | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    separate_reasoning: bool = True
    reasoning_format: str | None = None
    chat_template_kwargs: JsonObject = {}
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    echo: bool = False


class TokenizeBody(Struct):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Struct):
    tokens: list[int]
    skip_special_tokens: bool = False
