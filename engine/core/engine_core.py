"""Runs steps, and recovers from those that fail."""

import secrets
import time
from collections.abc import Container

from radixserve.engine.core.fault_bisector import FaultBisector
from radixserve.engine.core.live_requests import LiveRequests
from radixserve.engine.core.loading import EngineParts
from radixserve.engine.core.output_processor import OutputProcessor
from radixserve.engine.requests.builder import RequestBuilder
from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.runner import LaunchedStep
from radixserve.engine.scheduler.connector import KVConnector
from radixserve.engine.types.data import TokenData
from radixserve.engine.types.errors import EngineFailure
from radixserve.engine.types.faults import DrafterFault, Fault, catch_fault
from radixserve.engine.types.params import SamplingParams

# How long a step rests when every request is waiting for work in the background.
_IDLE_SECONDS = 0.002
# In a row. Far more than tracing a fault takes, even while each halving finds another culprit.
_MAX_FRUITLESS_FAULTS = 100


class EngineCore:
    def __init__(self, parts: EngineParts, requests: LiveRequests, builder: RequestBuilder) -> None:
        self._parts = parts
        self._scheduler, self._runner, self._speculator = parts.scheduler, parts.runner, parts.speculator
        self._requests = requests
        self._builder = builder
        self._connector: KVConnector = parts.connector
        self._output_processor = OutputProcessor(parts, requests)
        self._bisector = FaultBisector(self._scheduler)
        self._overlap = parts.platform.overlap and self._speculator.drafter is None
        self._in_flight: LaunchedStep | None = None
        self._num_tokens = 0  # of the step under way
        self._num_fruitless_faults = 0

    def step(self) -> None:
        """Leaves its output with the requests."""
        if not self._connector.finish_loads(self._scheduler.cache):
            self._restart()  # no request is to blame: its prefix can always be computed
        elif fault := catch_fault("A step", self._step):
            self._recover(fault)
        self._connector.save()

    def probe(self) -> None:
        """Run a trivial request while nothing else runs, and leave nothing of it behind."""
        request_id, params = secrets.token_hex(), SamplingParams(temperature=1.0, seed=0, ignore_eos=True)
        request = self._builder.build(request_id, [TokenData([0])], params, None, "")
        self._requests.add(request)
        try:
            for _ in range(min(2, self._parts.max_model_len - 2)):
                if launched := self._launch(self._requests.by_id[request_id]):
                    self._output_processor.process(launched)
        finally:
            self._requests.forget(request_id, keep_kv=False)

    def _step(self) -> None:
        self._num_tokens = 0
        launched = self._launch(self._bisector.trial)
        previous, self._in_flight = self._in_flight, None
        if not launched and not previous and self._requests.by_id:
            time.sleep(_IDLE_SECONDS)
        if previous:
            self._collect(previous)
        if launched and self._may_overlap(launched):
            self._in_flight = launched
        elif launched:
            self._collect(launched)
        # KV that is still in flight counts as written: a device that fails after the launch stays failed.
        self._scheduler.cache.commit_step()
        self._requests.report()
        self._bisector.record_good_step()
        self._num_fruitless_faults = 0

    def _may_overlap(self, launched: LaunchedStep) -> bool:
        if not self._overlap or self._bisector.trial is not None:
            return False
        return not any(chunk.sequence.request.reads_reply for chunk in launched.step.chunks)

    def _launch(self, admissible: Container[Choice] | None) -> LaunchedStep | None:
        step = self._scheduler.schedule(self._bisector.max_tokens, admissible)
        for choice in step.failed:
            self._requests.record_failure(choice.request.request_id, choice.failure or "")
        if not step.generation and not step.context:
            if step.page_copies:  # for sequences that were preempted, and stay in the prefix cache
                self._runner.prepare_pages(step)
            return None
        self._num_tokens = step.state.num_tokens
        self._runner.begin(step)
        self._speculator.add_drafts(step, self._scheduler, self._runner)
        launched = self._runner.launch(step)
        self._scheduler.advance(step)
        self._requests.totals["steps"] += 1
        self._requests.totals["computed_tokens"] += step.state.num_tokens
        return launched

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
