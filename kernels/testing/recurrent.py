"""Recurrent mixers in plain float64 torch, and made-up ones to compare a back end on."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from radixserve.kernels.interface import (
    CHECKPOINTS,
    Backend,
    Norm,
    Projection,
    Recurrence,
    RecurrentSpec,
    StatePool,
    StatePoolSpec,
)
from radixserve.kernels.recurrent import GroupNorm, LinearAttention, ShortConvolution
from radixserve.kernels.states import L2_NORM_EPS
from radixserve.kernels.testing.synthetic import indices, random_matrix


def recur(x: Tensor, recurrence: Recurrence) -> Tensor:
    """Over one sequence from its first token."""
    spec = recurrence.spec
    inputs, steps, rates = x.double().tensor_split([spec.channels, spec.channels + spec.num_heads], 1)
    windows = functional.pad(inputs, (0, 0, spec.conv_width - 1, 0)).unfold(0, spec.conv_width, 1)
    convolved = (windows * recurrence.taps.T).sum(2)
    if recurrence.conv_bias is not None:
        convolved += recurrence.conv_bias
    if not spec.num_heads:
        return convolved

    shared, values = functional.silu(convolved).tensor_split([2 * spec.num_key_heads * spec.key_dim], 1)
    values, shared = (
        values.unflatten(1, (spec.num_heads, -1)),
        shared.unflatten(1, (2, spec.num_key_heads, -1)),
    )
    if spec.delta_rule:
        shared = shared * (shared.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()
    queries, keys = shared.repeat_interleave(spec.num_heads // spec.num_key_heads, 2).unbind(1)
    assert recurrence.step_bias is not None
    assert recurrence.decay_rate is not None
    steps = functional.softplus(steps + recurrence.step_bias).clamp(*recurrence.step_limits)
    decays, strengths = (-steps * recurrence.decay_rate).exp(), rates.sigmoid() if spec.delta_rule else steps
    state, results = values.new_zeros(spec.num_heads, spec.value_dim, spec.key_dim), []
    for query, key, value, decay, strength in zip(queries, keys, values, decays, strengths, strict=True):
        state = state * decay[:, None, None]
        change = value - (state * key[:, None]).sum(2) if spec.delta_rule else value
        state = state + (strength[:, None] * change)[..., None] * key[:, None]
        results.append((state * query[:, None]).sum(2))
    result = torch.stack(results) * (spec.key_dim**-0.5 if spec.delta_rule else 1)
    return (result if recurrence.skip is None else result + recurrence.skip[:, None] * values).flatten(1)


def random_recurrence(spec: RecurrentSpec, generator: torch.Generator) -> Recurrence:
    """Its states last for tens of tokens."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    taps, heads = normal(spec.conv_width, spec.channels) * spec.conv_width**-0.5, spec.num_heads
    if not heads:
        return Recurrence(spec, taps, normal(spec.channels))
    decay_rate = 0.2 * torch.rand(heads, generator=generator)
    if spec.delta_rule:
        return Recurrence(spec, taps, None, decay_rate, normal(heads))
    return Recurrence(spec, taps, normal(spec.channels), decay_rate, normal(heads), normal(heads), (0.1, 2.0))


def random_mixer(
    spec: RecurrentSpec, hidden_size: int, generator: torch.Generator
) -> LinearAttention | ShortConvolution:
    def projection(outputs: int, inputs: int) -> Projection:
        return Projection.of(random_matrix(outputs, inputs, generator))

    recurrence, width = random_recurrence(spec, generator), spec.output_width
    output = projection(hidden_size, width)
    if not spec.num_heads:
        return ShortConvolution(recurrence, projection(3 * width, hidden_size), output)
    norm = Norm(1 + 0.3 * torch.randn(width, generator=generator), 1e-5)
    groups = GroupNorm(norm, spec.value_dim if spec.delta_rule else width // spec.num_key_heads)
    return LinearAttention(recurrence, projection(width + spec.input_width, hidden_size), groups, output)


def poisoned_states(
    backend: Backend, spec: StatePoolSpec, num_pages: int, num_slots: int, num_drafts: int = 0
) -> StatePool:
    """A pool full of NaN, with room for two checkpoints. Slot n works in place on page n."""

    def poisoned(*shape: int) -> Tensor:
        return torch.full(shape, 0xFF, dtype=torch.uint8, device=backend.device)

    tables = torch.zeros(num_slots, CHECKPOINTS + 4, dtype=torch.int32, device=backend.device)
    pages, drafts = (
        poisoned(num_pages, backend.page_bytes(spec)),
        poisoned(num_drafts, backend.draft_bytes(spec)),
    )
    pool = StatePool(spec, pages, tables, drafts)
    set_tables(pool, *([slot] for slot in range(num_slots)))
    return pool


def set_tables(pool: StatePool, *rows: Sequence[int]) -> None:
    """Those of the first slots. What a row leaves out is 0."""
    padded = [[*row] + [0] * (pool.block_tables.shape[1] - len(row)) for row in rows]
    pool.block_tables[: len(rows)] = indices(padded, pool.block_tables.device)
