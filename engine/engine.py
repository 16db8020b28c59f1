"""The engine: requests go in, and each step gives their new output."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from radixserve.engine.choice import Choice
from radixserve.engine.data import Data, TokenData
from radixserve.engine.loading import load_model
from radixserve.engine.models.weights import Weights
from radixserve.engine.outputs import RequestStreamOutput, Usage
from radixserve.engine.params import SamplingParams
from radixserve.engine.request import Request, RequestBuilder
from radixserve.engine.runner.platform import Platform
from radixserve.engine.runner.runner import LaunchedStep
from radixserve.engine.scheduler.batch import ScheduledRequests
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.settings import Settings
from radixserve.engine.stats import TOTALS, kv_stats

logger = logging.getLogger(__name__)


@dataclass
class _Progress:
    choices: list[Choice]
    scheduled_time: float | None = None
    first_token_time: float | None = None


class Engine:
    """Use it from one thread. Only `prepare` and the tokenizer may be used from others.

    `platform` and `weights` replace those that the settings lead to, for tests and benchmarks.
    """

    def __init__(
        self, settings: Settings, platform: Platform | None = None, weights: Weights | None = None
    ) -> None:
        loaded = load_model(settings, platform, weights)
        config = loaded.config
        self.settings = settings
        self.tokenizer = loaded.tokenizer
        self.max_model_len = loaded.max_model_len
        self.vocab_size = config.vocab_size
        self.runner = loaded.runner
        self.scheduler: Scheduler[Choice] = Scheduler(
            loaded.cache, loaded.platform.max_batch_tokens, settings.max_running
        )
        self._builder = RequestBuilder(
            self.tokenizer, self.max_model_len, config.eos_token_ids, config.sampling_defaults
        )
        self._overlap = loaded.platform.overlap
        self._requests: dict[Request, _Progress] = {}
        self._by_id: dict[str, Request] = {}
        self._in_flight: LaunchedStep | None = None
        self._totals: Counter[str] = Counter()
        self._warm_up()

    @property
    def has_work(self) -> bool:
        return bool(self._requests)

    def prepare(
        self, request_id: str, prompt: Sequence[Data], params: SamplingParams, cache_salt: str | None = None
    ) -> Request:
        """Tokenize and check a request, raising RequestError if it can't be served."""
        return self._builder.build(request_id, prompt, params, cache_salt)

    def add(self, request: Request) -> None:
        if request.request_id in self._by_id:
            raise ValueError(f"request {request.request_id!r} is already running")
        choices = [Choice(request, index, self.tokenizer) for index in range(request.params.n)]
        choices[0].forks = choices[1:]
        self._requests[request] = _Progress(choices)
        self._by_id[request.request_id] = request
        self.scheduler.add(choices[0])

    def cancel(self, request_id: str) -> None:
        """Stop every choice of a request, which then gives no more output. Unknown ids are ignored."""
        if request := self._by_id.get(request_id):
            self._drop(request, keep_kv=True)

    def step(self) -> list[RequestStreamOutput]:
        """Run one forward pass. With overlap, what it returns is the output of the pass before."""
        outputs: list[RequestStreamOutput] = []
        previous, self._in_flight = self._in_flight, None
        launched = self._launch(self.scheduler.schedule(), outputs)
        if previous:
            self._collect(previous, outputs)
        if launched and self._overlap and not any(choice.request.reads_reply for choice in launched.choices):
            self._in_flight = launched
        elif launched:
            self._collect(launched, outputs)
        return outputs

    def stats(self) -> dict[str, Any]:
        return {
            "running": len(self.scheduler.running),
            "waiting": len(self.scheduler.waiting),
            "preemptions": self.scheduler.num_preemptions,
            "kv": kv_stats(self.scheduler.cache, self.runner.kv_store),
            "weight_bytes": self.runner.model.weight_bytes,
            "totals": {name: self._totals[name] for name in TOTALS},
        }

    def _launch(
        self, step: ScheduledRequests[Choice], outputs: list[RequestStreamOutput]
    ) -> LaunchedStep | None:
        if not (step.generation or step.context):
            return None
        for choice in step.admitted:
            progress = self._requests[choice.request]
            progress.scheduled_time = progress.scheduled_time or time.monotonic()
        try:
            launched = self.runner.launch(step)
        except Exception as error:
            logger.exception("A step failed")
            self._fail((chunk.sequence for chunk in step.chunks), f"{type(error).__name__}: {error}", outputs)
            return None
        self.scheduler.advance(step)
        self._totals.update(steps=1, computed_tokens=step.state.num_tokens)
        return launched

    def _collect(self, launched: LaunchedStep, outputs: list[RequestStreamOutput]) -> None:
        """Append a step's tokens to their choices, skipping those that have ended since its launch."""
        messages: dict[Request, RequestStreamOutput] = {}
        broken: list[Choice] = []
        for choice, sample in zip(launched.choices, launched.samples.read(), strict=True):
            request = choice.request
            if choice.finish_reason or request not in self._requests:
                continue
            choice.num_pending_tokens -= 1
            self.scheduler.roll_back(choice, choice.accept(sample.token_id, sample.scores))
            if choice.matcher and choice.matcher.error:
                broken.append(choice)
                continue
            message = messages.setdefault(request, RequestStreamOutput(request.request_id))
            message.choices.append(choice.take_delta())
            if choice.prompt_logprobs:
                message.prompt_logprobs, choice.prompt_logprobs = choice.prompt_logprobs, None
            if choice.finish_reason:
                self.scheduler.remove(choice)

        outputs += messages.values()
        for choice in broken:
            self._fail(
                [choice], f"the grammar can't go on: {choice.matcher and choice.matcher.error}", outputs
            )
        now = time.monotonic()
        for request in messages:
            if progress := self._requests.get(request):
                progress.first_token_time = progress.first_token_time or now
                if all(choice.finish_reason for choice in progress.choices):
                    outputs.append(RequestStreamOutput(request.request_id, usage=self._usage(request, now)))
                    self._drop(request, keep_kv=True)

    def _usage(self, request: Request, now: float) -> Usage:
        progress = self._requests[request]
        scheduled, first_token = progress.scheduled_time or now, progress.first_token_time or now
        counts = {
            "prompt_tokens": len(request.prompt_ids),
            "cached_tokens": progress.choices[0].num_cached_tokens or 0,
            "completion_tokens": sum(choice.num_generated_tokens for choice in progress.choices),
        }
        self._totals.update(counts, requests=1)
        return Usage(
            **counts,
            queue_seconds=scheduled - request.arrival_time,
            prefill_seconds=first_token - scheduled,
            decode_seconds=now - first_token,
        )

    def _fail(self, choices: Iterable[Choice], reason: str, outputs: list[RequestStreamOutput]) -> None:
        for choice in choices:
            if choice.request in self._requests:
                self._drop(choice.request, keep_kv=False)
                outputs.append(RequestStreamOutput(choice.request.request_id, error=reason))

    def _drop(self, request: Request, keep_kv: bool) -> None:
        del self._by_id[request.request_id]
        for choice in self._requests.pop(request).choices:
            self.scheduler.remove(choice, keep_kv)

    def _warm_up(self) -> None:
        """Compile the kernels before the first request, leaving nothing behind in the cache."""
        request = self.prepare("warm-up", [TokenData([0])], SamplingParams(temperature=1.0, ignore_eos=True))
        self.add(request)
        for _ in range(min(2, self.max_model_len - 2)):
            step = self.scheduler.schedule()
            launched = self.runner.launch(step)
            self.scheduler.advance(step)
            if launched:
                self._collect(launched, [])
        self._drop(request, keep_kv=False)
