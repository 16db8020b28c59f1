"""One request for generation, from the engine's outputs to the bytes of its reply."""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import accumulate
from operator import call
from typing import TYPE_CHECKING, Protocol

from radixserve.engine.types.outputs import (
    ADAPTER_FAILURE,
    GRAMMAR_FAILURE,
    ChoiceDelta,
    FinishReason,
    RequestStreamOutput,
    TokenLogprob,
    Usage,
)
from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.events import ChoiceUpdate, Echo, EventParser, PromptTokens, ReplyUsage
from radixserve.handler.api.core.transport import HttpReply

if TYPE_CHECKING:
    from radixserve.engine.requests.request import Request

_HELD_LOGPROB_BYTES = 128  # about what one takes in memory, which is more than it takes as JSON
_HELD_TOKEN_BYTES = 8
_QUICKLY_WRITTEN_BYTES = 2**20
_QUICKLY_COUNTED_TOKENS = 2**15


class ReplyWriter(Protocol):
    """A protocol's spelling and framing of one reply. It is used by one thread at a time."""

    reply_id: str
    streams: bool
    warnings: Sequence[str]  # what won't be enforced; set before anything is written
    num_prompt_tokens: int  # likewise

    def stream(self, updates: Iterable[ChoiceUpdate], usage: ReplyUsage | None) -> Iterator[bytes]:
        """The next events of a stream. The usage comes with the last."""

    def whole(self, updates: Iterable[ChoiceUpdate], usage: ReplyUsage) -> Iterator[bytes]: ...


@dataclass(eq=False, slots=True)
class _Choice:
    """Holds what a choice has said until that is written."""

    index: int
    parser: EventParser
    prompt: PromptTokens | None  # until it is taken
    may_retokenize: bool
    has_spoken: bool = False
    token_ids: list[int] = field(default_factory=list)  # all of them, if it may reason or they are listed
    num_listed: int = 0
    stop_string: str | None = None
    text: bytearray = field(default_factory=bytearray)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def take(self, lists_tokens: bool) -> Callable[[], ChoiceUpdate]:
        delta = ChoiceDelta(self.index, [], self.text.decode(), self.logprobs, self.finish_reason)
        delta.stop_string = self.stop_string
        if lists_tokens and (self.finish_reason or not self.may_retokenize):  # a list can't be taken back
            delta.token_ids, self.num_listed = self.token_ids[self.num_listed :], len(self.token_ids)
        parse = partial(self.parser.parse, delta, self.prompt)
        self.text, self.logprobs, self.prompt = bytearray(), [], None
        return parse


