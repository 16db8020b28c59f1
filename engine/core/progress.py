"""A request from its arrival to its usage."""

import time

from radixserve.engine.core.choice import Choice
from radixserve.engine.core.request import Request
from radixserve.engine.text.tokenizer import Tokenizer
from radixserve.engine.types.outputs import RequestStreamOutput, Usage


class RequestProgress:
    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.request = request
        self.choices = [Choice(request, index, tokenizer) for index in range(request.params.n)]
        # Those to schedule. The others fork from them, or had ended before the request was resumed.
        self.leading_choices = [choice for choice in self.choices if not choice.finish_reason]
        if not request.replies_so_far:
            self.leading_choices, self.choices[0].forks = self.choices[:1], self.choices[1:]
        self.pinned_tokens = 0
        self._scheduled_time: float | None = None
        self._first_token_time: float | None = None

    @property
    def is_finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    @property
    def has_output(self) -> bool:
        return self._first_token_time is not None

    def mark_scheduled(self) -> None:
        self._scheduled_time = self._scheduled_time or time.monotonic()

    def take_output(self, advanced: list[Choice]) -> RequestStreamOutput:
        """The message for the choices that got tokens in a step."""
        self._first_token_time = self._first_token_time or time.monotonic()
        first = self.choices[0]
        prompt_logprobs, first.prompt_logprobs = first.prompt_logprobs, None
        deltas = [choice.take_delta() for choice in advanced]
        return RequestStreamOutput(self.request.request_id, deltas, prompt_logprobs)

    def usage(self) -> Usage:
        now = time.monotonic()
        scheduled, first_token = self._scheduled_time or now, self._first_token_time or now
        return Usage(
            prompt_tokens=len(self.request.prompt_ids),
            cached_tokens=self.choices[0].num_cached_tokens or 0,
            completion_tokens=sum(choice.num_generated_tokens for choice in self.choices),
            queue_seconds=scheduled - self.request.arrival_time,
            prefill_seconds=first_token - scheduled,
            decode_seconds=now - first_token,
            pinned_tokens=self.pinned_tokens,
            accepted_draft_tokens=sum(choice.num_accepted_drafts for choice in self.choices),
            rejected_draft_tokens=sum(choice.num_rejected_drafts for choice in self.choices),
        )
