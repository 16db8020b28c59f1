"""One flat batch through one model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from radixserve.engine.models.interface import LanguageModel
from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.graphs import MAX_GRAPH_TOKENS, Capture, GraphCache
from radixserve.engine.runner.inputs import pack_inputs, unpack_inputs
from radixserve.engine.runner.kv_store import KVStore
from radixserve.engine.scheduler.batch import BatchState, ScheduledRequests
from radixserve.engine.scheduler.sequence import S
from radixserve.kernels.interface import Batch
from radixserve.kernels.transfer import upload, upload_indices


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
        self.graphs = GraphCache(self._forward, capture) if capture and model.can_be_captured else None
        self._device = model.backend.device
        self._last_tokens = last_tokens

    def run(self, step: ScheduledRequests[S], rows: Sequence[int], eager: bool = False) -> Tensor:
        """Compute the step's KV, and give the hidden states of the listed tokens."""
        self.kv_store.prepare(step)
        shape, selection = step.state, upload_indices(rows, self._device)
        images = self._upload_images(step)
        if eager or images or self.graphs is None or shape.num_tokens > MAX_GRAPH_TOKENS:
            return self._forward(upload(pack_inputs(step, shape), self._device), shape, selection, images)
        shape = shape.padded()
        return self.graphs.run(upload(pack_inputs(step, shape), self._device), shape)[selection]

    def drop_graphs(self) -> None:
        self.graphs = None

    def _forward(
        self,
        inputs: Tensor,
        shape: BatchState,
        rows: Tensor | None = None,
        images: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> Tensor:
        token_ids, batch = unpack_inputs(inputs, shape)
        if self._last_tokens is not None:
            pending = self._last_tokens[(-1 - token_ids).clamp_(min=0)]
            token_ids = torch.where(token_ids < 0, pending, token_ids)
        embeddings = self.model.embed(token_ids)
        for image_rows, image_embeddings in images:
            embeddings[image_rows] = image_embeddings
        return self._run_model(embeddings, batch, rows, inputs, shape)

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
