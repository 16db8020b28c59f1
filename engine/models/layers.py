"""A checkpoint's layers, whole or as one rank's shard of each, read and packed onto a device."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from radixserve.engine.models.adapted import AdaptedMatrices, AdapterRoom, trace_layer
from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.families.base import Family, shares_kv
from radixserve.engine.models.shard import Shard
from radixserve.engine.models.tensors import Tensors
from radixserve.engine.models.weights import Weights
from radixserve.kernels import blocks
from radixserve.kernels.interface import Backend, Batch, LayerCache, LayerStack, Quantization


class Layers:
    """Reads one layer at a time, and lets go of the checkpoint's copy before the next."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        backend: Backend,
        context_length: int,
        quantization: Quantization | None,
        shard: Shard | None,
        adapter_room: AdapterRoom | None = None,
    ) -> None:
        assert config.family is not None
        self._backend, self._sum_over_ranks = backend, shard.sum if shard else None
        self._packed: list[blocks.Layer] = []
        self.adapted = AdaptedMatrices(backend, adapter_room) if adapter_room else None
        self._family, tensors, others_bytes = config.family, Tensors(weights), 0
        for index, spec in enumerate(config.family.layer_specs(context_length, backend.device)):
            whole = config.family.layer(tensors.at(f"model.layers.{index}"), index, spec)
            own = shard.of_layer(whole) if shard else whole
            packed = blocks.pack(own, backend, quantization)
            if self.adapted:
                traced = trace_layer(config.family, weights, index, spec)
                packed = self.adapted.adapt(packed, shard.of_layer(traced) if shard else traced)
            self._packed.append(packed)
            others_bytes += blocks.count_bytes(whole) - blocks.count_bytes(own)
        self.mixer_specs = [spec for spec in blocks.mixer_specs(self._packed) if not shares_kv(spec)]
        self.code_formats = tensors.formats
        self.weight_bytes = sum(tensors.taken.values()) - others_bytes  # as the checkpoint stores them

    def __len__(self) -> int:
        return len(self._packed)

    def bind(self, caches: Sequence[LayerCache], tapped_layers: Sequence[int] = ()) -> "BoundLayers":
        """`caches` has an entry for each of `mixer_specs`."""
        own, sharing = iter(caches), []
        by_layer: list[list[LayerCache]] = []
        for index, layer in enumerate(self._packed):
            specs = blocks.mixer_specs([layer])
            if any(map(shares_kv, specs)):
                sharing.append(index)
                by_layer.append(by_layer[self._family.kv_source(index)])
            else:
                by_layer.append([next(own) for _ in specs])

        @cache
        def stack(start: int, stop: int) -> LayerStack:
            bound = [each for layer in by_layer[start:stop] for each in layer]
            return blocks.stack(self._backend, self._packed[start:stop], bound, self._sum_over_ranks)

        return BoundLayers(self._family, stack, min(sharing, default=len(self)), tapped_layers)


class BoundLayers:
    """Runs the layers in as few stacks as a step allows. Those from `first_sharing` on store no KV."""

    def __init__(
        self,
        family: Family,
        stack: Callable[[int, int], LayerStack],
        first_sharing: int,
        tapped: Sequence[int],
    ) -> None:
        self._stack, self._first_sharing, self._tapped = stack, first_sharing, tapped
        self._size, self._count = family.config.hidden_size, family.config.num_hidden_layers
        self._has_per_layer = family.per_layer_size > 0

    def __call__(self, inputs: Tensor, batch: Batch, rows: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """The last layer's output and each tapped layer's input, for the tokens that `rows` names or for all.

        A row of `inputs` is a token's embedding. After that come its per-layer embeddings, or else the image
        features that are added to the outputs of the first layers.
        """
        hidden, per_layer, features, taps = inputs, None, [], []
        if inputs.shape[1] > self._size:
            hidden, extra = (each.contiguous() for each in inputs.tensor_split([self._size], 1))
            per_layer = extra if self._has_per_layer else None
            features = [] if self._has_per_layer else list(extra.split(self._size, 1))[: self._count]
        is_causal = batch.tree is None and batch.last_visible is None
        drops_rows = rows is not None and len(rows) < len(hidden) and is_causal
        drop_at = self._first_sharing if drops_rows else self._count
        cuts = {*self._tapped, *range(1, len(features) + 1), drop_at, self._count}
        for start, stop in pairwise([0, *sorted(cuts)]):
            if start == drop_at and rows is not None:
                per_layer = None if per_layer is None else per_layer[rows]
                hidden, batch, rows = hidden[rows], _one_by_one(batch, rows), None
            if stop == self._count and per_layer is None and len(features) < stop and len(hidden):
                hidden, rows = self._stack(start, stop)(hidden, batch, rows), None
            elif start < stop and len(hidden):
                hidden = self._stack(start, stop)(hidden, batch, None, per_layer)
            if 0 < stop <= len(features):
                hidden = hidden + features[stop - 1]
            if stop in self._tapped:
                taps.append(hidden.clone() if rows is None else hidden[rows])
        return hidden if rows is None else hidden[rows], taps


def _one_by_one(batch: Batch, rows: Tensor) -> Batch:
    """Some of a batch's tokens, each as a sequence of its own, to attend to KV that is already stored."""
    positions, starts = (
        batch.positions[rows],
        torch.arange(len(rows) + 1, dtype=rows.dtype, device=rows.device),
    )
    slots = batch.slots[torch.searchsorted(batch.query_starts[1:], rows, right=True)]
    adapters = None if batch.adapters is None else batch.adapters[rows]
    return Batch(positions, starts, positions + 1, slots, len(rows), batch.max_kv_len, adapters=adapters)
