"""What a request's client has been sent, from which another replica can go on."""

import time
from dataclasses import dataclass, field, replace

from radixserve.engine.requests.request import ReplySoFar, Request
from radixserve.engine.types.outputs import FinishReason, RequestStreamOutput, Usage


@dataclass
class _Sent:
    token_ids: list[int] = field(default_factory=list)
    num_characters: int = 0
    num_logprobs: int = 0
    finish_reason: FinishReason | None = None


class Transcript:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._choices = [_Sent() for _ in range(request.params.n)]
        self._first_output_time: float | None = None

    @property
    def has_output(self) -> bool:
        return self._first_output_time is not None

    def record(self, output: RequestStreamOutput) -> None:
        self._first_output_time = self._first_output_time or time.monotonic()
        for delta in output.choices:
            sent = self._choices[delta.index]
            sent.token_ids[len(sent.token_ids) - delta.num_replaced_tokens :] = delta.token_ids
            sent.num_characters += len(delta.text)
            sent.num_logprobs += len(delta.logprobs or ())
            sent.finish_reason = delta.finish_reason

    def remainder(self) -> Request:
        """A request for all that hasn't been sent yet."""
        if not self.has_output:
            return self._request
        return replace(
            self._request,
            params=replace(self._request.params, prompt_logprobs=None),  # they went with the first output
            replies_so_far=[self._so_far(sent) for sent in self._choices],
        )

    def whole_usage(self, last: Usage, prefill: Usage | None) -> Usage:
        """The whole request's usage, from that of the replica that ended it and of one that prefilled."""
        now = time.monotonic()
        first_output_time = self._first_output_time or now
        waited = first_output_time - self._request.arrival_time
        prefill_seconds = min(waited, last.prefill_seconds + (prefill.prefill_seconds if prefill else 0))
        return replace(
            last,
            cached_tokens=min(last.cached_tokens, prefill.cached_tokens if prefill else last.prompt_tokens),
            queue_seconds=waited - prefill_seconds,
            prefill_seconds=prefill_seconds,
            decode_seconds=now - first_output_time,
        )

    def _so_far(self, sent: _Sent) -> ReplySoFar:
        # A token whose logprob was still held back, with its text, must be drawn again to get one.
        redraws = self._request.params.logprobs is not None and not sent.finish_reason
        kept = sent.token_ids[: sent.num_logprobs if redraws else None]
        return ReplySoFar(kept, len(sent.token_ids) - len(kept), sent.num_characters, sent.finish_reason)