class Generation:
    """Each prompt is an engine request of its own. Choices are numbered prompt by prompt."""

    def __init__(
        self,
        writer: ReplyWriter,
        max_reply_bytes: int,
        token_bytes: Callable[[int], bytes],
        lists_tokens: bool = False,
    ) -> None:
        self.reply_id = writer.reply_id
        self.reply = HttpReply(is_event_stream=writer.streams)
        self.requests: dict[str, Request] = {}
        self.num_prompt_tokens = 0
        self.usages: list[Usage] = []
        self.is_finished = False
        self.finish_reasons: set[FinishReason] = set()
        self.first_output_time: float | None = None
        self.writer = writer
        self._lists_tokens = lists_tokens
        self._token_bytes = token_bytes
        self._max_reply_bytes = max_reply_bytes
        self._prompts: dict[str, tuple[list[_Choice], Echo | None]] = {}
        self._unwritten: dict[int, _Choice] = {}
        self._has_taken_all = False
        self._num_tokens = self._held_bytes = self._written_bytes = 0

    @property
    def has_news(self) -> bool:
        """Whether there is anything to write. A reply that isn't streamed is written at its end."""
        if self.is_finished:
            return not self._has_taken_all
        return self.writer.streams and bool(self._unwritten)

    @property
    def writes_quickly(self) -> bool:
        num_counted = self._num_tokens if self.is_finished else 0  # for the usage
        return self._held_bytes <= _QUICKLY_WRITTEN_BYTES and num_counted <= _QUICKLY_COUNTED_TOKENS

    def add_prompt(
        self,
        request: "Request",
        parsers: Sequence[EventParser],
        echo: Echo | None,
        warnings: Sequence[str] = (),
    ) -> None:
        prompt, may_retokenize = PromptTokens(request.given_ids), request.params.grammar is not None
        numbered = enumerate(parsers, start=len(self._prompts) * len(parsers))
        choices = [_Choice(index, parser, prompt, may_retokenize) for index, parser in numbered]
        self.requests[request.request_id] = request
        self.num_prompt_tokens += request.num_prompt_tokens
        self.writer.warnings = [*warnings, *request.warnings]
        self.writer.num_prompt_tokens = self.num_prompt_tokens
        self._prompts[request.request_id] = choices, echo

    def receive(self, output: RequestStreamOutput) -> bool:
        """Take in one output. True if it shouldn't wait for more: a stream's first, or the reply's last."""
        if output.error is not None:
            raise ApiError(
                400 if output.error.startswith((GRAMMAR_FAILURE, ADAPTER_FAILURE)) else 500, output.error
            )
        choices, echo = self._prompts[output.request_id]
        if output.prompt_logprobs is not None and (prompt := choices[0].prompt):
            prompt.logprobs = output.prompt_logprobs
            if echo:
                echo.logprobs = output.prompt_logprobs
        for delta in output.choices:
            self._hold(choices[delta.index], delta, echo)
        if not self.writer.streams:
            self._check_size(self._held_bytes)
        if output.usage is not None:
            self.usages.append(output.usage)
            self.is_finished = len(self.usages) == len(self._prompts)
        if self.first_output_time is None:
            self.first_output_time = time.monotonic()
            return self.writer.streams or self.is_finished
        return self.is_finished

    def take_news(self) -> Callable[[], list[bytes]]:
        """The work of writing it, for any thread. `deliver` its result before taking more."""
        news = [self._unwritten.pop(index).take(self._lists_tokens) for index in sorted(self._unwritten)]
        self._held_bytes, self._has_taken_all = 0, self.is_finished
        return partial(self._write, news)

    def deliver(self, parts: list[bytes]) -> None:
        self.reply.write(parts, is_last=self._has_taken_all)

    def token_counts(self) -> dict[str, int]:
        """So far. How much of a prompt was cached is known only once it has finished."""
        counts = {"prompt_tokens": self.num_prompt_tokens}
        if self.is_finished:
            counts["cached_tokens"] = sum(usage.cached_tokens for usage in self.usages)
        return {**counts, "completion_tokens": self._num_tokens}

    def _hold(self, choice: _Choice, delta: ChoiceDelta, echo: Echo | None) -> None:
        text = delta.text.encode()
        self._num_tokens += len(delta.token_ids) - delta.num_replaced_tokens
        self._held_bytes += len(text)
        if choice.prompt and not choice.has_spoken:
            self._held_bytes += len(echo.text if echo else "") + _logprob_bytes(choice.prompt.logprobs)
            self._held_bytes += self._lists_tokens * _HELD_TOKEN_BYTES * len(choice.prompt.token_ids)
        if choice.parser.reasoning or self._lists_tokens:
            self._held_bytes += self._lists_tokens * _HELD_TOKEN_BYTES * len(delta.token_ids)
            choice.token_ids[len(choice.token_ids) - delta.num_replaced_tokens :] = delta.token_ids
        if delta.logprobs:
            self._held_bytes += _logprob_bytes(delta.logprobs)
            choice.logprobs += delta.logprobs
        if delta.finish_reason:
            self.finish_reasons.add(delta.finish_reason)
        choice.text += text
        choice.has_spoken = True
        choice.finish_reason, choice.stop_string = delta.finish_reason, delta.stop_string
        self._unwritten[choice.index] = choice

    def _write(self, news: list[Callable[[], ChoiceUpdate]]) -> list[bytes]:
        parsed = deque(map(call, news))
        news.clear()  # so that each is freed as it is written: all at once, that would stall the streams
        updates = (parsed.popleft() for _ in range(len(parsed)))
        if self.writer.streams:
            spelling = self.writer.stream(updates, self._usage() if self._has_taken_all else None)
        else:
            spelling = self.writer.whole(updates, self._usage())
        parts = []
        for part in spelling:
            self._written_bytes += len(part)
            self._check_size(self._written_bytes)
            parts.append(part)
        return parts

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._max_reply_bytes:
            limit = f"this server's limit of {self._max_reply_bytes:,} bytes"
            message = f"the reply is larger than {limit}: ask for fewer tokens, choices or logprobs"
            raise ApiError(400, message, code="reply_too_large")

    def _usage(self) -> ReplyUsage:
        slowest = max(
            self.usages, key=lambda each: each.queue_seconds + each.prefill_seconds + each.decode_seconds
        )
        totals = {
            name: sum(getattr(usage, name) for usage in self.usages) if isinstance(value, int) else value
            for name, value in asdict(slowest).items()
        }
        choices = (choice for choices, _ in self._prompts.values() for choice in choices)
        return ReplyUsage(**totals, reasoning_tokens=sum(map(self._count_reasoning_tokens, choices)))

    def _count_reasoning_tokens(self, choice: _Choice) -> int:
        """Up to the end of the closing tag. Counting as they arrive would depend on how steps group them."""
        if not (choice.parser.reasoning and choice.parser.reasoning.has_block):
            return 0
        spelled = [*map(self._token_bytes, choice.token_ids)]
        reasoning, closing_tag, _ = b"".join(spelled).partition(choice.parser.reasoning.closing_tag.encode())
        return bisect_left([0, *accumulate(map(len, spelled))], len(reasoning) + len(closing_tag))


def _logprob_bytes(entries: Sequence[TokenLogprob]) -> int:
    """All have as many alternatives as the last, but for a prompt's first."""
    return _HELD_LOGPROB_BYTES * len(entries) * (1 + len(entries[-1].top_logprobs)) if entries else 0
