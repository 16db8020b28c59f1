"""A checkpoint's layers, whole or as one rank's shard of each, read and packed onto a device."""

from collections.abc import Sequence

from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.shard import Shard
from radixserve.engine.models.tensors import Tensors
from radixserve.engine.models.weights import Weights
from radixserve.kernels import blocks
from radixserve.kernels.interface import Backend, LayerCache, LayerStack, Quantization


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
    ) -> None:
        assert config.family is not None
        self._backend, self._sum_over_ranks = backend, shard.sum if shard else None
        self._packed: list[blocks.Layer] = []
        tensors, others_bytes = Tensors(weights), 0
        for index, spec in enumerate(config.family.layer_specs(context_length, backend.device)):
            whole = config.family.layer(tensors.at(f"model.layers.{index}"), index, spec)
            own = shard.of_layer(whole) if shard else whole
            self._packed.append(blocks.pack(own, backend, quantization))
            others_bytes += blocks.count_bytes(whole) - blocks.count_bytes(own)
        self.attention_specs = blocks.mixer_specs(self._packed)
        self.weight_bytes = sum(tensors.taken.values()) - others_bytes  # as the checkpoint stores them

    def __len__(self) -> int:
        return len(self._packed)

    def stack(self, start: int, stop: int, caches: Sequence[LayerCache]) -> LayerStack:
        """Bind some of the layers. `caches` has an entry for every mixer of the model."""
        first, end = (len(blocks.mixer_specs(self._packed[:count])) for count in (start, stop))
        return blocks.stack(self._backend, self._packed[start:stop], caches[first:end], self._sum_over_ranks)
