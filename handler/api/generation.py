"""One completion or chat request, from the engine's outputs to the reply's JSON."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from radixserve.engine.outputs import ChoiceDelta, RequestStreamOutput, TokenLogprob, Usage
from radixserve.handler.api.errors import ApiError
from radixserve.handler.api.reply import Reply
from radixserve.handler.api.schema import GenerationBody, JsonObject

if TYPE_CHECKING:
    from radixserve.engine.request import Request


class ChoiceFormat(Protocol):
    """Spells one choice, less its index. It gets either every delta in turn, or their sum."""

    def chunk(self, delta: ChoiceDelta, prompt_logprobs: Sequence[TokenLogprob]) -> JsonObject | None: ...

    def whole(self, total: ChoiceDelta, prompt_logprobs: Sequence[TokenLogprob]) -> JsonObject: ...


@dataclass(frozen=True)
class ReplyKind:
    id_prefix: str
    whole_object: str
    chunk_object: str


@dataclass
class _Prompt:
    first_index: int
    formats: Sequence[ChoiceFormat]
    deltas: list[list[ChoiceDelta]]  # by choice; kept only for a reply that isn't streamed
    logprobs: Sequence[TokenLogprob] = ()


class Generation:
    """Each prompt is an engine request of its own. Choices are numbered prompt by prompt."""

    def __init__(self, kind: ReplyKind, model_name: str, body: GenerationBody) -> None:
        self.reply = Reply(is_event_stream=body.stream)
        self.requests: dict[str, Request] = {}
        self._streams = body.stream
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._envelope = {
            "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
            "object": kind.chunk_object if body.stream else kind.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }
        self._prompts: dict[str, _Prompt] = {}
        self._usages: list[Usage] = []
        self._has_output = False

    def next_request_id(self) -> str:
        return f"{self._envelope['id']}-{len(self.requests)}"

    def add_prompt(self, request: "Request", formats: Sequence[ChoiceFormat]) -> None:
        first_index = len(self._prompts) * len(formats)
        self.requests[request.request_id] = request
        self._prompts[request.request_id] = _Prompt(first_index, formats, [[] for _ in formats])

    def receive(self, output: RequestStreamOutput) -> bool:
        """Take in one output. True if it shouldn't wait for more: a stream's first, or the reply's last."""
        if output.error is not None:
            raise ApiError(500, output.error)
        prompt = self._prompts[output.request_id]
        if output.prompt_logprobs is not None:
            prompt.logprobs = output.prompt_logprobs
        for delta in output.choices:
            if not self._streams:
                prompt.deltas[delta.index].append(delta)
            elif chunk := prompt.formats[delta.index].chunk(delta, prompt.logprobs):
                self._write([{"index": prompt.first_index + delta.index, **chunk}])
        if output.usage is not None:
            self._usages.append(output.usage)
            if len(self._usages) == len(self._prompts):
                self._finish()
        is_first, self._has_output = not self._has_output, True
        return self.reply.is_complete or (is_first and self._streams)

    def _finish(self) -> None:
        if not self._streams:
            choices = [
                {"index": prompt.first_index + index, **spelling.whole(_sum(deltas), prompt.logprobs)}
                for prompt in self._prompts.values()
                for index, (spelling, deltas) in enumerate(zip(prompt.formats, prompt.deltas, strict=True))
            ]
            self._write(choices, _usage_json(self._usages))
        elif self._streams_usage:
            self._write([], _usage_json(self._usages))
        self.reply.end()

    def _write(self, choices: list[JsonObject], usage: JsonObject | None = None) -> None:
        message = {**self._envelope, "choices": choices}
        self.reply.write({**message, "usage": usage} if usage or self._streams_usage else message)


def _sum(deltas: Sequence[ChoiceDelta]) -> ChoiceDelta:
    return ChoiceDelta(
        index=deltas[-1].index,
        decoded_text="".join(delta.text for delta in deltas),
        logprobs=[entry for delta in deltas for entry in delta.logprobs or ()],
        finish_reason=deltas[-1].finish_reason,
    )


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
