"""An encoder on the kernels. As a model of its own it has only a context phase."""

from collections.abc import Sequence

import torch
from torch import Tensor

from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.families.encoders import EncoderFamily, Stack
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels import blocks
from radixserve.kernels.interface import Backend, Batch, LayerCache, Quantization


class PackedStack:
    """A `Stack` on the device, with what comes before and after its layers."""

    def __init__(self, stored: Stack, backend: Backend, quantization: Quantization | None) -> None:
        self._backend = backend
        self.layers = [blocks.pack(layer, backend, quantization) for layer in stored.layers]
        self._tables = [
            None if table is None else table.to(backend.device, backend.dtype, copy=True)
            for table in (stored.positions, stored.token_types)
        ]
        self._input_norm, self._output_norm = (
            blocks.pack(each, backend) for each in (stored.input_norm, stored.output_norm)
        )

    def begin(self, embeddings: Tensor, positions: Tensor, token_types: Tensor | None = None) -> Tensor:
        for table, indices in zip(self._tables, (positions, token_types), strict=True):
            if table is not None and indices is not None:
                embeddings = embeddings.add_(table.index_select(0, indices))
        return self._backend.normalize(embeddings, self._input_norm) if self._input_norm else embeddings

    def end(self, hidden: Tensor) -> Tensor:
        return self._backend.normalize(hidden, self._output_norm) if self._output_norm else hidden


class Encoder:
    """A token's layout holds its position id and its type, and lets it see to its text's end."""

    can_be_captured = True

    def __init__(
        self,
        config: ModelConfig,
        tensors: Tensors,
        backend: Backend,
        context_length: int,
        quantization: Quantization | None,
    ) -> None:
        family = config.family
        assert isinstance(family, EncoderFamily)
        self.config, self.backend, body = config, backend, family.body_of(tensors)
        self.mixer_specs = family.mixer_specs(context_length, backend.device)
        table = body.take(family.embeddings, config.vocab_size, config.pretrained.hidden_size)
        self._embeddings = backend.pack_matrix(table, quantization and "int8")
        self._stack = PackedStack(family.encoder(body, context_length, backend.device), backend, quantization)
        self.weight_bytes = sum(tensors.taken.values())

    def bind(self, caches: Sequence[LayerCache], tapped_layers: Sequence[int] = ()) -> None:
        self._layers = blocks.stack(self.backend, self._stack.layers, [caches[0]] * len(self._stack.layers))

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.backend.embed(token_ids, self._embeddings)

    def embed_inputs(self, token_ids: Tensor, images: Sequence[tuple[Tensor, Tensor]] = ()) -> Tensor:
        return self.embed(token_ids)

    def forward(self, embeddings: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        layout = batch.rope_positions
        indices = (
            (batch.positions, torch.zeros_like(batch.positions)) if layout is None else layout.unbind(1)[:2]
        )
        return self._stack.end(self._layers(self._stack.begin(embeddings, *indices), batch, rows))

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError("an encoder predicts no tokens")
