"""Runs steps, and recovers from those that fail."""

import math
import secrets
import time
from collections.abc import Container
from dataclasses import replace

from radixserve.engine.core.fault_bisector import FaultBisector
from radixserve.engine.core.live_requests import LiveRequests
from radixserve.engine.core.loading import EngineParts
from radixserve.engine.core.output_processor import OutputProcessor
from radixserve.engine.requests.builder import RequestBuilder
from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.runner import LaunchedStep
from radixserve.engine.scheduler.batch import ScheduledRequests
from radixserve.engine.scheduler.connector import KVConnector
from radixserve.engine.types.errors import EngineFailure
from radixserve.engine.types.faults import DrafterFault, Fault, catch_fault

# How long a step rests when every request is waiting for work in the background.
_IDLE_SECONDS = 0.002
# In a row. Far more than tracing a fault takes, even while each halving finds another culprit.
_MAX_FRUITLESS_FAULTS = 100
_MAX_PASSES = 16
# On a GPU, the host's work for this many sequences hides behind one pass, so they need no more.
_SEQUENCES_PER_PASS = 32


class EngineCore:
    def __init__(self, parts: EngineParts, requests: LiveRequests, builder: RequestBuilder) -> None:
        self._parts = parts
        self._scheduler, self._runner, self._speculator = parts.scheduler, parts.runner, parts.speculator
        self._requests = requests
        self._builder = builder
        self._connector: KVConnector = parts.connector
        self._output_processor = OutputProcessor(parts, requests)
        self._bisector = FaultBisector(self._scheduler)
        self._overlap = parts.platform.overlap
        self._in_flight: LaunchedStep | None = None
        self._num_tokens = 0  # of the step under way
        self._num_fruitless_faults = 0
        self._pass_seconds: float | None = None  # of the last step that only decoded

    def step(self, seconds: float) -> None:
        """Leaves its output with the requests."""
        if not self._connector.finish_loads(self._scheduler.cache):
            self._restart()  # no request is to blame: its prefix can always be computed
        elif fault := catch_fault("A step", lambda: self._step(seconds)):
            self._recover(fault)
        self._connector.save()

    def probe(self) -> None:
        """Run a trivial request while nothing else runs, and leave nothing of it behind."""
        request_id = secrets.token_hex()
        request = self._builder.build(request_id, *self._builder.trivial_request(), None, "")
        self._requests.add(replace(request, adapter=None))  # which it would have to wait for
        try:
            for _ in range(min(2, self._parts.max_model_len - 2)):
                if step := self._schedule(self._requests.by_id[request_id]):
                    self._output_processor.process(self._launch(step, None))
        finally:
            self._requests.forget(request_id, keep_kv=False)

    def _step(self, seconds: float) -> None:
        started, self._num_tokens = time.perf_counter(), 0
        step = self._schedule(self._bisector.trial)
        previous, self._in_flight = self._in_flight, None
        if step is None:
            if previous:
                self._collect(previous)
            elif self._requests.by_id:
                time.sleep(_IDLE_SECONDS)
        else:
            only_decodes = self._only_decodes(step)
            launched = self._decode(step, previous, seconds) if only_decodes else self._launch(step, previous)
            if self._may_overlap(step, only_decodes):
                self._in_flight = launched
            else:
                self._collect(launched)
            if only_decodes:
                self._pass_seconds = (time.perf_counter() - started) / (previous or launched).step.num_passes
                if not self._overlap:  # where that is the time of its own passes
                    self._speculator.record_passes(len(step.generation), self._pass_seconds)
        # KV that is still in flight counts as written: a device that fails after the launch stays failed.
        self._scheduler.cache.commit_step()
        self._requests.report()
        self._bisector.record_good_step()
        self._num_fruitless_faults = 0

    def _only_decodes(self, step: ScheduledRequests[Choice]) -> bool:
        """Whether the device can go on from each token by itself."""
        return (
            not step.context
            and self._speculator.is_idle
            and all(chunk.samplers and not chunk.sequence.request.reads_reply for chunk in step.generation)
        )

    def _may_overlap(self, step: ScheduledRequests[Choice], only_decodes: bool) -> bool:
        if not self._overlap or self._bisector.trial is not None or self._speculator.found_nothing:
            return False
        return only_decodes or self._speculator.can_wait(step)

    def _schedule(self, admissible: Container[Choice] | None) -> ScheduledRequests[Choice] | None:
        if (adapters := self._parts.adapter_pool) is not None:
            adapters.begin_step(choice.adapter for choice in self._scheduler.running)
        step = self._scheduler.schedule(self._bisector.max_tokens, admissible)
        for choice in step.failed:
            self._requests.record_failure(choice.request.request_id, choice.failure or "")
        if not step.generation and not step.context:
            if step.page_copies:  # for sequences that were preempted, and stay in the prefix cache
                self._runner.prepare_pages(step)
            return None
        self._num_tokens = len(step.generation) + sum(chunk.num_tokens for chunk in step.context)
        self._runner.begin(step)
        self._speculator.add_drafts(step, self._scheduler, self._runner)
        return step

    def _decode(
        self, step: ScheduledRequests[Choice], previous: LaunchedStep | None, seconds: float
    ) -> LaunchedStep:
        if (most := self._count_passes(step, seconds)) > 1 and self._bisector.trial is None:
            self._scheduler.add_passes(step, most)
        deadline = None if self._overlap else time.perf_counter() + seconds
        launched = self._runner.decode(step, self._speculator.follower, deadline)
        self._advance(step)
        if previous:
            self._collect(previous)
        return launched

    def _count_passes(self, step: ScheduledRequests[Choice], seconds: float) -> int:
        """The most that a step may run, going by the speed of the last."""
        expected = min(_MAX_PASSES, seconds / self._pass_seconds) if self._pass_seconds else 0
        if not self._overlap:  # the deadline then ends the step, so it has passes to spare
            return min(_MAX_PASSES, math.ceil(1.5 * expected))
        if self._scheduler.cache.keeps_states:  # a recurrent state needs the passes to stop at a reply's end
            return 1
        return min(math.ceil(expected), math.ceil(len(step.generation) / _SEQUENCES_PER_PASS))

    def _launch(self, step: ScheduledRequests[Choice], previous: LaunchedStep | None) -> LaunchedStep:
        """If a reply has to be read before the next token is drawn, that overlaps the forward pass."""
        launched = self._runner.launch(step)
        self._advance(step)
        if previous and any(chunk.sequence.request.reads_reply for chunk in step.chunks):
            self._collect(previous)
            self._drop_outdated_samplers(step)
            previous = None
        self._runner.sample(launched)
        if previous:
            self._collect(previous)
        return launched

    def _advance(self, step: ScheduledRequests[Choice]) -> None:
        self._scheduler.advance(step)
        self._requests.totals["steps"] += step.num_passes
        self._requests.totals["computed_tokens"] += step.num_passes * step.state.num_tokens

    def _drop_outdated_samplers(self, step: ScheduledRequests[Choice]) -> None:
        """Since the launch a choice may have ended, or its grammar may have jumped ahead."""
        for chunk in step.chunks:
            for choice in chunk.samplers.copy():
                if not (choice.is_live and choice.num_computed_tokens == len(choice.token_ids) == chunk.stop):
                    chunk.samplers.remove(choice)
                    self._scheduler.record_tokens(choice)

    def _collect(self, launched: LaunchedStep) -> None:
        self._output_processor.process(launched)
        self._requests.report()

    def _recover(self, fault: Fault) -> None:
        """Everybody goes back to the queue with the tokens that are known, and draws the same ones again."""
        num_tokens, suspects = self._num_tokens, self._bisector.find_suspects()
        self._restart()
        self._speculator.rest()
        self._num_fruitless_faults += 1
        if self._num_fruitless_faults > _MAX_FRUITLESS_FAULTS:
            raise EngineFailure(f"every step fails, the last with {fault.kind}")
        if not fault.is_the_drafters and (
            culprit := self._bisector.record_fault(fault, suspects, num_tokens)
        ):
            self._check_device()
            self._requests.record_failure(culprit, fault.reason)
            self._requests.report()
            self._num_fruitless_faults = 0

    def _restart(self) -> None:
        self._in_flight = None
        self._connector.abandon_step()
        self._scheduler.restart(self._requests.live_choices())
        try:
            self._scheduler.cache.check_integrity()
        except RuntimeError as error:
            raise EngineFailure(str(error)) from None
        self._requests.report()

    def _check_device(self) -> None:
        """A request is to blame only if the engine can serve another."""
        try:
            self.probe()
        except DrafterFault:
            self._restart()
        except EngineFailure:
            raise
        except Exception as error:  # this message can't hold a prompt
            raise EngineFailure(f"even a trivial request fails: {type(error).__name__}: {error}") from error
