"""The requests that the engine is serving, and the messages that it has for them."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.cache.pins import Pins
from radixserve.engine.core.choice import Choice
from radixserve.engine.core.faults import attempt
from radixserve.engine.core.progress import RequestProgress
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.types.outputs import GRAMMAR_FAILURE, RequestStreamOutput
from radixserve.engine.types.stats import USAGE_TOTALS


class LiveRequests:
    """Tokens and messages collect here, so that none is lost when a step breaks off."""

    def __init__(
        self, scheduler: Scheduler[Choice], pins: Pins, mark_used: Callable[[CacheEntry], None]
    ) -> None:
        self.by_id: dict[str, RequestProgress] = {}
        self.totals: Counter[str] = Counter()
        self._scheduler = scheduler
        self._pins = pins
        self._mark_used = mark_used
        self._advanced: dict[str, list[Choice]] = {}
        self._failures: dict[str, str] = {}
        self._outputs: list[RequestStreamOutput] = []

    def add(self, progress: RequestProgress) -> None:
        if (request_id := progress.request.request_id) in self.by_id:
            raise ValueError(f"request {request_id!r} is already running")
        self.by_id[request_id] = progress
        for choice in progress.leading_choices:
            self._scheduler.add(choice)

    def drop(self, request_id: str, keep_kv: bool) -> None:
        for choice in self.by_id[request_id].choices:
            self._scheduler.remove(choice, keep_kv)
        del self.by_id[request_id]

    def forget(self, request_id: str, keep_kv: bool) -> None:
        """Drop a request, with all that a step has recorded for it: Ctrl-C may have cut that step short."""
        if request_id in self.by_id:
            self.drop(request_id, keep_kv)
        self._outputs = [output for output in self._outputs if output.request_id != request_id]
        self._advanced.pop(request_id, None)
        self._failures.pop(request_id, None)

    def is_live(self, choice: Choice) -> bool:
        progress = self.by_id.get(choice.request.request_id)
        return not choice.finish_reason and progress is not None and progress.choices[choice.index] is choice

    def live_choices(self) -> list[Choice]:
        return [choice for each in self.by_id.values() for choice in each.choices if not choice.finish_reason]

    def record_tokens(self, choice: Choice) -> None:
        self._advanced.setdefault(choice.request.request_id, []).append(choice)

    def record_failure(self, request_id: str, reason: str) -> None:
        self._failures.setdefault(request_id, reason)

    def report(self) -> None:
        """Write the messages for what has been recorded, and let go of what has ended."""
        while self._advanced:
            request_id, choices = next(iter(self._advanced.items()))
            if request_id not in self._failures:
                self._release_finished(choices)
                if fault := attempt(
                    "Writing a reply", partial(self._report, self.by_id[request_id], choices)
                ):
                    self.record_failure(request_id, fault.reason)
            del self._advanced[request_id]
        for request_id, reason in self._failures.items():
            if request_id in self.by_id:
                self.drop(request_id, keep_kv=False)
                self._outputs.append(RequestStreamOutput(request_id, error=reason))
        self._failures.clear()

    def take_outputs(self) -> list[RequestStreamOutput]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def _release_finished(self, choices: Iterable[Choice]) -> None:
        for choice in choices:
            if choice.finish_reason:
                entry = choice.cache_entry
                self._scheduler.remove(choice)
                if entry:
                    self._mark_used(entry)

    def _report(self, progress: RequestProgress, choices: list[Choice]) -> None:
        request = progress.request
        if errors := [choice.matcher.error for choice in choices if choice.matcher and choice.matcher.error]:
            self.record_failure(request.request_id, f"{GRAMMAR_FAILURE}: {errors[0]}")
            return
        if not progress.has_output and (seconds := request.params.pin_seconds):
            keys = progress.choices[0].cache_keys(0, len(request.prompt_ids))
            progress.pinned_tokens = self._pins.pin(request.salt, keys, seconds, request.tenant)
        self._outputs.append(progress.take_output(choices))
        if progress.is_finished:
            usage = progress.usage()
            self.drop(request.request_id, keep_kv=True)
            self.totals.update({name: getattr(usage, name) for name in USAGE_TOTALS}, requests=1)
            self._outputs.append(RequestStreamOutput(request.request_id, usage=usage))
