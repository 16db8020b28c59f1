"""Launches a scheduled step: the forward pass, prompt logprobs and sampling."""

from dataclasses import dataclass

from torch import Tensor

from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.runner.sampler import PendingSamples, Sampler, SampleRow
from radixserve.engine.sampling.logprobs import Scores, score
from radixserve.engine.scheduler.batch import Chunk, ScheduledRequests
from radixserve.engine.scheduler.connector import KVConnector
from radixserve.kernels.transfer import upload_indices

# A whole prompt's logits would take gigabytes.
_SCORING_SLICE = 128


@dataclass
class LaunchedStep:
    step: ScheduledRequests[Choice]
    # Chunk by chunk and sampler by sampler: the draw after the last token, then after each draft node.
    samples: PendingSamples
    hidden: Tensor
    rows: list[range]  # of `hidden`, for each chunk: some of its last tokens, then all its draft nodes


class Runner:
    def __init__(
        self, forward: ForwardPass, sampler: Sampler, connector: KVConnector, keeps_all_states: bool
    ) -> None:
        self.forward = forward
        self._sampler = sampler
        self._connector = connector
        self._keeps_all_states = keeps_all_states

    def begin(self, step: ScheduledRequests[Choice]) -> None:
        """Reset the slots of newly admitted choices, before anything samples with them."""
        self._sampler.reset_slots(step.admitted)

    def prepare_pages(self, step: ScheduledRequests[Choice]) -> None:
        """Make the pages that have been reserved for a step ready to write to."""
        self._connector.save()
        self.forward.kv_store.prepare(step)

    def launch(self, step: ScheduledRequests[Choice]) -> LaunchedStep:
        """Queue a step's work on the device."""
        kept_tokens: list[int] = []
        chunk_rows: list[range] = []
        sampled_rows: list[int] = []
        sample_rows: list[SampleRow] = []
        num_tokens = 0
        for chunk in step.chunks:
            num_tokens += chunk.num_tokens
            keeps_all = self._keeps_all_states or chunk.sequence.num_scored_tokens is not None
            count = chunk.num_tokens if keeps_all else bool(chunk.samplers) + len(chunk.draft)
            chunk_rows.append(range(len(kept_tokens), len(kept_tokens) + count))
            kept_tokens += range(num_tokens - count, num_tokens)
            for choice in chunk.samplers:
                sampled_rows += chunk_rows[-1][-1 - len(chunk.draft) :]
                sample_rows += SampleRow.for_tree(choice, chunk.draft)

        self._connector.save()
        hidden = self.forward.run(step, kept_tokens)
        for chunk, rows in zip(step.chunks, chunk_rows, strict=True):
            if chunk.sequence.num_scored_tokens is not None:
                self._score_prompt(chunk, hidden[rows.start : rows.stop])
        if not sample_rows:
            return LaunchedStep(step, PendingSamples.empty(), hidden, chunk_rows)
        takes_all = sampled_rows == list(range(len(kept_tokens)))
        states = hidden if takes_all else hidden[upload_indices(sampled_rows, hidden.device)]
        samples = self._sampler.sample(self.forward.model.logits(states), sample_rows)
        return LaunchedStep(step, samples, hidden, chunk_rows)

    def _score_prompt(self, chunk: Chunk[Choice], hidden: Tensor) -> None:
        next_ids = chunk.sequence.token_ids[chunk.start + 1 : chunk.stop + 1]
        scores: list[Scores] = []
        for start in range(0, len(next_ids), _SCORING_SLICE):
            targets = upload_indices(next_ids[start : start + _SCORING_SLICE], hidden.device)
            listed, logprobs = score(self.forward.model.logits(hidden[start : start + len(targets)]), targets)
            scores += map(Scores, listed.tolist(), logprobs.tolist())
        chunk.sequence.record_prompt_scores(chunk.start, scores)
