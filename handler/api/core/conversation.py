"""A conversation, and its way to a prompt through the model's chat template."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec

from radixserve.engine.multimodal.reader import MAX_IMAGES
from radixserve.engine.types.data import Data, TextData
from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.core import history
from radixserve.handler.api.core.errors import renamed_fields
from radixserve.handler.api.core.images import load_image_url
from radixserve.handler.api.core.json_text import MAX_KEYS, JsonObject
from radixserve.handler.api.core.template import ChatTemplate
from radixserve.handler.api.core.tools import Function

if TYPE_CHECKING:
    from radixserve.engine.text.tokenizer import Tokenizer

MAX_EARLIER_CALLS = 16_384
MAX_TOOL_BYTES = 2**21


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
        self._templates = [ChatTemplate(tokenizer, has_tools) for has_tools in (False, True)]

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

    def template(self, chat: Conversation) -> ChatTemplate:
        return self._templates[bool(chat.functions)]

    def render(self, chat: Conversation) -> list[Data]:
        """Its images must have been fetched."""
        if not chat.messages:
            raise RequestError("messages", "must not be empty")
        _check_tools(chat)
        if chat.continues_final_message and (len(chat.messages) < 2 or chat.messages[-1].role != "assistant"):
            raise RequestError("continue_final_message", "needs a last message from the assistant")
        template = self.template(chat)
        messages = history.fit_messages([*map(_plain_message, chat.messages)], template)
        tools = [*map(_plain_function, chat.functions)]
        if tools and not template.shows_tools:
            messages, tools = history.tools_as_text(messages, tools, template.call_format), []
        variables = _reasoning_variables(template, chat.reasoning_effort) | chat.template_variables
        refusals = []
        for attempt in _attempts(messages, tools):
            try:
                prompt = self._render(chat, *attempt, variables)
                break
            except RequestError as refusal:
                refusals.append(refusal)
        else:
            raise refusals[0]
        if chat.adds_special_tokens and isinstance(prompt[0], TextData):
            prompt[0] = replace(prompt[0], add_special_tokens=True)
        return prompt

    def _render(
        self, chat: Conversation, messages: list[JsonObject], tools: list[JsonObject], variables: JsonObject
    ) -> list[Data]:
        render = partial(self._tokenizer.render_chat, tools=tools or None, template_kwargs=variables)
        if not chat.continues_final_message:
            return render(messages, add_generation_prompt=chat.adds_generation_prompt)
        try:
            return render(messages, continue_final_message=True)
        except RequestError:  # transformers gives up on a template that rewrites the message
            return [*render(messages[:-1]), TextData(messages[-1]["content"], add_special_tokens=False)]


def effort_variables(effort: str) -> JsonObject:
    """A template that has no switch for reasoning is unmoved by these."""
    return {"enable_thinking": effort not in ("none", "off", "disabled"), "reasoning_effort": effort}


def _reasoning_variables(template: ChatTemplate, effort: str | None) -> JsonObject:
    if effort is None:
        return {}
    if "reasoning_effort" in template.source:
        return {"reasoning_effort": effort}
    if effort == "none" or "enable_thinking" in template.source:
        return {"enable_thinking": effort != "none"}
    raise RequestError("reasoning_effort", "is not supported by this model's chat template")


def _attempts(
    messages: list[JsonObject], tools: list[JsonObject]
) -> Iterator[tuple[list[JsonObject], list[JsonObject]]]:
    """As they are, and then with the repairs that a strict template needs."""
    yield messages, tools
    if (plain := [*map(history.plain_tool, tools)]) != tools:
        yield messages, plain
    if (alternating := history.alternating(messages)) != messages:
        yield alternating, tools
        if plain != tools:
            yield alternating, plain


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
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _plain_function(function: Function) -> JsonObject:
    fields = {"name": function.name, "description": function.description, "parameters": function.parameters}
    return {
        "type": "function",
        "function": {key: value for key, value in fields.items() if value is not None},
    }
