"""From OpenAI's messages and tools to a prompt, through the model's chat template."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from radixserve.engine.multimodal.reader import MAX_IMAGES
from radixserve.engine.types.data import Data, TextData
from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.core.json_text import MAX_KEYS, decode_json
from radixserve.handler.api.openai.content import content_text, content_with_images
from radixserve.handler.api.openai.schema import ChatBody, JsonObject, Message, ToolCall
from radixserve.handler.api.parsers.tags import END_TOOL_CALL, TOOL_CALL

if TYPE_CHECKING:
    from radixserve.engine.text.tokenizer import Tokenizer

_TOOL_INSTRUCTIONS = """\
You can call these functions:
{functions}

To call one, reply with:
<tool_call>
{{"name": <function name>, "arguments": <JSON object>}}
</tool_call>"""


class ChatRenderer:
    def __init__(self, tokenizer: "Tokenizer", image_hosts: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._image_hosts = image_hosts

    def render(self, body: ChatBody) -> list[Data]:
        if not body.messages:
            raise RequestError("messages", "must not be empty")
        # Both before anything is fetched.
        if body.num_images and not self._tokenizer.takes_images:
            raise RequestError("messages", "this model reads only text, and takes no images")
        if body.num_images > MAX_IMAGES:
            raise RequestError(
                "messages", f"has {body.num_images} images, but at most {MAX_IMAGES} are taken"
            )
        _check_arguments(body)
        messages = [
            _plain_message(f"messages[{index}]", item, self._image_hosts)
            for index, item in enumerate(body.messages)
        ]
        offered = [] if body.tool_choice == "none" else body.tools
        tools = [{"type": "function", "function": msgspec.to_builtins(tool.function)} for tool in offered]
        continued: list[Data] = []
        if body.continue_final_message:
            if len(messages) < 2 or messages[-1]["role"] != "assistant":
                raise RequestError("continue_final_message", "needs a last message from the assistant")
            continued.append(TextData(messages.pop()["content"], add_special_tokens=False))
        if any(item["role"] == "tool" or "tool_calls" in item for item in messages) and not self._shows_calls:
            messages = _calls_as_text(messages)
        if tools and not self._shows_tools:
            messages, tools = _tools_as_text(messages, tools), []
        prompt = self._tokenizer.render_chat(
            messages,
            tools=tools or None,
            add_generation_prompt=body.add_generation_prompt or body.continue_final_message,
            template_kwargs=self._reasoning_kwargs(body.reasoning_effort) | body.chat_template_kwargs,
        )
        return [*prompt, *continued]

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


def _plain_message(field: str, message: Message, image_hosts: Sequence[str]) -> JsonObject:
    """The message as templates expect it: plain content, no developer role, arguments as objects."""
    for name in ("audio", "function_call"):
        if getattr(message, name) is not None:
            raise RequestError(f"{field}.{name}", "is not supported by this server")
    content: Any = message.content
    if content is None and message.role != "assistant":
        raise RequestError(f"{field}.content", "is required")
    if content and message.role == "user":
        content = content_with_images(f"{field}.content", content, image_hosts)
    elif content:
        content = content_text(f"{field}.content", content, "\n")
    plain = {
        "role": "system" if message.role == "developer" else message.role,
        "content": content or message.refusal or "",
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": [_plain_call(call) for call in message.tool_calls or ()] or None,
        "tool_call_id": message.tool_call_id,
    }
    return {key: value for key, value in plain.items() if value is not None}


def _check_arguments(body: ChatBody) -> None:
    """Each call's arguments are JSON inside a string, which the limits on the body don't see."""
    calls = (call.function.arguments for message in body.messages for call in message.tool_calls or ())
    if sum(text.count(mark) for text in calls if isinstance(text, str) for mark in "[{,") > MAX_KEYS:
        raise RequestError("messages", f"their tool calls' arguments have more than {MAX_KEYS:,} values")


def _plain_call(call: ToolCall) -> JsonObject:
    arguments: Any = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = decode_json(arguments)
        except ValueError:
            arguments = call.function.arguments  # a call that was cut short is still part of the history
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or "", "type": "function", "function": function}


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
