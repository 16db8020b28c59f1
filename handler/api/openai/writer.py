"""What the replies of both endpoints share: the envelope, the usage and a stream's framing."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice

import msgspec
from msgspec.json import encode

from radixserve.engine.types.outputs import TokenLogprob
from radixserve.handler.api.core.events import ChoiceUpdate, PromptTokens, ReplyUsage
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.openai.schema import GenerationBody


class Writer(ABC):
    def __init__(self, id_prefix: str, kind: str, model_name: str, body: GenerationBody) -> None:
        self.reply_id = f"{id_prefix}-{uuid.uuid4().hex}"
        self.streams = body.stream
        self.warnings: Sequence[str] = ()
        self.num_prompt_tokens = 0
        self._lists_tokens = body.return_token_ids
        self._prompt_fields = lru_cache(1)(partial(_prompt_fields, body))  # a prompt's choices come together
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

    def beside_choices(self, update: ChoiceUpdate) -> JsonObject:
        """Further fields of the message that holds the update."""
        return {}

    def prompt_fields(self, update: ChoiceUpdate) -> JsonObject:
        return self._prompt_fields(update.prompt) if update.prompt else {}

    def stream(self, updates: Iterable[ChoiceUpdate], usage: ReplyUsage | None) -> Iterator[bytes]:
        for update in updates:
            if choice := self._choice(update):
                yield b"data: %b\n\n" % encode(self._message(choices=[choice], **self.beside_choices(update)))
        if usage and "usage" in self._envelope:
            yield b"data: %b\n\n" % encode(self._message(choices=[], usage=_usage_json(usage)))
        if usage:
            yield b"data: [DONE]\n\n"

    def whole(self, updates: Iterable[ChoiceUpdate], usage: ReplyUsage) -> Iterator[bytes]:
        """Choice by choice, because the encoder holds the GIL for as long as it runs."""
        gap = b"\0"  # which JSON always escapes
        closing = b""
        for update in updates:
            opening = b","
            if not closing:
                fields = {"choices": [msgspec.Raw(gap)], "usage": _usage_json(usage)}
                opening, closing = encode(self._message(**fields, **self.beside_choices(update))).split(gap)
            yield opening
            yield encode(self._choice(update))
        yield closing + b"\n"

    def _choice(self, update: ChoiceUpdate) -> JsonObject | None:
        choice = self.choice(update)
        return choice | {"token_ids": update.token_ids} if choice and self._lists_tokens else choice

    def _message(self, **fields: object) -> JsonObject:
        if self.warnings:  # in the first message only
            fields["warnings"], self.warnings = self.warnings, ()
        return {**self._envelope, **fields}


def encoded(value: JsonObject) -> msgspec.Raw:
    """For the many small parts of a large reply. As bytes they cost its encoder and the collector nothing."""
    return msgspec.Raw(encode(value))


def _prompt_fields(body: GenerationBody, prompt: PromptTokens) -> JsonObject:
    fields: JsonObject = {"prompt_token_ids": prompt.token_ids} if body.return_token_ids else {}
    if (count := body.prompt_logprobs) is not None:
        fields["prompt_logprobs"] = [
            None if entry.logprob is None else encoded(_ranked(entry, count)) for entry in prompt.logprobs
        ]
    return fields


def _ranked(entry: TokenLogprob, count: int) -> JsonObject:
    """The prompt's token and then the likeliest, by their ids."""
    listed: JsonObject = {}
    for rank, each in [(entry.rank, entry), *enumerate(islice(entry.top_logprobs, count), start=1)]:
        fields = {"logprob": each.logprob, "rank": rank, "decoded_token": each.token}
        listed.setdefault(str(each.token_id), fields)
    return listed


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
