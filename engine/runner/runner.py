"""Launches a scheduled step: the forward pass, prompt logprobs and sampling."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from torch import Tensor

from radixserve.engine.models.pooler import Pooler
from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.runner.logit_editor import SampleRow
from radixserve.engine.runner.sampler import PendingSamples, ReadSamples, Sampler
from radixserve.engine.runner.whole_passes import PassFollower, WholePasses
from radixserve.engine.sampling.logprobs import Scores, rank, score
from radixserve.engine.scheduler.batch import Chunk, ScheduledRequests
from radixserve.engine.scheduler.connector import KVConnector
from radixserve.kernels.transfer import Download, upload_indices

# A whole prompt's logits would take gigabytes.
_SCORING_SLICE = 128


@dataclass
class LaunchedStep:
    step: ScheduledRequests[Choice]
    # Chunk by chunk and sampler by sampler: the draw after the last token, then after each draft node.
    samples: PendingSamples | ReadSamples
    hidden: Tensor | None = None  # unless it came from `Runner.decode`
    # Of `hidden`, for each chunk: some of its last tokens, then all its draft nodes.
    rows: Sequence[range] = ()
    pooled: Sequence[Choice] = ()  # those that draw nothing, and get a row of `vectors`
    vectors: Download = field(default_factory=Download)
    beams: Sequence[tuple[Choice, int, Download]] = ()  # each with its row of `samples`, and its candidates


class Runner:
    def __init__(
        self,
        forward: ForwardPass,
        sampler: Sampler,
        connector: KVConnector,
        keeps_all_states: bool,
        whole_passes: WholePasses | None = None,
        pooler: Pooler | None = None,
    ) -> None:
        self.forward = forward
        self._sampler = sampler
        self._connector = connector
        self._whole_passes, self._pooler = whole_passes, pooler
        self._keeps_all_states = keeps_all_states

    def begin(self, step: ScheduledRequests[Choice]) -> None:
        """Reset the slots of newly admitted choices, before anything samples with them."""
        self._sampler.reset_slots(step.admitted)

    def prepare_pages(self, step: ScheduledRequests[Choice]) -> None:
        """Make the pages that have been reserved for a step ready to write to."""
        self._connector.save()
        self.forward.kv_store.prepare(step)

    def decode(
        self, step: ScheduledRequests[Choice], follower: PassFollower | None, deadline: float | None
    ) -> LaunchedStep:
        """Queue all the passes of a step in which every sequence decodes, and none reads its reply.

        With a `deadline` each pass is waited for. One that reaches it or may end a reply is the last.
        """
        self._connector.save()
        if deadline is not None and self._whole_passes and self._whole_passes.can_run(step):
            return self._decode_whole(step, self._whole_passes.run(step, follower), deadline)
        passes, drawn = self.forward.decode(step), []
        hidden, get_batch = next(passes)
        draws = self._sampler.prepare([SampleRow(chunk.sequence, chunk.stop) for chunk in step.generation])
        while True:
            drawn.append(self._sampler.sample(self.forward.model.logits(hidden), draws))
            token_ids = drawn[-1][0]
            if follower:
                follower(hidden, token_ids, get_batch())
            if len(drawn) == step.num_passes or (
                deadline is not None and _is_last_pass(step, token_ids.tolist(), deadline)
            ):
                step.num_passes = len(drawn)
                return LaunchedStep(step, PendingSamples(drawn, draws.scored))
            draws.positions.add_(1)
            hidden, get_batch = passes.send(token_ids)

    def _decode_whole(
        self, step: ScheduledRequests[Choice], passes: Iterator[list[int]], deadline: float
    ) -> LaunchedStep:
        drawn: list[int] = []
        for token_ids in islice(passes, step.num_passes):
            drawn += token_ids
            if _is_last_pass(step, token_ids, deadline):
                break
        step.num_passes = len(drawn) // len(step.generation)
        return LaunchedStep(step, ReadSamples(drawn))

    def launch(self, step: ScheduledRequests[Choice]) -> LaunchedStep:
        """Queue any step's forward pass. `sample` then draws its tokens."""
        kept_tokens: list[int] = []
        chunk_rows: list[range] = []
        num_tokens = 0
        for chunk in step.chunks:
            num_tokens += (size := chunk.num_tokens)
            keeps_all = self._keeps_all_states or chunk.sequence.num_scored_tokens is not None
            if (pooling := chunk.sequence.request.pooling) and chunk.samplers and not keeps_all:
                chunk_rows.append(range(len(kept_tokens), len(kept_tokens) + len(pooling.rows)))
                kept_tokens += (num_tokens - chunk.stop + position for position in pooling.rows)
                continue
            count = size if keeps_all else bool(chunk.samplers) + size - (chunk.stop - chunk.start)
            chunk_rows.append(range(len(kept_tokens), len(kept_tokens) + count))
            kept_tokens += range(num_tokens - count, num_tokens)
        self._connector.save()
        hidden = self.forward.run(step, kept_tokens)
        for chunk, rows in zip(step.chunks, chunk_rows, strict=True):
            if chunk.sequence.num_scored_tokens is not None:
                self._score_prompt(chunk, hidden[rows.start : rows.stop])
        return LaunchedStep(step, PendingSamples(), hidden, chunk_rows)

    def sample(self, launched: LaunchedStep) -> None:
        sampled_rows: list[int] = []
        sample_rows: list[SampleRow] = []
        for chunk, rows in zip(launched.step.chunks, launched.rows, strict=True):
            for choice in () if chunk.sequence.request.pooling else chunk.samplers:
                own = SampleRow.for_tree(choice, chunk.stop, chunk.draft)
                sampled_rows += rows[-len(own) :]
                sample_rows += own
        if sample_rows and (hidden := launched.hidden) is not None:
            if sampled_rows != list(range(len(hidden))):
                hidden = hidden[upload_indices(sampled_rows, hidden.device)]
            logits = self.forward.model.logits(hidden)  # first, so that it runs while masks are made
            draws = self._sampler.prepare(sample_rows)
            beams = [(row.choice, index) for index, row in enumerate(sample_rows) if row.choice.search]
            for _, index in beams:  # as in transformers, the edits then apply to logprobs
                logits[index] = logits[index].log_softmax(0)
            launched.samples = PendingSamples([self._sampler.sample(logits, draws)], draws.scored)
            launched.beams = [(beam, index, _find_candidates(beam, logits[index])) for beam, index in beams]
        if self._pooler and launched.hidden is not None:
            self._pool(launched, launched.hidden, self._pooler)

    def _pool(self, launched: LaunchedStep, hidden: Tensor, pooler: Pooler) -> None:
        texts, size = {}, self.forward.model.config.pretrained.hidden_size
        for chunk, rows in zip(launched.step.chunks, launched.rows, strict=True):
            if (pooling := chunk.sequence.request.pooling) and chunk.samplers:
                # Unless the drafter has had all the chunk's states kept, these are just the rows.
                first = rows.start + (pooling.rows.start - chunk.start) * self._keeps_all_states
                texts[chunk.sequence] = hidden[first : first + len(pooling.rows), :size], pooling.rows.start
        if texts:
            launched.pooled, launched.vectors = list(texts), Download(pooler(list(texts.values())))

    def _score_prompt(self, chunk: Chunk[Choice], hidden: Tensor) -> None:
        next_ids = chunk.sequence.token_ids[chunk.start + 1 : chunk.stop + 1]
        scores: list[Scores] = []
        for start in range(0, len(next_ids), _SCORING_SLICE):
            targets = upload_indices(next_ids[start : start + _SCORING_SLICE], hidden.device)
            logits = self.forward.model.logits(hidden[start : start + len(targets)])
            listed, logprobs = score(logits, targets)
            scores += map(Scores, listed.tolist(), logprobs.tolist(), rank(logits, targets).tolist())
        chunk.sequence.record_prompt_scores(chunk.start, scores)


def _find_candidates(beam: Choice, logprobs: Tensor) -> Download:
    """Enough for all the next beams to come from this one, whichever tokens end a reply."""
    assert beam.request.beams is not None
    return Download(
        *logprobs.topk(min(beam.request.beams.width + len(beam.request.ending_token_ids), len(logprobs)))
    )


def _is_last_pass(step: ScheduledRequests[Choice], token_ids: list[int], deadline: float) -> bool:
    if time.perf_counter() >= deadline:
        return True
    pairs = zip(step.generation, token_ids, strict=True)
    return any(token_id in chunk.sequence.request.ending_token_ids for chunk, token_id in pairs)
