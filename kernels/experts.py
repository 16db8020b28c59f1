"""The mixture-of-experts feed-forward: a router sends each token through a few of many gated MLPs."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from radixserve.kernels.blocks import GatedMLP, SumOverRanks, pack
from radixserve.kernels.formats.projections import in_one_format
from radixserve.kernels.interface import Backend, Matrix, Norm, Operations, Projection, Quantization, Value


@dataclass(frozen=True)
class Routing:
    """How a token's router logits become experts and their weights.

    The logits become scores. The `top_k` experts with the highest score plus correction bias are chosen,
    the lowest index among equals, and weighted by their scores alone.
    """

    num_experts: int
    top_k: int
    sigmoid: bool = False  # scores are a sigmoid of each logit, and not a softmax over them
    renormalize: bool = True  # the weights are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    # Experts are chosen from the `top_groups` equal runs of experts whose two best add up to the most.
    num_groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class Experts:
    """As the checkpoint stores them."""

    routing: Routing
    router: Tensor  # [num_experts, hidden_size]; never quantized, as a small error picks another expert
    mlps: tuple[GatedMLP, ...]
    correction_bias: Tensor | None = None
    router_bias: Tensor | None = None  # added to the logits
    scales: Tensor | None = None  # a further factor of each expert's weight

    def matrices(self) -> tuple[list[Projection], list[Projection]]:
        """Every expert's `gate_up`, and every expert's `down`. Each list is multiplied in one launch."""
        return in_one_format([mlp.gate_up for mlp in self.mlps]), in_one_format(
            [mlp.down for mlp in self.mlps]
        )


@dataclass(frozen=True)
class GatedExpert:
    """An MLP whose whole result is scaled by a sigmoid."""

    mlp: GatedMLP
    gate: Matrix

    def __call__(self, ops: Operations, x: Value) -> Value:
        return ops.gate(self.mlp(ops, x), ops.linear(x, self.gate), "sigmoid")


@dataclass(frozen=True)
class MixtureOfExperts:
    experts: Any  # `Experts`, or a back end's form of them
    shared: GatedMLP | GatedExpert | None = None  # which every token goes through

    def __call__(self, ops: Operations, x: Value) -> Value:
        return ops.experts(x, self.experts, self.shared(ops, x) if self.shared else None)

    def pack(self, backend: Backend, quantization: Quantization | None) -> "MixtureOfExperts":
        experts = backend.pack_experts(self.experts, quantization)
        return replace(self, experts=experts, shared=pack(self.shared, backend, quantization))


@dataclass(frozen=True)
class ExpertsBesideMLP:
    """The sum of an MLP and of experts, each between two norms of its own."""

    mlp_norm: Norm
    mlp: GatedMLP
    mlp_output_norm: Norm
    router_norm: Norm
    experts_norm: Norm
    mixture: MixtureOfExperts
    experts_output_norm: Norm
    sum_over_ranks: SumOverRanks | None = None  # which has to come before a norm
    is_whole = True

    def __call__(self, ops: Operations, x: Value) -> Value:
        def normed(part: Value, norm: Norm) -> Value:
            return ops.normalize(ops.call(self.sum_over_ranks, part) if self.sum_over_ranks else part, norm)

        dense = normed(self.mlp(ops, ops.normalize(x, self.mlp_norm)), self.mlp_output_norm)
        inputs, routed_by = ops.normalize(x, self.experts_norm), ops.normalize(x, self.router_norm)
        mixed = ops.experts(inputs, self.mixture.experts, None, routed_by)
        return ops.add(dense, normed(mixed, self.experts_output_norm))
