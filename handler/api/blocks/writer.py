"""Cuts a reply's events into blocks, each of which is opened, extended and closed before the next."""

import io
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec.json import encode

from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.events import ChoiceUpdate, Reasoning, ReplyUsage, Text
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.parsers.tool_calls import CallDelta

MAX_NAMED_TOOLS = 8


@dataclass(slots=True)
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str = ""  # of the tool that is called
    call_id: str = ""  # less the protocol's prefix
    content: io.StringIO = field(default_factory=io.StringIO)


def named_event(event: JsonObject) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


def left_out_tools(kinds: Sequence[str]) -> list[str]:
    """The warning, if any, about tools that only their provider can run or describe."""
    named = ", ".join(kind[:40] for kind in [*dict.fromkeys(kinds)][:MAX_NAMED_TOOLS])
    return [f"tools: this server has no built-in tools, so the model is not shown {named}"] if kinds else []


class BlockWriter(ABC):
    """A reply that isn't streamed is built by the same steps, so the two can't differ."""

    def __init__(self, reply_id: str, streams: bool, notes: Sequence[str]) -> None:
        self.reply_id = reply_id
        self.streams = streams
        self.warnings: Sequence[str] = ()
        self.num_prompt_tokens = 0
        self._notes = notes  # the protocol's own warnings
        self._block: Block | None = None
        self._has_begun = False
        self._last = ChoiceUpdate(0, [], (), None)

    @abstractmethod
    def begin(self) -> Iterator[JsonObject]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterator[JsonObject]: ...

    @abstractmethod
    def extend(self, block: Block, piece: str) -> Iterator[JsonObject]: ...

    @abstractmethod
    def close(self, block: Block, is_cut: bool) -> Iterator[JsonObject]: ...

    @abstractmethod
    def finish(self, last: ChoiceUpdate, usage: ReplyUsage) -> JsonObject:
        """The whole reply, once every block is closed."""

    @abstractmethod
    def end(self, reply: JsonObject) -> Iterator[JsonObject]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> bytes:
        """The events that would end the stream now. It changes nothing, since the stream may yet go on."""

    def frame(self, event: JsonObject) -> bytes:
        return named_event(event)

    def stream(self, updates: Iterable[ChoiceUpdate], usage: ReplyUsage | None) -> Iterator[bytes]:
        yield from map(self.frame, self._events(updates))
        if usage:
            yield from map(self.frame, self.end(self.finish(self._last, usage)))

    def whole(self, updates: Iterable[ChoiceUpdate], usage: ReplyUsage) -> Iterator[bytes]:
        deque(self._events(updates), maxlen=0)
        yield encode(self.finish(self._last, usage)) + b"\n"

    def warning_fields(self) -> JsonObject:
        return {"warnings": warnings} if (warnings := [*self._notes, *self.warnings]) else {}

    def _events(self, updates: Iterable[ChoiceUpdate]) -> Iterator[JsonObject]:
        if not self._has_begun:
            self._has_begun = True
            yield from self.begin()
        for update in updates:
            self._last = update
            for event in update.events:
                match event:
                    case Reasoning(text):
                        yield from self._add("reasoning", text)
                    case Text(text):
                        yield from self._add("text", text)
                    case CallDelta():
                        yield from self._add("call", event.arguments, event)
            if update.finish_reason and self._block:
                yield from self.close(self._block, is_cut=update.finish_reason == "length")

    def _add(
        self, kind: Literal["reasoning", "text", "call"], piece: str, call: CallDelta | None = None
    ) -> Iterator[JsonObject]:
        block = self._block
        if block is None or block.kind != kind or (call and call.name is not None):
            if block:
                yield from self.close(block, is_cut=False)
            block = self._block = Block(block.index + 1 if block else 0, kind)
            if call:
                block.name, block.call_id = call.name or "", call.id
            yield from self.open(block)
        if piece:
            block.content.write(piece)
            yield from self.extend(block, piece)
