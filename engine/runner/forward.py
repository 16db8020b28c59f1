"""One flat batch through one model."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from radixserve.engine.models.interface import LanguageModel
from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.graphs import MAX_GRAPH_TOKENS, Capture, GraphCache, max_unpadded_graph_tokens
from radixserve.engine.runner.inputs import pack_increments, pack_inputs, unpack_inputs
from radixserve.engine.runner.kv_store import KVStore
from radixserve.engine.scheduler.batch import BatchState, ScheduledRequests, kv_bucket
from radixserve.engine.scheduler.sequence import S
from radixserve.kernels.interface import Batch
from radixserve.kernels.transfer import upload, upload_indices

_FEW_TOKENS = 8


class ForwardPass:
    """`last_tokens` holds each slot's latest token, for steps that start before the host has read it."""

    def __init__(
        self,
        model: LanguageModel,
        kv_store: KVStore,
        capture: Capture | None,
        last_tokens: Tensor | None = None,
    ) -> None:
        self.model = model
        self.kv_store = kv_store
        self.graphs: GraphCache[BatchState, Tensor] | None = None
        if capture and model.can_be_captured:
            self.graphs = GraphCache(self.compute, capture)
        self._device = model.backend.device
        self._max_unpadded_tokens = max_unpadded_graph_tokens(model.config, self._device)
        self._last_tokens = last_tokens

    def run(
        self, step: ScheduledRequests[S], rows: Sequence[int], eager: bool = False, padded: bool = False
    ) -> Tensor:
        """Compute the step's KV, and give the hidden states of the listed tokens.

        `padded` has an eager step do just what its graph would.
        """
        self.kv_store.prepare(step)
        selection, images = upload_indices(rows, self._device), self._upload_images(step)
        has_graph = self._has_graph_for(step.state)
        # On CPU a few drafts are worth a graph too, but not its padding.
        is_exact = (
            not has_graph and self.graphs is not None and len(rows) == step.state.num_tokens <= _FEW_TOKENS
        )
        eager = eager or bool(images) or not (has_graph or is_exact)
        shape = step.state.padded() if padded or (has_graph and not eager) else step.state
        if is_exact and not eager:
            shape = replace(shape, max_kv_len=kv_bucket(shape.max_kv_len))
        inputs = upload(pack_inputs(step, shape), self._device)
        if not eager:
            return self.replay(shape, inputs)[selection]
        if padded:
            return self.compute(shape, inputs, upload_indices(range(shape.num_tokens), self._device))[
                selection
            ]
        return self.compute(shape, inputs, selection, images)

    def decode(
        self, step: ScheduledRequests[S]
    ) -> Generator[tuple[Tensor, Callable[[], Batch]], Tensor, None]:
        """Run the passes of a step that only decodes. Send it each pass's tokens to get the next pass.

        A pass gives its hidden states, which last until the next graph is replayed, and its batch on demand.
        """
        self.kv_store.prepare(step)
        count, has_graph = len(step.generation), self._has_graph_for(step.state)
        shape = step.state.padded() if has_graph else step.state
        inputs = upload(pack_inputs(step, shape), self._device)
        rows = None if has_graph else upload_indices(range(count), self._device)
        increments, get_batch = None, lambda: unpack_inputs(inputs, shape)[1]
        while True:
            hidden = self.replay(shape, inputs) if has_graph else self.compute(shape, inputs, rows)
            drawn = yield hidden if count == shape.num_tokens else hidden[:count], get_batch
            if increments is None:
                increments = upload(pack_increments(count, shape), self._device)
                token_ids = unpack_inputs(inputs, shape)[0][:count]
            inputs += increments
            token_ids.copy_(drawn)

    def replay(self, shape: BatchState, inputs: Tensor) -> Tensor:
        """Run padded inputs, through a graph if their shape has come before."""
        assert self.graphs is not None
        return self.graphs.run(shape, inputs)

    def drop_graphs(self) -> None:
        self.graphs = None

    def _has_graph_for(self, shape: BatchState) -> bool:
        # A graph gives every token's state. On CPU that costs a prompt more than Python does.
        is_worth_it = not shape.num_context or self._last_tokens is not None or self._device.type != "cpu"
        is_short = shape.num_tokens <= MAX_GRAPH_TOKENS or (
            shape.num_tokens <= self._max_unpadded_tokens and shape.padded().num_tokens == shape.num_tokens
        )
        return self.graphs is not None and is_worth_it and is_short

    def compute(
        self,
        shape: BatchState,
        inputs: Tensor,
        rows: Tensor | None = None,
        images: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> Tensor:
        """Run packed inputs without a graph, or for one to record."""
        token_ids, batch = unpack_inputs(inputs, shape)
        if self._last_tokens is not None:
            pending = self._last_tokens[(-1 - token_ids).clamp_(min=0)]
            token_ids = torch.where(token_ids < 0, pending, token_ids)
        return self._run_model(self.model.embed_inputs(token_ids, images), batch, rows, inputs, shape)

    def _run_model(
        self, embeddings: Tensor, batch: Batch, rows: Tensor | None, inputs: Tensor, shape: BatchState
    ) -> Tensor:
        """`inputs` and `shape` are the batch in packed form, for a subclass to hand to other ranks."""
        return self.model.forward(embeddings, batch, rows)

    def _upload_images(self, step: ScheduledRequests[S]) -> list[tuple[Tensor, Tensor]]:
        """The rows of the batch that images fill, with their embeddings."""
        images, first_row = [], len(step.generation)
        for chunk in step.context:
            if isinstance(chunk.sequence, Choice) and chunk.sequence.images:
                for positions, embeddings in chunk.sequence.images.embeddings(chunk.start, chunk.stop):
                    rows = upload_indices(
                        [first_row + each - chunk.start for each in positions], self._device
                    )
                    # As bytes, for NumPy has no bfloat16.
                    uploaded = upload(embeddings.view(torch.uint8).numpy(), self._device)
                    images.append((rows, uploaded.view(embeddings.dtype)))
            first_row += chunk.num_tokens
        return images
