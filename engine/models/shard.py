"""The part of each decoder layer that one tensor-parallel rank holds."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from radixserve.engine.types.errors import StartupError
from radixserve.kernels.blocks import Attention, GatedMLP, Identity, Layer, PerLayerInput, SumOverRanks
from radixserve.kernels.experts import ExpertsBesideMLP, GatedExpert, MixtureOfExperts
from radixserve.kernels.interface import (
    AttentionSpec,
    HeadMatrices,
    MixerSpec,
    Norm,
    Projection,
    Recurrence,
    RecurrentSpec,
)
from radixserve.kernels.latent import LatentAttention
from radixserve.kernels.recurrent import GroupNorm, LinearAttention, ShortConvolution, SplitNorm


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

    def of_mixer(self, whole: MixerSpec) -> MixerSpec:
        return self.of_attention(whole) if isinstance(whole, AttentionSpec) else self._of_recurrent(whole)

    def _of_recurrent(self, whole: RecurrentSpec) -> RecurrentSpec:
        channels = sum(
            width // n for width, n in zip(whole.channel_widths, self._channel_pieces(whole), strict=True)
        )
        key_heads = -(-whole.num_key_heads // self.size)
        return replace(
            whole, channels=channels, num_heads=whole.num_heads // self.size, num_key_heads=key_heads
        )

    def _channel_pieces(self, spec: RecurrentSpec) -> list[int]:
        return [min(self.size, spec.num_key_heads)] * 2 * (spec.num_heads > 0) + [self.size]

    def _of_recurrence(self, whole: Recurrence) -> Recurrence:
        widths, pieces = whole.spec.channel_widths, self._channel_pieces(whole.spec)

        def own(rows: Tensor | None, by_channel: bool = False) -> Any:
            if rows is None or not by_channel:
                return None if rows is None else rows.chunk(self.size)[self.rank]
            return torch.cat(self._own_parts(rows.split(widths), pieces))

        return Recurrence(
            *(self._of_recurrent(whole.spec), own(whole.taps.T, True).T, own(whole.conv_bias, True)),
            decay_rate=own(whole.decay_rate),
            step_bias=own(whole.step_bias),
            skip=own(whole.skip),
            step_limits=whole.step_limits,
        )

    def _of_norm(self, whole: GroupNorm) -> GroupNorm | SplitNorm:
        own = Norm(whole.norm.weight.chunk(self.size)[self.rank], whole.norm.eps)
        if (width := len(own.weight)) >= whole.size:
            return GroupNorm(own, whole.size)
        return SplitNorm(
            own, whole.size, self.rank * width // whole.size, self.size * width // whole.size, self.sum
        )

    def _of_body(self, body: Any) -> Any:
        match body:
            case Attention(spec, qkv, output):
                shared = min(
                    self.size, spec.num_kv_heads
                )  # with fewer heads than ranks, neighbours share one
                qkv = self._of_outputs(qkv, [self.size, shared, shared, self.size][: len(qkv.parts)])
                sinks = None if body.sinks is None else body.sinks.chunk(self.size)[self.rank]
                return Attention(self.of_attention(spec), qkv, self._of_inputs(output), body.norms, sinks)
            case LatentAttention():  # every rank computes the latent, and keeps it
                return replace(
                    body,
                    spec=self.of_attention(body.spec),
                    query=self._of_outputs(body.query, [self.size]),
                    to_latent=HeadMatrices(body.to_latent.weight.chunk(self.size)[self.rank]),
                    from_latent=HeadMatrices(body.from_latent.weight.chunk(self.size)[self.rank]),
                    output=self._of_inputs(body.output),
                )
            case LinearAttention(recurrence, inputs, GroupNorm() as norm, output):
                pieces = [self.size, *self._channel_pieces(recurrence.spec), self.size, self.size]
                inputs, output = (
                    self._of_outputs(inputs, pieces[: len(inputs.parts)]),
                    self._of_inputs(output),
                )
                return LinearAttention(self._of_recurrence(recurrence), inputs, self._of_norm(norm), output)
            case ShortConvolution(recurrence, inputs, output):
                inputs = self._of_outputs(inputs, [self.size] * 3)
                return ShortConvolution(self._of_recurrence(recurrence), inputs, self._of_inputs(output))
            case GatedExpert(mlp, gate):
                return GatedExpert(self._of_body(mlp), gate)
            case ExpertsBesideMLP():
                mlp, mixture = self._of_body(body.mlp), self._of_body(body.mixture)
                return replace(body, mlp=mlp, mixture=mixture, sum_over_ranks=self.sum)
            case PerLayerInput() | Identity():
                return body
            case GatedMLP(gate_up, down):
                return GatedMLP(
                    self._of_outputs(gate_up, [self.size] * len(gate_up.parts)), self._of_inputs(down)
                )
            case MixtureOfExperts(experts, shared):
                mlps = tuple(map(self._of_body, experts.mlps))
                return MixtureOfExperts(replace(experts, mlps=mlps), shared and self._of_body(shared))
        raise StartupError(f"setting tensor_parallel: can't split {type(body).__name__} layers")

    def _own_parts(self, parts: tuple[Tensor, ...], pieces: list[int]) -> tuple[Tensor, ...]:
        return tuple(
            p.tensor_split(n)[self.rank * n // self.size] for p, n in zip(parts, pieces, strict=True)
        )

    def _of_outputs(self, whole: Projection, pieces: list[int]) -> Projection:
        biases = () if whole.bias is None else whole.bias.split(list(map(len, whole.parts)))
        bias = torch.cat(self._own_parts(biases, pieces)) if biases else None
        return replace(whole, parts=self._own_parts(whole.parts, pieces), bias=bias)

    def _of_inputs(self, whole: Projection) -> Projection:
        """The ranks' results are added up, so only one adds the bias."""
        parts = tuple(part.tensor_split(self.size, 1)[self.rank] for part in whole.parts)
        return Projection(parts, None if self.rank else whole.bias)
