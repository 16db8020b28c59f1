"""The requests that the engine is serving, and the messages that it has for them."""

import time
from collections import Counter
from collections.abc import Iterable
from functools import partial

from radixserve.engine.cache.pins import Pins
from radixserve.engine.core.stats import USAGE_TOTALS
from radixserve.engine.lora.pool import AdapterLease, AdapterPool
from radixserve.engine.requests.choice import Choice
from radixserve.engine.requests.request import Request
from radixserve.engine.scheduler.connector import KVConnector
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.text.tokenizer import Tokenizer
from radixserve.engine.types.faults import catch_fault
from radixserve.engine.types.outputs import GRAMMAR_FAILURE, RequestStreamOutput, Usage


class LiveRequests:
    """Tokens and messages collect here, so that none is lost when a step breaks off."""

    def __init__(
        self,
        scheduler: Scheduler[Choice],
        tokenizer: Tokenizer,
        pins: Pins,
        connector: KVConnector,
        adapters: AdapterPool | None = None,
    ) -> None:
        self.by_id: dict[str, list[Choice]] = {}
        self.totals: Counter[str] = Counter()
        self._scheduler = scheduler
        self._tokenizer = tokenizer
        self._pins = pins
        self._connector, self._adapters = connector, adapters
        self._advanced: dict[str, list[Choice]] = {}
        self._failures: dict[str, str] = {}
        self._outputs: list[RequestStreamOutput] = []

    def add(self, request: Request) -> None:
        if request.request_id in self.by_id:
            raise ValueError(f"request {request.request_id!r} is already running")
        count = 1 if request.beams and not request.replies_so_far else request.params.n
        lease = None
        if request.adapter and request.adapter.start is not None and self._adapters is not None:
            lease = AdapterLease(
                self._adapters, request.adapter, request.prompt_ids, bool(request.replies_so_far)
            )
        choices = [Choice(request, index, self._tokenizer, lease) for index in range(count)]
        self.by_id[request.request_id] = choices
        if not request.replies_so_far:  # the choices of one that is resumed have parted ways already
            choices[0].forks, choices = choices[1:], choices[:1]
        for choice in choices:
            if choice.is_live:
                self._scheduler.add(choice)

    def _drop(self, request_id: str, keep_kv: bool) -> None:
        for choice in self.by_id[request_id]:
            self._scheduler.finish(choice, keep_kv)
        del self.by_id[request_id]

    def forget(self, request_id: str, keep_kv: bool) -> None:
        """Drop a request, with all that a step has recorded for it: Ctrl-C may have cut that step short."""
        if request_id in self.by_id:
            self._drop(request_id, keep_kv)
        self._outputs = [output for output in self._outputs if output.request_id != request_id]
        self._advanced.pop(request_id, None)
        self._failures.pop(request_id, None)

    def live_choices(self) -> list[Choice]:
        return [choice for choices in self.by_id.values() for choice in choices if choice.is_live]

    def record_tokens(self, choice: Choice) -> None:
        self._advanced.setdefault(choice.request.request_id, []).append(choice)

    def record_failure(self, request_id: str, reason: str) -> None:
        self._failures.setdefault(request_id, reason)

    def report(self) -> None:
        """Write the messages for what has been recorded, and let go of what has ended."""
        for request_id, choices in self._advanced.copy().items():
            if request_id not in self._failures:
                has_ended = self._release_finished(choices)
                write = partial(self._report, self.by_id[request_id], choices, has_ended)
                if fault := catch_fault("Writing a reply", write):
                    self.record_failure(request_id, fault.reason)
            del self._advanced[request_id]
        for request_id, reason in self._failures.items():
            if request_id in self.by_id:
                self._drop(request_id, keep_kv=False)
                self._outputs.append(RequestStreamOutput(request_id, error=reason))
        self._failures.clear()

    def take_outputs(self) -> list[RequestStreamOutput]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def _release_finished(self, choices: Iterable[Choice]) -> bool:
        """Whether there were any."""
        found = False
        for choice in choices:
            if choice.finish_reason:
                entry, found = choice.cache_entry, True
                self._scheduler.finish(choice)
                if entry:
                    self._connector.record_used(entry)
        return found

    def _report(self, choices: list[Choice], advanced: list[Choice], has_ended: bool) -> None:
        first, request = choices[0], choices[0].request
        for choice in advanced:
            if choice.matcher and choice.matcher.error:
                self.record_failure(request.request_id, f"{GRAMMAR_FAILURE}: {choice.matcher.error}")
                return
        if first.first_token_time is None:
            first.first_token_time = time.monotonic()
            if seconds := request.params.pin_seconds:
                keys = first.cache_keys(0, first.num_prompt_tokens)
                first.num_pinned_tokens = self._pins.pin(
                    request.salt, keys, seconds, request.tenant, request.boundaries
                )
        prompt_logprobs, first.prompt_logprobs = first.prompt_logprobs, None
        deltas = [*map(Choice.take_delta, advanced)]
        self._outputs.append(
            RequestStreamOutput(request.request_id, deltas, prompt_logprobs, vector=first.vector)
        )
        if has_ended and all(choice.finish_reason for choice in choices):
            usage = _usage(choices)
            self._drop(request.request_id, keep_kv=True)
            self.totals.update({name: getattr(usage, name) for name in USAGE_TOTALS}, requests=1)
            self._outputs.append(RequestStreamOutput(request.request_id, usage=usage))


def _usage(choices: list[Choice]) -> Usage:
    first, now = choices[0], time.monotonic()
    admitted = min((choice.admission_time for choice in choices if choice.admission_time), default=now)
    first_token = first.first_token_time or now
    return Usage(
        prompt_tokens=first.request.num_prompt_tokens,
        cached_tokens=min(first.num_cached_tokens or 0, first.request.num_prompt_tokens),
        completion_tokens=sum(choice.num_generated_tokens for choice in choices),
        queue_seconds=admitted - first.request.arrival_time,
        prefill_seconds=first_token - admitted,
        decode_seconds=now - first_token,
        pinned_tokens=first.num_pinned_tokens,
        accepted_draft_tokens=sum(choice.num_accepted_drafts for choice in choices),
        rejected_draft_tokens=sum(choice.num_rejected_drafts for choice in choices),
    )
