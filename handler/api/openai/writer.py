"""What the replies of both endpoints share: the envelope, the usage and a stream's framing."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec.json import encode

from radixserve.handler.api.core.events import ChoiceUpdate, ReplyUsage
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.openai.schema import GenerationBody


class Writer(ABC):
    def __init__(self, id_prefix: str, kind: str, model_name: str, body: GenerationBody) -> None:
        self.reply_id = f"{id_prefix}-{uuid.uuid4().hex}"
        self.streams = body.stream
        self.warnings: Sequence[str] = ()
        self._envelope: JsonObject = {
            "id": self.reply_id,
            "object": kind,
            "created": int(time.time()),
            "model": model_name,
        }
        if body.stream and body.stream_options and body.stream_options.include_usage:
            self._envelope["usage"] = None

    @abstractmethod
    def choice(self, update: ChoiceUpdate) -> JsonObject | None:
        """None if a stream has nothing to say."""

    def stream(self, updates: Iterable[ChoiceUpdate], usage: ReplyUsage | None) -> Iterator[bytes]:
        for choice in filter(None, map(self.choice, updates)):
            yield b"data: %b\n\n" % encode(self._message(choices=[choice]))
        if usage and "usage" in self._envelope:
            yield b"data: %b\n\n" % encode(self._message(choices=[], usage=_usage_json(usage)))
        if usage:
            yield b"data: [DONE]\n\n"

    def whole(self, updates: Iterable[ChoiceUpdate], usage: ReplyUsage) -> Iterator[bytes]:
        """Choice by choice, because the encoder holds the GIL for as long as it runs."""
        gap = b"\0"  # which JSON always escapes
        message = self._message(choices=[msgspec.Raw(gap)], usage=_usage_json(usage))
        opening, closing = encode(message).split(gap)
        for position, update in enumerate(updates):
            yield b"," if position else opening
            yield encode(self.choice(update))
        yield closing + b"\n"

    def _message(self, **fields: object) -> JsonObject:
        if self.warnings:  # in the first message only
            fields["warnings"], self.warnings = self.warnings, ()
        return {**self._envelope, **fields}


def encoded(value: JsonObject) -> msgspec.Raw:
    """For the many small parts of a large reply. As bytes they cost its encoder and the collector nothing."""
    return msgspec.Raw(encode(value))


def _usage_json(usage: ReplyUsage) -> JsonObject:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens, "pinned_tokens": usage.pinned_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_draft_tokens,
            "rejected_prediction_tokens": usage.rejected_draft_tokens,
        },
        "timings": {
            "queue_seconds": round(usage.queue_seconds, 6),
            "prefill_seconds": round(usage.prefill_seconds, 6),
            "decode_seconds": round(usage.decode_seconds, 6),
        },
    }
