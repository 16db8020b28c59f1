"""One completion or chat request, from the engine's outputs to the reply's JSON."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from radixserve.engine.types.outputs import (
    GRAMMAR_FAILURE,
    ChoiceDelta,
    FinishReason,
    RequestStreamOutput,
    TokenLogprob,
    Usage,
)
from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.transport import HttpReply
from radixserve.handler.api.openai.schema import GenerationBody, JsonObject

if TYPE_CHECKING:
    from radixserve.engine.requests.request import Request

_HELD_LOGPROB_BYTES = 128  # about what one takes in memory, which is more than it takes as JSON
_QUICKLY_SPELLED_BYTES = 2**20


class ChoiceFormat(Protocol):
    """Spells one choice, less its index. It gets either every delta in turn, or their sum."""

    def chunk(self, delta: ChoiceDelta, prompt_logprobs: Sequence[TokenLogprob]) -> JsonObject | None: ...

    def whole(self, total: ChoiceDelta, prompt_logprobs: Sequence[TokenLogprob]) -> JsonObject: ...


@dataclass(frozen=True)
class ReplyKind:
    id_prefix: str
    whole_object: str
    chunk_object: str


@dataclass(slots=True)
class _Total:
    """What a choice has said so far, for a reply that isn't streamed."""

    text: bytearray = field(default_factory=bytearray)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def as_delta(self, index: int) -> ChoiceDelta:
        return ChoiceDelta(index, [], self.text.decode(), self.logprobs, self.finish_reason)


@dataclass
class _Prompt:
    first_index: int
    formats: Sequence[ChoiceFormat]
    totals: list[_Total]  # by choice
    logprobs: Sequence[TokenLogprob] = ()


class Generation:
    """Each prompt is an engine request of its own. Choices are numbered prompt by prompt."""

    def __init__(self, kind: ReplyKind, model_name: str, body: GenerationBody, max_reply_bytes: int) -> None:
        self.reply_id = f"{kind.id_prefix}-{uuid.uuid4().hex}"
        self.reply = HttpReply(is_event_stream=body.stream, max_bytes=max_reply_bytes)
        self.requests: dict[str, Request] = {}
        self.usages: list[Usage] = []
        self.finish_reasons: set[FinishReason] = set()
        self.first_output_time: float | None = None
        self._max_reply_bytes = max_reply_bytes
        self._streams = body.stream
        self._streams_usage = body.stream and bool(body.stream_options and body.stream_options.include_usage)
        self._envelope = {
            "id": self.reply_id,
            "object": kind.chunk_object if body.stream else kind.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }
        self._prompts: dict[str, _Prompt] = {}
        self._num_tokens = 0
        self._held_bytes = 0

    @property
    def is_finished(self) -> bool:
        return len(self.usages) == len(self._prompts)

    @property
    def ends_quickly(self) -> bool:
        return self._held_bytes <= _QUICKLY_SPELLED_BYTES

    def next_request_id(self) -> str:
        return f"{self.reply_id}-{len(self.requests)}"

    def add_prompt(self, request: "Request", formats: Sequence[ChoiceFormat], echoed_bytes: int = 0) -> None:
        first_index = len(self._prompts) * len(formats)
        self.requests[request.request_id] = request
        self._prompts[request.request_id] = _Prompt(first_index, formats, [_Total() for _ in formats])
        if not self._streams:
            self._hold(echoed_bytes * len(formats))

    def receive(self, output: RequestStreamOutput) -> bool:
        """Take in one output. True if it shouldn't wait for more: a stream's first, or the reply's last."""
        if output.error is not None:
            raise ApiError(400 if output.error.startswith(GRAMMAR_FAILURE) else 500, output.error)
        prompt = self._prompts[output.request_id]
        if output.prompt_logprobs is not None:
            prompt.logprobs = output.prompt_logprobs
            if not self._streams:
                self._hold(_logprob_bytes(prompt.logprobs) * len(prompt.formats))
        for delta in output.choices:
            self._num_tokens += len(delta.token_ids) - delta.num_replaced_tokens
            if delta.finish_reason:
                self.finish_reasons.add(delta.finish_reason)
            if not self._streams:
                self._add(prompt.totals[delta.index], delta)
            elif chunk := prompt.formats[delta.index].chunk(delta, prompt.logprobs):
                self._write_chunk([{"index": prompt.first_index + delta.index, **chunk}])
        if output.usage is not None:
            self.usages.append(output.usage)
            if self._streams and self.is_finished:
                self._end_stream()
        if self.first_output_time is None:
            self.first_output_time = time.monotonic()
            return self._streams or self.is_finished
        return self.is_finished

    def whole_reply(self) -> HttpReply:
        """Takes the place of `reply` if that isn't a stream. Safe to call from another thread."""
        choices = [
            {"index": prompt.first_index + index, **spelling.whole(total.as_delta(index), prompt.logprobs)}
            for prompt in self._prompts.values()
            for index, (spelling, total) in enumerate(zip(prompt.formats, prompt.totals, strict=True))
        ]
        message = {**self._envelope, "choices": choices, "usage": _usage_json(self.usages)}
        return HttpReply.whole(message, self._max_reply_bytes)

    def token_counts(self) -> dict[str, int]:
        """So far. How much of a prompt was cached is known only once it has finished."""
        counts = {"prompt_tokens": sum(len(request.prompt_ids) for request in self.requests.values())}
        if self.is_finished:
            counts["cached_tokens"] = sum(usage.cached_tokens for usage in self.usages)
        return {**counts, "completion_tokens": self._num_tokens}

    def _add(self, total: _Total, delta: ChoiceDelta) -> None:
        text = delta.text.encode()
        self._hold(len(text) + _logprob_bytes(delta.logprobs) if delta.logprobs else len(text))
        total.text += text
        total.logprobs += delta.logprobs or ()
        total.finish_reason = delta.finish_reason

    def _hold(self, num_bytes: int) -> None:
        self._held_bytes += num_bytes
        self.reply.count(num_bytes)

    def _end_stream(self) -> None:
        if self._streams_usage:
            self._write_chunk([], _usage_json(self.usages))
        self.reply.end()

    def _write_chunk(self, choices: list[JsonObject], usage: JsonObject | None = None) -> None:
        message = {**self._envelope, "choices": choices}
        self.reply.write({**message, "usage": usage} if self._streams_usage else message)


def _logprob_bytes(entries: Sequence[TokenLogprob]) -> int:
    return _HELD_LOGPROB_BYTES * sum(1 + len(entry.top_logprobs) for entry in entries)


def _usage_json(usages: Sequence[Usage]) -> JsonObject:
    prompt_tokens = sum(usage.prompt_tokens for usage in usages)
    completion_tokens = sum(usage.completion_tokens for usage in usages)
    slowest = max(
        usages, key=lambda usage: usage.queue_seconds + usage.prefill_seconds + usage.decode_seconds
    )
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": sum(usage.cached_tokens for usage in usages),
            "pinned_tokens": sum(usage.pinned_tokens for usage in usages),
        },
        "completion_tokens_details": {
            "accepted_prediction_tokens": sum(usage.accepted_draft_tokens for usage in usages),
            "rejected_prediction_tokens": sum(usage.rejected_draft_tokens for usage in usages),
        },
        "timings": {
            "queue_seconds": round(slowest.queue_seconds, 6),
            "prefill_seconds": round(slowest.prefill_seconds, 6),
            "decode_seconds": round(slowest.decode_seconds, 6),
        },
    }
