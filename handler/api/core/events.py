"""What a reply says, in no protocol's words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from radixserve.engine.text.reasoning import ReasoningParser
from radixserve.engine.types.outputs import ChoiceDelta, TokenLogprob, Usage
from radixserve.handler.api.core.tools import ToolPolicy
from radixserve.handler.api.parsers.tool_calls import CallDelta, ToolCallParser


@dataclass(eq=False, slots=True)
class Echo:
    """The prompt, repeated before the reply. Its choices share one object."""

    text: str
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
    ) -> None:
        self._echo = echo
        self.reasoning = reasoning
        self._calls = tools and ToolCallParser({function.name for function in tools.functions})
        self._allows_several_calls = tools is None or tools.allows_several

    def parse(self, delta: ChoiceDelta) -> ChoiceUpdate:
        update = ChoiceUpdate(delta.index, [], delta.logprobs or (), delta.finish_reason)
        text, is_last = delta.text, delta.finish_reason is not None
        calls: list[CallDelta] = []
        if self._echo:
            update.events.append(self._echo)
            self._echo = None
        if self.reasoning:
            reasoning, text = self.reasoning.feed(text, is_last=is_last)
            if reasoning:
                update.events.append(Reasoning(reasoning))
        if self._calls:
            text, calls = self._calls.feed(text, is_last=is_last)
            if delta.finish_reason == "stop" and self._calls.num_calls:
                # A stop string or an early end may have cut the last call short.
                is_cut = self._calls.is_inside_arguments and (
                    self._allows_several_calls or self._calls.num_calls == 1
                )
                update.finish_reason = "length" if is_cut else "tool_calls"
        if text:
            update.events.append(Text(text))
        if calls:
            update.events += (call for call in calls if self._allows_several_calls or call.index == 0)
        return update
