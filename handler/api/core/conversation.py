"""A conversation, and its way to a prompt through the model's chat template."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from radixserve.engine.multimodal.reader import MAX_IMAGES
from radixserve.engine.types.data import Data, TextData
from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.core.errors import renamed_fields
from radixserve.handler.api.core.images import load_image_url
from radixserve.handler.api.core.json_text import MAX_KEYS, JsonObject, decode_json
from radixserve.handler.api.core.tools import Function
from radixserve.handler.api.parsers.tags import END_TOOL_CALL, TOOL_CALL

if TYPE_CHECKING:
    from radixserve.engine.text.tokenizer import Tokenizer

MAX_EARLIER_CALLS = 16_384
MAX_TOOL_BYTES = 2**21

_TOOL_INSTRUCTIONS = """\
You can call these functions:
{functions}

To call one, reply with:
<tool_call>
{{"name": <function name>, "arguments": <JSON object>}}
</tool_call>"""


@dataclass
class Image:
    field: str  # to blame if it can't be had
    url: str
    detail: str | None
    content: bytes = b""  # once it is fetched


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str | JsonObject | None


class Message(NamedTuple):
    role: Literal["system", "user", "assistant", "tool"]
    parts: Sequence[str | Image]
    name: str | None = None
    reasoning: str | None = None
    calls: Sequence[ToolCall] = ()
    answered_call_id: str | None = None


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    functions: Sequence[Function] = ()  # that the model is shown
    reasoning_effort: str | None = None
    template_variables: JsonObject = field(default_factory=dict)
    adds_generation_prompt: bool = True
    continues_final_message: bool = False
    adds_special_tokens: bool = False  # such as a BOS, beyond the template's own

    @cached_property
    def images(self) -> list[Image]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Image)]


class ChatRenderer:
    def __init__(self, tokenizer: "Tokenizer", image_hosts: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._image_hosts = image_hosts

    def fetch_images(self, chat: Conversation) -> Iterator[None]:
        """Yields after each, which may take seconds."""
        if chat.images and not self._tokenizer.takes_images:
            raise RequestError("messages", "this model reads only text, and takes no images")
        if len(chat.images) > MAX_IMAGES:
            raise RequestError(
                "messages", f"has {len(chat.images)} images, but at most {MAX_IMAGES} are taken"
            )
        for image in chat.images:
            with renamed_fields({"messages": image.field}):
                image.content = load_image_url(image.url, self._image_hosts)
            yield

    def render(self, chat: Conversation) -> list[Data]:
        """Its images must have been fetched."""
        if not chat.messages:
            raise RequestError("messages", "must not be empty")
        _check_tools(chat)
        messages = [*map(_plain_message, chat.messages)]
        shown = (msgspec.structs.replace(each, strict=None) for each in chat.functions)
        tools = [{"type": "function", "function": msgspec.to_builtins(each)} for each in shown]
        if chat.continues_final_message and (len(messages) < 2 or messages[-1]["role"] != "assistant"):
            raise RequestError("continue_final_message", "needs a last message from the assistant")
        if any(item["role"] == "tool" or "tool_calls" in item for item in messages) and not self._shows_calls:
            messages = _calls_as_text(messages)
        if tools and not self._shows_tools:
            messages, tools = _tools_as_text(messages, tools), []
        variables = self._reasoning_kwargs(chat.reasoning_effort) | chat.template_variables
        render = partial(self._tokenizer.render_chat, tools=tools or None, template_kwargs=variables)
        if not chat.continues_final_message:
            prompt = render(messages, add_generation_prompt=chat.adds_generation_prompt)
        else:
            try:
                prompt = render(messages, continue_final_message=True)
            except RequestError:  # transformers gives up on a template that rewrites the message
                prompt = [*render(messages[:-1]), TextData(messages[-1]["content"], add_special_tokens=False)]
        if chat.adds_special_tokens and isinstance(prompt[0], TextData):
            prompt[0] = replace(prompt[0], add_special_tokens=True)
        return prompt

    def _reasoning_kwargs(self, effort: str | None) -> JsonObject:
        template = self._tokenizer.chat_template or ""
        if effort is None:
            return {}
        if "reasoning_effort" in template:
            return {"reasoning_effort": effort}
        if effort == "none" or "enable_thinking" in template:
            return {"enable_thinking": effort != "none"}
        raise RequestError("reasoning_effort", "is not supported by this model's chat template")

    # Many templates silently drop tools, or calls and their results. Only rendering some tells.
    @cached_property
    def _shows_tools(self) -> bool:
        function = {
            "name": "probe_name",
            "description": "",
            "parameters": {"type": "object", "properties": {}},
        }
        text = self._try_rendering(
            [{"role": "user", "content": "?"}], [{"type": "function", "function": function}]
        )
        return "probe_name" in text

    @cached_property
    def _shows_calls(self) -> bool:
        call = {"id": "probe0001", "type": "function", "function": {"name": "probe_name", "arguments": {}}}
        messages: list[JsonObject] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "probe_result", "tool_call_id": call["id"]},
        ]
        text = self._try_rendering(messages, None)
        return "probe_name" in text and "probe_result" in text

    def _try_rendering(self, messages: list[JsonObject], tools: list[JsonObject] | None) -> str:
        try:
            prompt = self._tokenizer.render_chat(messages, tools=tools)
        except RequestError:
            return ""
        return self._tokenizer.decode(self._tokenizer.encode_data(prompt))


def _plain_message(message: Message) -> JsonObject:
    """As templates expect it: a string for content unless it has an image, and arguments as objects."""
    texts = [part for part in message.parts if isinstance(part, str)]
    plain = {
        "role": message.role,
        "content": "\n".join(texts)
        if len(texts) == len(message.parts)
        else [*map(_plain_part, message.parts)],
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": [*map(_plain_call, message.calls)] or None,
        "tool_call_id": message.answered_call_id,
    }
    return {key: value for key, value in plain.items() if value is not None}


def _plain_part(part: str | Image) -> JsonObject:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "image": part.content, "detail": part.detail}


def _check_tools(chat: Conversation) -> None:
    """Templates copy and encode these in long calls that hold the GIL."""
    if len(msgspec.json.encode(chat.functions)) > MAX_TOOL_BYTES:
        raise RequestError("tools", f"take more than {MAX_TOOL_BYTES:,} bytes as JSON")
    calls = [call.arguments for message in chat.messages for call in message.calls]
    if len(calls) > MAX_EARLIER_CALLS:
        raise RequestError("messages", f"have more than {MAX_EARLIER_CALLS:,} tool calls")
    # Each call's arguments are JSON inside a string, which the limits on the body don't see.
    if sum(text.count(mark) for text in calls if isinstance(text, str) for mark in "[{,") > MAX_KEYS:
        raise RequestError("messages", f"their tool calls' arguments have more than {MAX_KEYS:,} values")


def _plain_call(call: ToolCall) -> JsonObject:
    arguments: Any = call.arguments or {}
    if isinstance(arguments, str):
        with suppress(ValueError):  # a call that was cut short is still part of the history
            arguments = decode_json(arguments)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _tools_as_text(messages: Sequence[JsonObject], tools: Sequence[JsonObject]) -> list[JsonObject]:
    """Describe the tools in the first message: not every template takes a system message."""
    functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = _TOOL_INSTRUCTIONS.format(functions=functions)
    first, *rest = messages
    if isinstance(first["content"], list):
        return [{**first, "content": [{"type": "text", "text": instructions}, *first["content"]]}, *rest]
    paragraphs = (
        (first["content"], instructions) if first["role"] == "system" else (instructions, first["content"])
    )
    return [{**first, "content": "\n\n".join(paragraphs)}, *rest]


def _calls_as_text(messages: Sequence[JsonObject]) -> list[JsonObject]:
    """Write calls into the assistant's text, and each run of results into one message from the user."""
    rewritten: list[JsonObject] = []
    follows_result = False
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if follows_result:
                rewritten[-1]["content"] += f"\n{result}"
            else:
                rewritten.append({"role": "user", "content": result})
        elif "tool_calls" not in message or isinstance(message["content"], list):
            rewritten.append(message)
        else:
            plain = dict(message)
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in plain.pop("tool_calls"))
            lines = [plain["content"], *(f"{TOOL_CALL}\n{call}\n{END_TOOL_CALL}" for call in calls)]
            rewritten.append({**plain, "content": "\n".join(filter(None, lines))})
        follows_result = message["role"] == "tool"
    return rewritten
