"""The part of each decoder layer that one tensor-parallel rank holds."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from radixserve.engine.types.errors import StartupError
from radixserve.kernels.blocks import Attention, GatedMLP, Layer, SumOverRanks
from radixserve.kernels.experts import MixtureOfExperts
from radixserve.kernels.interface import AttentionSpec, Projection


@dataclass(frozen=True)
class Shard:
    """A run of the query heads, the KV heads that they read, and a run of every MLP, be it an expert's."""

    rank: int
    size: int
    sum: SumOverRanks | None = None  # of the parts that the ranks give for a block

    def of_layer(self, whole: Layer) -> Layer:
        """The matrices are views, so the rest of a mapped checkpoint is never read."""
        return Layer(*(replace(block, body=self._of_body(block.body)) for block in whole))

    def of_attention(self, whole: AttentionSpec) -> AttentionSpec:
        num_kv_heads = max(1, whole.num_kv_heads // self.size)
        return replace(whole, num_heads=whole.num_heads // self.size, num_kv_heads=num_kv_heads)

    def _of_body(self, body: Any) -> Any:
        match body:
            case Attention(spec, qkv, output):
                kv_pieces = min(
                    self.size, spec.num_kv_heads
                )  # with fewer heads than ranks, neighbours share one
                qkv = self._of_outputs(qkv, [self.size, kv_pieces, kv_pieces])
                return replace(body, spec=self.of_attention(spec), qkv=qkv, output=self._of_inputs(output))
            case GatedMLP(gate_up, down):
                return GatedMLP(
                    self._of_outputs(gate_up, [self.size] * len(gate_up.parts)), self._of_inputs(down)
                )
            case MixtureOfExperts(experts, shared):
                mlps = tuple(map(self._of_body, experts.mlps))
                return MixtureOfExperts(replace(experts, mlps=mlps), shared and self._of_body(shared))
        raise StartupError(f"setting tensor_parallel: can't split {type(body).__name__} layers")

    def _of_outputs(self, whole: Projection, pieces: list[int]) -> Projection:
        def own(parts: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple(
                p.tensor_split(n)[self.rank * n // self.size] for p, n in zip(parts, pieces, strict=True)
            )

        bias = None if whole.bias is None else torch.cat(own(whole.bias.split(list(map(len, whole.parts)))))
        return replace(whole, parts=own(whole.parts), bias=bias)

    def _of_inputs(self, whole: Projection) -> Projection:
        """The ranks' results are added up, so only one adds the bias."""
        parts = tuple(part.tensor_split(self.size, 1)[self.rank] for part in whole.parts)
        return Projection(parts, None if self.rank else whole.bias)
