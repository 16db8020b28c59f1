"""The engine: requests go in, and each step gives their new output."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from radixserve.engine.cache.pins import Pins
from radixserve.engine.choice import Choice
from radixserve.engine.collector import Collector
from radixserve.engine.data import Data, TokenData
from radixserve.engine.errors import RequestError, StartupError
from radixserve.engine.loading import load_parts
from radixserve.engine.models.weights import Weights
from radixserve.engine.outputs import RequestStreamOutput
from radixserve.engine.params import SamplingParams
from radixserve.engine.progress import RequestProgress
from radixserve.engine.request import Request, RequestBuilder
from radixserve.engine.runner.platform import Platform
from radixserve.engine.runner.runner import LaunchedStep
from radixserve.engine.scheduler.batch import ScheduledRequests
from radixserve.engine.settings import Settings
from radixserve.engine.stats import TOTALS, USAGE_TOTALS, kv_stats, tier_stats
from radixserve.engine.warm_prompts import read_warm_prompts

logger = logging.getLogger(__name__)

# How long a step rests when every request is waiting for work in the background.
_IDLE_SECONDS = 0.002


class Engine:
    """Use it from one thread. Only `prepare`, `cache_events` and the tokenizer may be used from others.

    `platform` and `weights` replace those that the settings lead to, for tests and benchmarks.
    `memory_share` is the part of the device that is this engine's to size its KV cache from.
    """

    def __init__(
        self,
        settings: Settings,
        platform: Platform | None = None,
        weights: Weights | None = None,
        memory_share: float = 1.0,
    ) -> None:
        parts = load_parts(settings, platform, weights, memory_share)
        self.settings = settings
        self.tokenizer = parts.source.tokenizer
        self.max_model_len = parts.max_model_len
        self.vocab_size = parts.source.config.vocab_size
        self.runner = parts.runner
        self.scheduler = parts.scheduler
        self.speculator = parts.speculator
        self.offloader = parts.offloader
        self.pins = Pins(self.scheduler.cache, settings.pinning.share)
        self.builder = RequestBuilder(
            parts.source, self.max_model_len, self.runner.forward.model.image_encoder
        )
        self._collector = Collector(self.scheduler, self.runner.forward.kv_store, self.speculator)
        self._overlap = parts.platform.overlap and self.speculator.drafter is None
        self._requests: dict[str, RequestProgress] = {}
        self._in_flight: LaunchedStep | None = None
        self._totals: Counter[str] = Counter()
        self._warm_up()
        if settings.pinning.warm_prompts:
            self._warm_cache(Path(settings.pinning.warm_prompts).expanduser())

    @property
    def has_work(self) -> bool:
        return bool(self._requests)

    def prepare(
        self,
        request_id: str,
        prompt: Sequence[Data],
        params: SamplingParams,
        cache_salt: str | None = None,
        tenant: str = "",
    ) -> Request:
        """Tokenize and check a request, raising RequestError if it can't be served."""
        return self.builder.build(request_id, prompt, params, cache_salt, tenant)

    def add(self, request: Request) -> None:
        if request.request_id in self._requests:
            raise ValueError(f"request {request.request_id!r} is already running")
        progress = self._requests[request.request_id] = RequestProgress(request, self.tokenizer)
        for choice in progress.leading_choices:
            self.scheduler.add(choice)

    def cancel(self, request_id: str) -> None:
        """Stop every choice of a request, which then gives no more output. Unknown ids are ignored."""
        if request_id in self._requests:
            self._drop(request_id, keep_kv=True)
            self.offloader.saver.save()

    def step(self) -> list[RequestStreamOutput]:
        """Run one forward pass. With overlap, what it returns is the output of the pass before."""
        self.pins.expire()
        self.offloader.restorer.install_finished(self.scheduler.waiting)
        step = self.scheduler.schedule()
        outputs: list[RequestStreamOutput] = []
        try:
            self._run(step, outputs)
            self.offloader.saver.save()
        except Exception as error:
            logger.exception("A step failed")
            # Every running sequence is in the step or in the one before, whose tokens may now be lost.
            affected = [*self.scheduler.running, *(c for c in self.scheduler.waiting if c.num_pending_tokens)]
            outputs += self._fail(affected, f"{type(error).__name__}: {error}")
        for choice in step.failed:
            if self._is_live(choice):
                outputs += self._fail([choice], choice.failure or "")
        return outputs

    def stats(self) -> dict[str, Any]:
        self.pins.expire()
        kv = kv_stats(self.scheduler.cache, self.runner.forward.kv_store)
        return {
            "running": len(self.scheduler.running),
            "waiting": len(self.scheduler.waiting),
            "preemptions": self.scheduler.num_preemptions,
            "kv": {**kv, "pinned_pages": self.pins.num_pages, "pin_quota_pages": self.pins.quota_pages},
            "tiers": tier_stats(
                self.scheduler.cache, kv, self.offloader.tiers, self._totals["cached_tokens"]
            ),
            "weight_bytes": self.runner.forward.model.weight_bytes,
            "totals": {name: self._totals[name] for name in TOTALS},
        }

    def cache_events(self, cursor: str | None = None) -> dict[str, Any]:
        """The blocks stored and removed since `cursor`, which an earlier call gave."""
        return self.scheduler.cache.ledger.feed.read(cursor)

    def _run(self, step: ScheduledRequests[Choice], outputs: list[RequestStreamOutput]) -> None:
        previous, self._in_flight = self._in_flight, None
        launched = self._launch(step) if step.generation or step.context else None
        if not launched and not previous and self._requests:
            time.sleep(_IDLE_SECONDS)
        outputs += self._collect(previous) if previous else []
        if launched and self._overlap and not any(c.sequence.request.reads_reply for c in step.chunks):
            self._in_flight = launched
        elif launched:
            outputs += self._collect(launched)

    def _launch(self, step: ScheduledRequests[Choice]) -> LaunchedStep:
        for choice in step.admitted:
            self._requests[choice.request.request_id].mark_scheduled()
        self.runner.begin(step)
        self.speculator.add_drafts(step, self.scheduler, self.runner.forward.kv_store)
        launched = self.runner.launch(step)
        self.scheduler.advance(step)
        self._totals["steps"] += 1
        self._totals["computed_tokens"] += step.state.num_tokens
        return launched

    def _collect(self, launched: LaunchedStep) -> list[RequestStreamOutput]:
        advanced: dict[str, list[Choice]] = {}
        for choice in self._collector.collect(launched, self._is_live):
            advanced.setdefault(choice.request.request_id, []).append(choice)
            if choice.finish_reason:
                entry = choice.cache_entry
                self.scheduler.remove(choice)
                if entry:
                    self.offloader.saver.mark_used(entry)

        outputs = []
        for request_id, choices in advanced.items():
            progress = self._requests[request_id]
            if errors := [
                choice.matcher.error for choice in choices if choice.matcher and choice.matcher.error
            ]:
                outputs += self._fail(choices, f"the grammar can't go on: {errors[0]}")
                continue
            if not progress.has_output and (seconds := progress.request.params.pin_seconds):
                progress.pinned_tokens = self._pin_prompt(progress, seconds)
            outputs.append(progress.take_output(choices))
            if progress.is_finished:
                usage = progress.usage()
                self._totals.update({name: getattr(usage, name) for name in USAGE_TOTALS}, requests=1)
                outputs.append(RequestStreamOutput(request_id, usage=usage))
                self._drop(request_id, keep_kv=True)
        return outputs

    def _pin_prompt(self, progress: RequestProgress, seconds: float) -> int:
        choice = progress.choices[0]
        return self.pins.pin(choice.salt, choice.cache_keys(0, choice.num_prompt_tokens), seconds)

    def _is_live(self, choice: Choice) -> bool:
        progress = self._requests.get(choice.request.request_id)
        return not choice.finish_reason and progress is not None and progress.choices[choice.index] is choice

    def _fail(self, choices: Iterable[Choice], reason: str) -> list[RequestStreamOutput]:
        request_ids = dict.fromkeys(choice.request.request_id for choice in choices)
        for request_id in request_ids:
            self._drop(request_id, keep_kv=False)
        return [RequestStreamOutput(request_id, error=reason) for request_id in request_ids]

    def _drop(self, request_id: str, keep_kv: bool) -> None:
        for choice in self._requests.pop(request_id).choices:
            self.scheduler.remove(choice, keep_kv)

    def _warm_up(self) -> None:
        """Compile the kernels before the first request, leaving nothing behind in the cache."""
        params = SamplingParams(temperature=1.0, seed=0, ignore_eos=True)
        self.add(self.prepare("warm-up", [TokenData([0])], params))
        for _ in range(min(2, self.max_model_len - 2)):
            self._collector.collect(self._launch(self.scheduler.schedule()), self._is_live)
        self._drop("warm-up", keep_kv=False)
        self._totals.clear()

    def _warm_cache(self, path: Path) -> None:
        for place, data, cache_salt in read_warm_prompts(path, self.tokenizer):
            try:
                self.add(self.prepare(place, data, SamplingParams(max_tokens=0), cache_salt))
            except RequestError as error:
                raise StartupError(f"{place}: {error}") from None
            progress = self._requests[place]
            while self.has_work:
                if errors := [output.error for output in self.step() if output.error]:
                    raise StartupError(f"{place}: {errors[0]}")
            if not self._pin_prompt(progress, math.inf):
                logger.warning("%s is cached but not pinned: pinning.share is used up", place)
        self._totals.clear()
