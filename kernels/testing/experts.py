"""Experts in plain float64 torch, and made-up ones to compare a back end on."""

from dataclasses import replace

import torch
from torch import Tensor

from radixserve.kernels.blocks import Layer, Residual
from radixserve.kernels.experts import Experts, MixtureOfExperts, Routing
from radixserve.kernels.interface import Activation, Operations
from radixserve.kernels.testing.synthetic import random_matrix, random_mlp


def route(x: Tensor, experts: Experts) -> Tensor:
    """Each token's weight for every expert, which is 0 for those that it didn't choose."""
    routing, logits = experts.routing, x.double() @ experts.router.double().T
    logits = logits if experts.router_bias is None else logits + experts.router_bias
    ranking = scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    if experts.correction_bias is not None:
        ranking = scores + experts.correction_bias
    if routing.top_groups < routing.num_groups:
        groups = ranking.unflatten(1, (routing.num_groups, -1))
        kept = _among_best(groups.topk(2).values.sum(2), routing.top_groups)
        ranking = groups.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    weights = scores * _among_best(ranking, routing.top_k)
    weights = weights * routing.scale / (weights.sum(1, keepdim=True) if routing.renormalize else 1)
    return weights if experts.scales is None else weights * experts.scales


def mix(
    ops: Operations, x: Tensor, experts: Experts, shared: Tensor | None, routed_by: Tensor | None = None
) -> Tensor:
    results = torch.stack([mlp(ops, x) for mlp in experts.mlps], 1)
    weights = route(x if routed_by is None else routed_by, experts)
    return (weights[..., None] * results).sum(1) + (0 if shared is None else shared)


def random_mixture(
    routing: Routing,
    hidden_size: int,
    width: int,
    generator: torch.Generator,
    activation: Activation = "silu",
) -> MixtureOfExperts:
    """One with sigmoid scores also has a correction bias and a shared expert, as such models do."""
    mlps = [random_mlp(hidden_size, width, generator, activation) for _ in range(routing.num_experts)]
    shared = random_mlp(hidden_size, width, generator, activation)
    bias = 0.1 * torch.randn(routing.num_experts, generator=generator) if routing.sigmoid else None
    experts = Experts(routing, random_matrix(routing.num_experts, hidden_size, generator), tuple(mlps), bias)
    return MixtureOfExperts(experts, shared if routing.sigmoid else None)


def alone_in(layer: Layer, mixture: MixtureOfExperts) -> Layer:
    """The experts get the layer's input unchanged, or its rounding could send a token to other experts."""
    return Layer(replace(layer[0], scale=0.0), Residual(None, mixture, scale=4.0))


def _among_best(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True).argsort(1) < count
