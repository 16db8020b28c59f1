"""Puts the blocks of an earlier reply together again, so that it renders to the tokens it was made of."""

import base64
from contextlib import suppress
from dataclasses import dataclass, field

from radixserve.handler.api.core.conversation import Message, ToolCall

_REASONING_FORMAT = "radixserve1."  # clients store these strings, so they carry a version


@dataclass
class AssistantTurn:
    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def message(self) -> Message:
        return Message(
            "assistant", ["".join(self.texts)], reasoning="".join(self.reasoning) or None, calls=self.calls
        )


def assistant_turn(turns: list[Message | AssistantTurn], is_new: bool = False) -> AssistantTurn:
    """The one that `turns` ends with, which is added if need be."""
    if not is_new and turns and isinstance(last := turns[-1], AssistantTurn):
        return last
    turns.append(turn := AssistantTurn())
    return turn


def finish_turns(turns: list[Message | AssistantTurn]) -> list[Message]:
    return [turn.message() if isinstance(turn, AssistantTurn) else turn for turn in turns]


def pack_reasoning(text: str) -> str:
    """For the opaque field that is all that some clients send back. It is encoded, not encrypted."""
    return _REASONING_FORMAT + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str | None) -> str:
    """Empty for another server's, which only that server can read."""
    if packed and packed.startswith(_REASONING_FORMAT):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_REASONING_FORMAT), validate=True).decode()
    return ""
