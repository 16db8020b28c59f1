"""Decoding on CPU with no Python inside a pass. It would run on caches that the weights have flushed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.runner.graphs import Capture, GraphCache
from radixserve.engine.runner.inputs import pack_increments, pack_inputs, unpack_inputs
from radixserve.engine.runner.sampler import Sampler
from radixserve.engine.scheduler.batch import BatchState, ScheduledRequests
from radixserve.kernels.interface import Batch, GreedyLogits
from radixserve.kernels.transfer import upload

# Each number of sequences has a graph, which keeps its logits. Together those may take about so much.
_LOGIT_BYTES = 2**25
_MAX_SEQUENCES = 32  # beside more, Python hardly counts
_ANY_LENGTH = 2**30  # CPU kernels don't depend on a bound, so one graph serves all

# Is given each pass of a step that only decodes: its states, the tokens drawn from them, and its batch.
PassFollower = Callable[[Tensor, Tensor, Batch], None]
_Key = tuple[BatchState, PassFollower | None, Callable[[Tensor], Tensor]]


class WholePasses:
    """A graph holds the forward pass, the draw, and the change of its own inputs to the next pass's."""

    def __init__(
        self, forward: ForwardPass, sampler: Sampler, capture: Capture, screen: GreedyLogits | None
    ) -> None:
        self._forward, self._sampler, self._screen = forward, sampler, screen
        self._graphs: GraphCache[_Key, Tensor] = GraphCache(self._run_pass, capture)
        rows = _LOGIT_BYTES // (4 * forward.model.config.vocab_size)
        self._max_sequences = min(math.isqrt(2 * rows), _MAX_SEQUENCES)

    def can_run(self, step: ScheduledRequests[Choice]) -> bool:
        """Whether a step that only decodes is small, and draws from the logits as they are."""
        requests = (chunk.sequence.request for chunk in step.generation)
        return len(step.generation) <= self._max_sequences and not any(
            each.edits_logits or each.params.draft or each.params.logprobs is not None for each in requests
        )

    def run(self, step: ScheduledRequests[Choice], follower: PassFollower | None) -> Iterator[list[int]]:
        """The tokens of one pass after another."""
        self._forward.kv_store.prepare(step)
        shape = replace(step.state, max_kv_len=_ANY_LENGTH)
        state = np.concatenate([pack_inputs(step, shape), pack_increments(shape.num_tokens, shape)])
        to_logits: Callable[[Tensor], Tensor] = self._forward.model.logits
        is_greedy = all(chunk.sequence.request.params.temperature == 0 for chunk in step.generation)
        if self._screen and is_greedy and shape.num_tokens <= self._screen.max_rows:
            to_logits = self._screen.compute
        key, device = (shape, follower, to_logits), self._forward.model.backend.device
        return map(Tensor.tolist, self._graphs.repeat(key, upload(state, device)))

    def _run_pass(self, key: _Key, state: Tensor) -> Tensor:
        (shape, follower, to_logits), (inputs, increments) = key, state.chunk(2)
        token_ids, batch = unpack_inputs(inputs, shape)
        hidden = self._forward.compute(shape, inputs)
        drawn = self._sampler.draw_at(to_logits(hidden), batch.slots, batch.kv_lens)
        if follower:
            follower(hidden, drawn, batch)
        inputs += increments
        token_ids.copy_(drawn)
        return drawn
