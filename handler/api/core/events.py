"""What a reply says, in no protocol's words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from radixserve.engine.text.reasoning import ReasoningParser
from radixserve.engine.types.outputs import ChoiceDelta, TokenLogprob, Usage
from radixserve.handler.api.core.tools import ToolPolicy
from radixserve.handler.api.parsers.custom_input import CustomInput
from radixserve.handler.api.parsers.formats import HERMES, CallFormat
from radixserve.handler.api.parsers.tool_calls import CallDelta, ToolCallParser


@dataclass(eq=False, slots=True)
class Echo:
    """The prompt, repeated before the reply. Its choices share one object."""

    text: str
    logprobs: Sequence[TokenLogprob] = ()


@dataclass(eq=False, slots=True)
class PromptTokens:
    """A prompt as the model saw it. Its choices share one object."""

    token_ids: Sequence[int]
    logprobs: Sequence[TokenLogprob] = ()


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Text:
    text: str


Event = Echo | Reasoning | Text | CallDelta


@dataclass(slots=True)
class ChoiceUpdate:
    """What a choice has added since its last update. A reply that isn't streamed has one for each choice."""

    index: int
    events: list[Event]
    logprobs: Sequence[TokenLogprob]
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    stop_string: str | None = None  # that ended it
    token_ids: Sequence[int] = ()  # if the job lists them
    prompt: PromptTokens | None = None  # in its first update


@dataclass(frozen=True, slots=True)
class ReplyUsage(Usage):
    """The tokens of all prompts and choices, and the times of the slowest prompt."""

    reasoning_tokens: int = 0


class EventParser:
    """Turns one choice's text into events."""

    def __init__(
        self,
        echo: Echo | None = None,
        reasoning: ReasoningParser | None = None,
        tools: ToolPolicy | None = None,
        call_format: CallFormat = HERMES,
        takes_bare_json: bool = True,
    ) -> None:
        self._echo = echo
        self.reasoning = reasoning
        self._tools = tools = tools or ToolPolicy((), is_forced=False, allows_several=True)
        self._calls = None
        if tools.functions or call_format.framing:
            self._calls = ToolCallParser(tools.schemas, call_format, takes_bare_json)
        self._custom_input: CustomInput | None = None  # of the latest call

    def parse(self, delta: ChoiceDelta, prompt: PromptTokens | None = None) -> ChoiceUpdate:
        update = ChoiceUpdate(delta.index, [], delta.logprobs or (), delta.finish_reason, delta.stop_string)
        update.token_ids, update.prompt = delta.token_ids, prompt
        text, is_last = delta.text, delta.finish_reason is not None
        if self._echo:
            update.events.append(self._echo)
            self._echo = None
        if self.reasoning:
            reasoning, text = self.reasoning.feed(text, is_last=is_last)
            if reasoning:
                update.events.append(Reasoning(reasoning))
        for each in self._calls.feed(text, is_last=is_last) if self._calls else filter(None, [text]):
            if isinstance(each, str):
                update.events.append(Text(each))
            elif self._tools.allows_several or each.index == 0:
                update.events += self._with_custom_input(each)
        if self._calls and delta.finish_reason == "stop":
            update.finish_reason = self._ending(self._calls)
        return update

    def _with_custom_input(self, call: CallDelta) -> list[CallDelta]:
        if call.name is not None:
            self._custom_input = CustomInput() if call.name in self._tools.custom_names else None
        if self._custom_input:
            call.arguments = self._custom_input.feed(call.arguments)
        return [call] if call.name or call.arguments else []

    def _ending(self, calls: ToolCallParser) -> Literal["stop", "length", "tool_calls"]:
        """A stop string or an early end may have cut the last call short, or come before a forced one."""
        if not calls.num_calls:
            return "length" if self._tools.is_forced else "stop"
        is_cut = calls.is_inside_arguments and (self._tools.allows_several or calls.num_calls == 1)
        return "length" if is_cut else "tool_calls"
