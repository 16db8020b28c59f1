"""Applies the tokens of a launched step to its choices, their KV and the drafter."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

from torch import Tensor

from radixserve.engine.core.beams import Beams
from radixserve.engine.core.live_requests import LiveRequests
from radixserve.engine.core.loading import EngineParts
from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.kv_store import TokenMove
from radixserve.engine.runner.runner import LaunchedStep
from radixserve.engine.runner.sampler import Sample
from radixserve.engine.sampling.logprobs import Scores
from radixserve.engine.scheduler.batch import Chunk, ScheduledRequests
from radixserve.engine.scheduler.status import SequenceStatus
from radixserve.engine.speculation.drafter import Verified
from radixserve.engine.speculation.verifier import accept_path
from radixserve.engine.types.faults import DrafterFault, Fault, catch_fault, result_or_fault
from radixserve.kernels.transfer import upload_indices

# With more sequences than this, the tokens of a step's passes reach each stream as one message.
_MAX_UNMERGED = 32


class OutputProcessor:
    def __init__(self, parts: EngineParts, requests: LiveRequests) -> None:
        self._scheduler = parts.scheduler
        self._kv_store = parts.runner.forward.kv_store
        self._speculator = speculator = parts.speculator
        self._connector = parts.connector
        self._requests = requests
        self._beams = Beams(parts.scheduler, requests)
        self._pages_need_drafter = bool(speculator.drafter and speculator.drafter.mixer_specs)

    def process(self, launched: LaunchedStep) -> None:
        """Choices that have ended since the launch are passed over."""
        token_ids, scores = launched.samples.read()
        if launched.hidden is None:
            self._process_passes(launched.step, token_ids, scores)
            return
        samples = (
            Sample(token_id, scores[row][0] if row in scores else None)
            for row, token_id in enumerate(token_ids)
        )
        self._take_vectors(launched)
        if launched.beams:
            found = ((beam, row, own.read()) for beam, row, own in launched.beams if beam.is_live)
            self._beams.take({beam: (token_ids[row], (own[0], own[1])) for beam, row, own in found})
        drafter = self._speculator.drafter
        moves: list[TokenMove] = []
        results: list[Verified] = []
        accepted: list[tuple[Choice, list[int]]] = []
        for chunk, rows in zip(launched.step.chunks, launched.rows, strict=True):
            path: list[int] = []
            drawn: list[Sample] = []
            for choice in () if chunk.sequence.request.pooling else chunk.samplers:
                drawn = list(islice(samples, 1 + len(chunk.draft)))
                if choice.is_live and not choice.search:
                    entry, path = choice.cache_entry, self._accept(choice, chunk, drawn)
                    if path and choice.cache_entry is entry:  # or it has gone back to a checkpoint
                        accepted.append((choice, path))
                        moves += [
                            TokenMove(choice.slot, chunk.stop + node, chunk.stop + depth)
                            for depth, node in enumerate(path)
                            if node != depth
                        ]
            if drafter:
                for choice in chunk.samplers or [chunk.sequence]:
                    if choice.status is SequenceStatus.RUNNING:
                        results.append(self._result(launched, choice, chunk, rows, path, drawn))
        self._kv_store.move_tokens(moves)
        self._kv_store.accept_drafts([(choice.slot, path) for choice, path in accepted])
        if drafter and not self._speculator.observe(drafter, results) and drafter.mixer_specs:
            raise DrafterFault
        self._speculator.record_step(launched.step)
        if self._pages_need_drafter and drafter is None:  # its part of every page now stays unwritten
            self._connector.stop_saving_completed()
            self._pages_need_drafter = False
            raise DrafterFault  # so that the blocks which this step completed aren't saved either

    def _take_vectors(self, launched: LaunchedStep) -> None:
        for choice, vector in (
            zip(launched.pooled, *launched.vectors.read_arrays(), strict=True) if launched.pooled else ()
        ):
            if choice.is_live and (pooling := choice.request.pooling):
                choice.vector = pooling.finished(vector)
                choice.accept(0, None)
                self._requests.record_tokens(choice)
                self._scheduler.record_tokens(choice)

    def _process_passes(
        self, step: ScheduledRequests[Choice], token_ids: list[int], scores: dict[int, list[Scores]]
    ) -> None:
        count = len(step.generation)
        together = step.num_passes if count > _MAX_UNMERGED else 1
        for first in range(0, step.num_passes, together):
            self._requests.report()
            own_ids = token_ids[first * count : (first + together) * count]
            for row, chunk in enumerate(step.generation):
                if (choice := chunk.sequence).is_live:
                    own_scores = scores[row][first : first + together] if row in scores else None
                    take = partial(choice.accept_all, own_ids[row::count], own_scores)
                    if fault := catch_fault("Taking a token", take):
                        self._requests.record_failure(choice.request.request_id, fault.reason)
                    else:
                        self._requests.record_tokens(choice)
                        self._scheduler.record_tokens(choice, num_drawn=together)

    def _accept(self, choice: Choice, chunk: Chunk[Choice], samples: Sequence[Sample]) -> list[int]:
        outcome = result_or_fault("Taking a token", lambda: accept_path(choice, chunk.draft, samples))
        if isinstance(outcome, Fault):  # its reply is in an unknown state, but nobody else's is
            self._requests.record_failure(choice.request.request_id, outcome.reason)
            return []
        path, retokenized_from = outcome
        self._requests.record_tokens(choice)
        self._scheduler.record_tokens(choice, len(path))
        self._speculator.record_path(choice, chunk.draft, path)
        if retokenized_from is not None:
            self._scheduler.roll_back(choice, retokenized_from - self._scheduler.cache.lookback)
        return path

    def _result(
        self,
        launched: LaunchedStep,
        choice: Choice,
        chunk: Chunk[Choice],
        rows: range,
        path: Sequence[int],
        samples: Sequence[Sample],
    ) -> Verified:
        wanted = self._speculator.drafter and self._speculator.drafter.hidden_states
        num_known = len(rows) - len(chunk.draft)
        start = chunk.stop - num_known
        standing = [*rows[:num_known], *(rows[num_known + node] for node in path)]
        standing = standing[: max(0, choice.num_computed_tokens - start)]
        if wanted == "last":
            start, standing = start + len(standing) - 1, standing[-1:]
        assert launched.hidden is not None
        hidden = _select_rows(launched.hidden, standing) if standing and wanted != "none" else None
        return Verified(choice, hidden, start, chunk.draft, [sample.token_id for sample in samples[1:]])


def _select_rows(hidden: Tensor, rows: Sequence[int]) -> Tensor:
    """`rows` ascend, and unless a tree was accepted they are a slice, which costs far less than a gather."""
    if rows[-1] - rows[0] + 1 == len(rows):
        return hidden[rows[0] : rows[-1] + 1]
    return hidden[upload_indices(rows, hidden.device)]
