"""Runs one flat batch through the model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from radixserve.engine.choice import Choice
from radixserve.engine.models.decoder import Decoder
from radixserve.engine.runner.graphs import MAX_GRAPH_TOKENS, GraphCache
from radixserve.engine.runner.inputs import pack_inputs, unpack_inputs
from radixserve.engine.runner.kv_store import KVStore
from radixserve.engine.runner.platform import Platform
from radixserve.engine.runner.sampler import PendingSamples, Sampler
from radixserve.engine.runner.transfer import upload, upload_indices
from radixserve.engine.sampling.logprobs import Scores, score
from radixserve.engine.scheduler.batch import BatchState, Chunk, ScheduledRequests
from radixserve.engine.scheduler.sequence import S

# A whole prompt's logits would take gigabytes.
_SCORING_SLICE = 128


@dataclass
class LaunchedStep:
    choices: list[Choice]
    samples: PendingSamples  # one for each of the choices


class Runner:
    def __init__(self, model: Decoder, kv_store: KVStore, platform: Platform, num_slots: int) -> None:
        self.model = model
        self.kv_store = kv_store
        self.graphs = GraphCache(self._forward, platform.capture) if platform.capture else None
        self._device = platform.backend.device
        self._sampler = Sampler(platform.backend, num_slots, keep_last_tokens=platform.overlap)
        model.bind(kv_store.layer_caches)

    def launch(self, step: ScheduledRequests[Choice]) -> LaunchedStep | None:
        """Queue a step's work on the device. None means that no sequence has reached its last token."""
        self._sampler.reset_slots(step.admitted)

        choices: list[Choice] = []
        sampled_rows: list[int] = []
        scored_rows: list[int] = []
        scored_chunks: list[tuple[Chunk[Choice], int]] = []
        num_rows = 0
        for chunk in step.chunks:
            if count := _count_scored(chunk):
                scored_chunks.append((chunk, count))
                scored_rows += range(num_rows, num_rows + count)
            num_rows += chunk.stop - chunk.start
            choices += chunk.samplers
            sampled_rows += [num_rows - 1] * len(chunk.samplers)

        hidden = self.hidden_states(step, sampled_rows + scored_rows)
        start = len(sampled_rows)
        for chunk, count in scored_chunks:
            self._score_prompt(chunk, hidden[start : start + count])
            start += count
        if not choices:
            return None
        return LaunchedStep(choices, self._sampler.sample(self.model.logits(hidden[: len(choices)]), choices))

    def hidden_states(self, step: ScheduledRequests[S], rows: list[int], eager: bool = False) -> Tensor:
        """Compute the step's KV, and give the final hidden states of the listed tokens."""
        self.kv_store.copy_pages(step.page_copies)
        self.kv_store.update_block_tables(chunk.sequence for chunk in step.chunks)
        shape, selection = step.state, upload_indices(rows, self._device)
        if eager or self.graphs is None or shape.num_tokens > MAX_GRAPH_TOKENS:
            return self._forward(upload(pack_inputs(step, shape), self._device), shape, selection)
        shape = shape.padded()
        return self.graphs.run(upload(pack_inputs(step, shape), self._device), shape)[selection]

    def _forward(self, inputs: Tensor, shape: BatchState, rows: Tensor | None = None) -> Tensor:
        token_ids, batch = unpack_inputs(inputs, shape)
        if (last_tokens := self._sampler.last_tokens) is not None:
            token_ids = torch.where(token_ids < 0, last_tokens[(-1 - token_ids).clamp_(min=0)], token_ids)
        return self.model.forward(self.model.embed(token_ids), batch, rows)

    def _score_prompt(self, chunk: Chunk[Choice], hidden: Tensor) -> None:
        next_ids = chunk.sequence.token_ids[chunk.start + 1 : chunk.start + 1 + len(hidden)]
        targets = upload_indices(next_ids, self._device)
        scores: list[Scores] = []
        for states, ids in zip(hidden.split(_SCORING_SLICE), targets.split(_SCORING_SLICE), strict=True):
            listed, logprobs = score(self.model.logits(states), ids)
            scores += map(Scores, listed.tolist(), logprobs.tolist())
        chunk.sequence.record_prompt_scores(chunk.start, scores)


def _count_scored(chunk: Chunk[Choice]) -> int:
    """How many of the chunk's tokens predict a prompt token whose logprob is wanted."""
    if chunk.sequence.num_scored_tokens is None:
        return 0
    return min(chunk.stop, chunk.sequence.num_prompt_tokens - 1) - chunk.start
