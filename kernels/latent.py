"""Latent attention, whose cache holds one small vector for each token in place of every head's KV."""

from dataclasses import dataclass
from typing import Any

from radixserve.kernels.interface import AttentionSpec, HeadNorms, LayerCache, Matrix, Norm, Operations, Value


@dataclass(frozen=True)
class LatentAttention:
    """Keys and values are never expanded. Their matrices apply to the queries and to the results instead."""

    spec: AttentionSpec
    query_down: Matrix | None  # and then `query_norm`, where queries have a low rank too
    query_norm: Norm | None
    query: Matrix
    latent: Matrix
    norms: HeadNorms
    to_latent: Any  # `HeadMatrices`, like the next
    from_latent: Any
    output: Matrix

    def __call__(self, ops: Operations, x: Value, cache: LayerCache) -> Value:
        narrow = ops.normalize(ops.linear(x, self.query_down), self.query_norm) if self.query_norm else x
        queries = ops.linear_heads(ops.linear(narrow, self.query), self.to_latent)
        attended = ops.attend(ops.join(queries, ops.linear(x, self.latent)), self.spec, cache, self.norms)
        return ops.linear(ops.linear_heads(attended, self.from_latent), self.output)
