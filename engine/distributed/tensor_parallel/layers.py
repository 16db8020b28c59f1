"""One rank's shard of the decoder layers. The ranks add up their parts twice in each layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from radixserve.engine.distributed.tensor_parallel.group import Group
from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.layers import read_layer
from radixserve.engine.models.shard import Shard
from radixserve.engine.models.weights import Weights
from radixserve.kernels.interface import Backend, Batch, LayerCache, LayerStack, LayerWeights, Quantization

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}


class ShardedLayers:
    def __init__(
        self,
        group: Group,
        config: ModelConfig,
        weights: Weights,
        backend: Backend[Any, Any],
        context_length: int,
        quantization: Quantization | None,
    ) -> None:
        shard = Shard(group.rank, group.size)
        self.weight_bytes = 0
        self._layers = []
        specs = config.attention_specs(context_length, backend.device)
        own_specs = {id(spec): shard.of_attention(spec) for spec in specs}  # layers of one type share theirs
        self.attention_specs = [own_specs[id(spec)] for spec in specs]
        for index, spec in enumerate(specs):
            whole, num_bytes = read_layer(config, weights, index, spec)
            own = shard.of_layer(whole)
            self._layers.append(_Layer(own, backend, quantization, group.sum))
            self.weight_bytes += num_bytes - _matrix_bytes(whole) + _matrix_bytes(own)

    def stack(self, start: int, stop: int, caches: Sequence[LayerCache]) -> LayerStack:
        def run(hidden: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
            for index in range(start, stop):
                hidden = self._layers[index](
                    hidden, caches[index], batch, rows if index == stop - 1 else None
                )
            return hidden

        return run


class _Layer:
    """What `LayerWeights` describes, from the back end's single operations: its fused stack can't pause."""

    def __init__(
        self,
        weights: LayerWeights,
        backend: Backend[Any, Any],
        quantization: Quantization | None,
        sum_over_ranks: Callable[[Tensor], Tensor],
    ) -> None:
        def linear(*parts: Tensor) -> Callable[[Tensor], Tensor]:
            return partial(backend.linear, matrix=backend.pack_matrix(torch.cat(parts), quantization))

        def norm(weight: Tensor | None) -> Callable[[Tensor], Tensor]:
            if weight is None:
                return _unchanged
            return partial(backend.rms_norm, weight=weight.to(backend.device), eps=weights.norm_eps)

        def bias(values: Tensor | None) -> Callable[[Tensor], Tensor]:
            return _unchanged if values is None else partial(Tensor.add_, other=values.to(backend.device))

        self._spec = weights.attention
        self._attend = backend.attend
        self._sum = sum_over_ranks
        self._attention_norm = norm(weights.attention_norm)
        self._qkv = linear(weights.query, weights.key, weights.value)
        self._add_qkv_bias = bias(weights.qkv_bias)
        self._has_head_norms = weights.query_norm is not None
        self._head_norms = norm(weights.query_norm), norm(weights.key_norm)
        self._output = linear(weights.output)
        self._add_output_bias = bias(weights.output_bias)
        self._attention_output_norm = norm(weights.attention_output_norm)
        self._mlp_norm = norm(weights.mlp_norm)
        self._gate_and_up = linear(weights.gate, weights.up)
        self._activate = _ACTIVATIONS[weights.activation]
        self._down = linear(weights.down)
        self._mlp_output_norm = norm(weights.mlp_output_norm)

    def __call__(self, hidden: Tensor, cache: LayerCache, batch: Batch, rows: Tensor | None) -> Tensor:
        qkv = self._add_qkv_bias(self._qkv(self._attention_norm(hidden)))
        if self._has_head_norms:
            self._normalize_heads(qkv)
        attended = self._attend(qkv, self._spec, cache, batch)
        if rows is not None:
            hidden, attended = hidden.index_select(0, rows), attended.index_select(0, rows)
        update = self._add_output_bias(self._sum(self._output(attended)))
        hidden = hidden + self._attention_output_norm(update)
        # As halves of rows, which torch takes one at a time: a row's result is then the same in any batch.
        gate, up = self._gate_and_up(self._mlp_norm(hidden)).chunk(2, dim=1)
        update = self._sum(self._down(self._activate(gate).mul_(up)))
        return hidden.add_(self._mlp_output_norm(update))

    def _normalize_heads(self, qkv: Tensor) -> None:
        spec = self._spec
        sizes = [count * spec.head_dim for count in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]
        for heads, norm in zip(qkv.split(sizes, dim=1), self._head_norms, strict=False):
            heads.copy_(norm(heads.reshape(-1, spec.head_dim)).view(heads.shape))


def _unchanged(x: Tensor) -> Tensor:
    return x


def _matrix_bytes(layer: LayerWeights) -> int:
    matrices = (layer.query, layer.key, layer.value, layer.output, layer.gate, layer.up, layer.down)
    return sum(matrix.nbytes for matrix in matrices)
