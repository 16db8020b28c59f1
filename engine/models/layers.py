"""A checkpoint's decoder layers, read and packed onto a device."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.weights import Weights
from radixserve.kernels.interface import (
    AttentionSpec,
    Backend,
    LayerCache,
    LayerStack,
    LayerWeights,
    Quantization,
)


class Layers(Protocol):
    """A decoder's layers, whole or as one rank's shard of each."""

    attention_specs: list[AttentionSpec]
    weight_bytes: int  # as the checkpoint stores them

    def stack(self, start: int, stop: int, caches: Sequence[LayerCache]) -> LayerStack:
        """Bind some of the layers to their KV. `caches` has an entry for every layer."""


class WholeLayers:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        backend: Backend[Any, Any],
        context_length: int,
        quantization: Quantization | None,
    ) -> None:
        self.attention_specs = config.attention_specs(context_length, backend.device)
        self.weight_bytes = 0
        self._backend = backend
        self._packed = []
        for index, spec in enumerate(self.attention_specs):
            layer, num_bytes = read_layer(config, weights, index, spec)
            self._packed.append(backend.pack_layer(layer, quantization))
            self.weight_bytes += num_bytes

    def stack(self, start: int, stop: int, caches: Sequence[LayerCache]) -> LayerStack:
        return self._backend.stack(self._packed[start:stop], caches[start:stop])


def read_layer(
    config: ModelConfig, weights: Weights, index: int, spec: AttentionSpec
) -> tuple[LayerWeights, int]:
    """A layer, whose matrices are views of the checkpoint, and the bytes that it takes there."""
    assert config.family is not None
    field_shapes = _field_shapes(config.pretrained, spec)
    module_fields: dict[str, list[str]] = {}
    for name, module in config.family.modules.items():
        module_fields.setdefault(f"model.layers.{index}.{module}", []).append(name)

    shapes: dict[str, tuple[int, ...]] = {}
    for module, names in module_fields.items():
        num_rows = sum(field_shapes[name][0] for name in names)
        shapes[f"{module}.weight"] = (num_rows, *field_shapes[names[0]][1:])
        if f"{module}.bias" in weights:
            shapes[f"{module}.bias"] = (num_rows,)
    tensors = weights.read(shapes)

    fields: dict[str, Any] = {}
    biases: dict[str, Tensor] = {}
    for module, names in module_fields.items():
        sizes = [field_shapes[name][0] for name in names]
        for name, part in zip(names, tensors[f"{module}.weight"].split(sizes), strict=True):
            fields[name] = part.float() + config.family.norm_offset if part.ndim == 1 else part
        if (bias := tensors.get(f"{module}.bias")) is not None:
            biases.update(zip(names, bias.to(torch.float32, copy=True).split(sizes), strict=True))
    if "query" in biases:
        fields["qkv_bias"] = torch.cat([biases["query"], biases["key"], biases["value"]])
    eps = config.pretrained.rms_norm_eps
    layer = LayerWeights(spec, config.activation, eps, output_bias=biases.get("output"), **fields)
    return layer, sum(tensor.nbytes for tensor in tensors.values())


def _field_shapes(config: Any, spec: AttentionSpec) -> dict[str, tuple[int, ...]]:
    hidden, mlp = config.hidden_size, config.intermediate_size
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    return {
        "query": (queries, hidden),
        "output": (hidden, queries),
        "down": (hidden, mlp),
        **dict.fromkeys(("key", "value"), (keys, hidden)),
        **dict.fromkeys(("gate", "up"), (mlp, hidden)),
        **dict.fromkeys(("query_norm", "key_norm"), (spec.head_dim,)),
        **dict.fromkeys(
            ("attention_norm", "attention_output_norm", "mlp_norm", "mlp_output_norm"), (hidden,)
        ),
    }
