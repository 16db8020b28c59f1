"""What a chat template can show, and how its model writes. Only rendering a few messages tells."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from radixserve.engine.types.data import TextData
from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.parsers.formats import (
    CALL_FORMATS,
    HERMES,
    ID,
    NAME,
    REASONING_FORMATS,
    THINK,
    CallFormat,
    ReasoningFormat,
)

if TYPE_CHECKING:
    from radixserve.engine.text.tokenizer import Tokenizer

SHORT_ID_LENGTH = 9

_ID = "probe0001"
_FUNCTION = {"name": "probe_name", "description": "", "parameters": {"type": "object", "properties": {}}}
_SYSTEM = {"role": "system", "content": "probe_system"}
_USER = {"role": "user", "content": "probe_question"}
_ANSWER = {"role": "assistant", "content": "probe_answer"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    """A checkpoint may have another template for requests with tools."""

    def __init__(self, tokenizer: "Tokenizer", has_tools: bool) -> None:
        self.tokenizer = tokenizer
        self._tools = [{"type": "function", "function": _FUNCTION}] if has_tools else None

    @cached_property
    def source(self) -> str:
        named = self.tokenizer.pretrained.chat_template
        for_tools = named.get("tool_use") if self._tools and isinstance(named, dict) else None
        return for_tools or self.tokenizer.chat_template or ""

    @cached_property
    def shows_tools(self) -> bool:
        return "probe_name" in self._render([_USER])

    @cached_property
    def shows_system(self) -> bool:
        return "probe_system" in self._render([_SYSTEM, _USER]) or self._defies_probes

    @cached_property
    def shows_later_system(self) -> bool:
        """In its place. One that moves to the top would change the prefix."""
        text = self._render([_USER, _ANSWER, _SYSTEM, _USER])
        return "probe_system" in text.partition("probe_answer")[2] or self._defies_probes

    @cached_property
    def shows_results(self) -> bool:
        return "probe_result" in self._render(self._called())

    @cached_property
    def shows_calls(self) -> bool:
        return self.shows_results and "probe_name" in self._called_text

    @cached_property
    def shows_parallel_calls(self) -> bool:
        return "other_name" in self._render(self._called(names=("probe_name", "other_name")))

    @cached_property
    def takes_object_arguments(self) -> bool:
        return bool(self._render(_with_calls(["probe_name"], {}, _ID)))

    @cached_property
    def takes_text_arguments(self) -> bool:
        return bool(self._render(_with_calls(["probe_name"], '{"cut', _ID)))

    @cached_property
    def takes_long_ids(self) -> bool:
        return bool(self._render(self._called(call_id=f"call_{_ID}")))

    @cached_property
    def takes_reasoning_beside_text(self) -> bool:
        """In a message with calls."""
        return bool(self._render(self._called(content="probe_answer", **{self.reasoning_key: "a"})))

    @cached_property
    def space_before_calls(self) -> str:
        """What it puts between a message's text and its calls."""
        if not self.shows_calls:
            return "\n" if self.call_format is HERMES else ""
        return _space(r"probe_answer(\s*)", self._render(self._called(content="probe_answer")))

    @cached_property
    def call_format(self) -> CallFormat:
        return self.own_call_format or HERMES

    @cached_property
    def own_call_format(self) -> CallFormat | None:
        if not self.shows_calls:
            return next(
                (each for each in CALL_FORMATS.values() if each.hint and each.hint in self.source), None
            )
        for spaces in ("", r"\s*"):  # as they are in the format, or else anyhow
            for each in CALL_FORMATS.values():
                start = (each.opening + each.heads[0]).replace(NAME, "probe_name")
                parts = (part.split() if spaces else [part] for part in start.split(ID))
                pattern = r"\w+".join(spaces.join(map(re.escape, words)) for words in parts)
                if re.search(pattern, self._called_text):
                    return each
        return None

    @cached_property
    def own_reasoning_format(self) -> ReasoningFormat | None:
        """None if nothing says that the model reasons."""
        found = (each for each in REASONING_FORMATS if each.opening in self.source)
        return next(found, THINK if THINK.closing in self.source else None)

    @cached_property
    def reasoning_format(self) -> ReasoningFormat:
        return self.own_reasoning_format or THINK

    @cached_property
    def reasoning_key(self) -> str:
        named = (key for key in _REASONING_KEYS if key in self.source)
        return next((key for key in named if self._reasoned_text(key)), _REASONING_KEYS[0])

    @cached_property
    def spaced_reasoning_tags(self) -> tuple[str, str]:
        """With the spaces that it puts around them."""
        own = self.reasoning_format
        if not (text := self._reasoned_text(self.reasoning_key)):
            return (
                (f"{own.opening}\n", f"\n{own.closing}\n\n") if own is THINK else (own.opening, own.closing)
            )
        opening, closing = re.escape(own.opening), re.escape(own.closing)
        before = _space(rf"^(\s*){opening}", text.removeprefix(self._render([_USER])))
        after = "" if own.answer_header else _space(rf"probe_thought\s*{closing}(\s*)", text)
        return (
            before + own.opening + _space(rf"{opening}(\s*)probe_thought", text),
            _space(rf"probe_thought(\s*){closing}", text) + own.closing + after,
        )

    @cached_property
    def _defies_probes(self) -> bool:
        """As one does that needs variables from the request."""
        return "probe_question" not in self._render([_USER])

    @cached_property
    def _called_text(self) -> str:
        return self._render(self._called()).partition("probe_question")[2]

    def _reasoned_text(self, key: str) -> str:
        """Templates differ in which messages' reasoning they keep."""
        fields = {key: "probe_thought"}
        texts = (self._render(each, False) for each in ([_USER, _ANSWER | fields], self._called(**fields)))
        return next((text for text in texts if "probe_thought" in text), "")

    def _called(self, names: Any = ("probe_name",), call_id: Any = _ID, **fields: Any) -> list[JsonObject]:
        for each in CALL_FORMATS.values():
            if each.history_id and each.opening in self.source:  # it shows a name only as part of the id
                call_id = each.history_id.replace(ID, "0")
        return _with_calls(names, {} if self.takes_object_arguments else "{}", call_id, **fields)

    def _render(self, messages: Sequence[JsonObject], add_generation_prompt: bool = True) -> str:
        """Empty if the template refuses them."""
        try:
            prompt = self.tokenizer.render_chat(messages, self._tools, add_generation_prompt)
        except RequestError:
            return ""
        return "".join(piece.text for piece in prompt if isinstance(piece, TextData))


def _with_calls(names: Sequence[str], arguments: object, call_id: str, **fields: str) -> list[JsonObject]:
    calls = [
        {
            "id": call_id.replace(NAME, name),
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        for name in names
    ]
    results = [{"role": "tool", "content": "probe_result", "tool_call_id": call["id"]} for call in calls]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


def _space(pattern: str, text: str) -> str:
    return found[1] if (found := re.search(pattern, text)) else ""
