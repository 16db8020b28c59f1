"""Routed experts, with launches whose sizes depend only on the number of tokens.

A choice is one of a token's `top_k` experts, numbered token * top_k + rank. Choices are listed by expert, and
a tile of the product takes choices of one expert, so an expert that no token chose is never read.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.experts import Experts, Routing
from radixserve.kernels.interface import Projection, Quantization
from radixserve.kernels.triton import matrices
from radixserve.kernels.triton.dependent_launch import early_start, start_next_and_wait, wait_for_inputs
from radixserve.kernels.triton.matrices import PackedMatrix
from radixserve.kernels.triton.product_tiles import FEW_TOKENS, product_tile
from radixserve.kernels.triton.products import (
    fusable,
    multiplicand,
    product,
    store_tile,
    sum_products,
    tile_of_rows,
)
from radixserve.kernels.triton.rowwise import gated_activation, sigmoid
from radixserve.kernels.triton.tiles import UNFUSED, Gpu

_LOWEST = tl.constexpr(-1e38)  # of an expert that may be chosen, whatever its logit is
_RULED_OUT = tl.constexpr(float("-inf"))
_BLOCK = 1024


@dataclass(frozen=True)
class PackedExperts:
    routing: Routing
    router: PackedMatrix
    correction_bias: Tensor | None
    gate_up: PackedMatrix  # every expert's outputs end to end, like the next
    down: PackedMatrix
    scales: Tensor | None = None


def pack(
    experts: Experts, quantization: Quantization | None, device: torch.device, dtype: torch.dtype
) -> PackedExperts:
    def end_to_end(projections: list[Projection]) -> PackedMatrix:
        parts = tuple(part for projection in projections for part in projection.parts)
        biases = [each.bias for each in projections if each.bias is not None]
        whole = Projection(parts, torch.cat(biases) if biases else None, projections[0].gate)
        return matrices.pack(whole, quantization, device, dtype)

    def widened(vector: Tensor | None) -> Tensor | None:
        return None if vector is None else vector.to(device, torch.float32, copy=True)

    gate_up, down = experts.matrices()
    router_dtype = torch.promote_types(experts.router.dtype, dtype)
    return PackedExperts(
        experts.routing,
        matrices.pack(Projection((experts.router,), experts.router_bias), None, device, router_dtype),
        widened(experts.correction_bias),
        end_to_end(gate_up),
        end_to_end(down),
        widened(experts.scales),
    )


def mix(
    x: Tensor,
    experts: PackedExperts,
    shared: Tensor | None,
    num_real: Tensor | None,
    gpu: Gpu,
    deterministic: bool,
    routed_by: Tensor | None = None,
) -> Tensor:
    """Rows from `num_real` on, if it is given, are padding."""
    routing, (num_tokens, width), result = experts.routing, x.shape, torch.empty_like(x)
    if not num_tokens:
        return result
    routed_by = (x if routed_by is None else routed_by).to(experts.router.values.dtype)
    logits = product(routed_by, experts.router, torch.float32, gpu, deterministic)
    num_choices, padded_experts = num_tokens * routing.top_k, triton.next_power_of_2(routing.num_experts)
    chosen, weights = x.new_empty(num_choices, dtype=torch.int32), logits.new_empty(num_choices)
    options, listed, starts = UNFUSED | early_start(x.device), None, None
    _route[(num_tokens,)](
        *(logits, experts.correction_bias, experts.scales, num_real, chosen, weights),
        *(routing, padded_experts),
        num_warps=1,
        **options,
    )
    if num_tokens > FEW_TOKENS:
        listed, starts = torch.empty_like(chosen), chosen.new_empty(routing.num_experts + 1)
        _list_choices[(routing.num_experts,)](chosen, num_choices, listed, starts, _BLOCK, **options)

    def multiply(rows: Tensor, matrix: PackedMatrix) -> Tensor:
        outputs, gate = matrix.shape.outputs // routing.num_experts, fusable(matrix.gate)
        products = rows.new_empty(num_choices, outputs // (2 if gate else 1))
        rows, row_scales = multiplicand(rows, matrix, num_tokens, deterministic)
        tile = product_tile(gpu, _tokens_per_tile(num_tokens), matrix.shape, rows.dtype, deterministic)
        num_tiles = num_choices if listed is None else num_choices // tile.columns + routing.num_experts
        _expert_product[triton.cdiv(outputs, tile.rows), min(num_tiles, num_choices)](
            *(rows, row_scales, matrix.values, matrix.scales, matrix.bias, chosen, listed, starts, products),
            *(num_choices // len(rows), routing, padded_experts, matrix.shape, gate),
            *(tile.rows, tile.columns, tile.depth, tile.slices),
            **tile.options() | options,
        )
        return gated_activation(products, matrix.gate) if matrix.gate and not gate else products

    outputs = multiply(multiply(x, experts.gate_up), experts.down)
    _combine[num_tokens, triton.cdiv(width, _BLOCK)](
        outputs, chosen, weights, shared, result, routing, width, _BLOCK, **options
    )
    return result


def _tokens_per_tile(num_tokens: int) -> int:
    """An expert gets only a share of many tokens, which would leave the widest tiles empty."""
    return min(num_tokens, 64 if num_tokens <= 256 else 128)


@triton.jit
def _best(values: tl.tensor) -> tl.tensor:
    """The lowest index of the highest value."""
    indices = tl.arange(0, values.shape[0])
    return tl.min(tl.where(values == tl.max(values), indices, values.shape[0]))


@triton.jit(do_not_specialize=["num_real"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    num_real: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    routing: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One program per token. Padding chooses the expert after the last, which doesn't exist."""
    start_next_and_wait()
    token, experts = tl.program_id(0), tl.arange(0, block)
    inside = experts < routing.num_experts
    x = tl.load(logits + token * routing.num_experts + experts, inside, _RULED_OUT)
    if routing.sigmoid:
        scores = sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores = scores / tl.sum(scores)
    ranking = scores
    if bias is not None:
        ranking += tl.load(bias + experts, inside, 0.0)
    ranking = tl.where(inside, tl.where(ranking > _LOWEST, ranking, _LOWEST), _RULED_OUT)

    if routing.top_groups < routing.num_groups:
        size: tl.constexpr = routing.num_experts // routing.num_groups
        totals = tl.full([block], _RULED_OUT, tl.float32)  # of each expert's group
        for group in range(routing.num_groups):
            own = tl.where(experts // size == group, ranking, _RULED_OUT)
            total = tl.max(own) + tl.max(tl.where(experts == _best(own), _RULED_OUT, own))
            totals = tl.where(experts // size == group, total, totals)
        for _ in range(routing.top_groups):
            totals = tl.where(experts // size == _best(totals) // size, _RULED_OUT, totals)
        ranking = tl.where(totals == _RULED_OUT, ranking, _RULED_OUT)

    ranks = tl.full([block], -1, tl.int32)
    for rank in range(routing.top_k):
        ranks = tl.where(experts == _best(tl.where(ranks < 0, ranking, _RULED_OUT)), rank, ranks)
    if routing.renormalize:
        scores = scores / (tl.sum(tl.where(ranks < 0, 0.0, scores)) + 1e-20)
    if scales is not None:
        scores *= tl.load(scales + experts, inside, 0.0)
    if num_real is not None:
        experts = tl.where(token < tl.load(num_real), experts, routing.num_experts)
    tl.store(chosen + token * routing.top_k + ranks, experts, ranks >= 0)
    tl.store(weights + token * routing.top_k + ranks, scores * routing.scale, ranks >= 0)


@triton.jit(do_not_specialize=["num_choices"])
def _list_choices(
    chosen: tl.tensor, num_choices: tl.tensor, listed: tl.tensor, starts: tl.tensor, block: tl.constexpr
) -> None:
    """One program per expert, which counts the choices of earlier experts and lists its own after them."""
    start_next_and_wait()
    expert, lanes = tl.program_id(0), tl.arange(0, block)
    end = expert * 0
    for first in range(0, num_choices, block):
        end += tl.sum(
            (tl.load(chosen + first + lanes, first + lanes < num_choices, expert) < expert).to(tl.int32)
        )
    for first in range(0, num_choices, block):
        own = (tl.load(chosen + first + lanes, first + lanes < num_choices, -1) == expert).to(tl.int32)
        tl.store(listed + end + tl.cumsum(own, 0) - 1, first + lanes, own > 0)
        end += tl.sum(own)
    tl.store(starts + expert + 1, end)
    if expert == 0:
        tl.store(starts, 0)


@triton.jit
def _listed_tile(
    listed: tl.tensor,
    starts: tl.tensor,
    routing: tl.constexpr,
    padded_experts: tl.constexpr,
    block: tl.constexpr,
) -> tl.tuple:
    """This program's expert, its choices, and which of those are real. Programs may outnumber tiles."""
    tile, experts = tl.program_id(1), tl.arange(0, padded_experts)
    inside = experts < routing.num_experts
    firsts, stops = tl.load(starts + experts, inside, 0), tl.load(starts + experts + 1, inside, 0)
    num_tiles = (stops - firsts + block - 1) // block
    is_earlier = tl.cumsum(num_tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    first = tl.sum(tl.where(experts == expert, firsts, 0))
    stop = tl.sum(tl.where(experts == expert, stops, 0))
    places = first + (tile - tl.sum(tl.where(is_earlier, num_tiles, 0))) * block + tl.arange(0, block)
    return expert, tl.load(listed + places, places < stop, 0), places < stop


@triton.jit
def _unlisted_tile(chosen: tl.tensor, routing: tl.constexpr, block: tl.constexpr) -> tl.tuple:
    """The same where a tile holds every token. An expert's first choice has the program for them all."""
    own, ranks = tl.program_id(1), tl.arange(0, triton.next_power_of_2(routing.top_k))[None, :]
    choices, expert = tl.arange(0, block)[:, None] * routing.top_k + ranks, tl.load(chosen + own)
    inside = (ranks < routing.top_k) & (choices < tl.num_programs(1))
    is_equal = tl.load(chosen + choices, inside, -1) == expert
    is_first = tl.max((is_equal & (choices < own)).to(tl.int32)) == 0
    choices = tl.max(tl.where(is_equal, choices, -1), 1)
    return tl.where(is_first, expert, routing.num_experts), tl.maximum(choices, 0), choices >= 0


@triton.jit
def _expert_product(
    x: tl.tensor,
    token_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    listed: tl.tensor,
    starts: tl.tensor,
    result: tl.tensor,
    choices_per_row: tl.constexpr,
    routing: tl.constexpr,
    padded_experts: tl.constexpr,
    shape: tl.constexpr,
    gate: tl.constexpr,
    block_outputs: tl.constexpr,
    block_choices: tl.constexpr,
    depth: tl.constexpr,
    slices: tl.constexpr,
) -> None:
    """A row of the result for each choice."""
    wait_for_inputs()
    if listed is None:
        expert, choices, real = _unlisted_tile(chosen, routing, block_choices)
    else:
        expert, choices, real = _listed_tile(listed, starts, routing, padded_experts, block_choices)
    if expert >= routing.num_experts:
        return

    outputs: tl.constexpr = shape.outputs // routing.num_experts
    rows = expert * outputs + tile_of_rows(tl.program_id(0), block_outputs, outputs, gate)
    tokens = (choices // choices_per_row)[:, None]
    inputs = x + tokens.to(tl.int64) * shape.inputs
    sums = sum_products(inputs, real[:, None], values, scales, rows, 0, 1, shape, depth, slices)
    if token_scales is not None:
        sums *= tl.load(token_scales + tokens)
    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32)[None, :]
    store_tile(result, choices[:, None], real[:, None], tl.program_id(0), sums, outputs, gate)


@triton.jit
def _combine(
    outputs: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    result: tl.tensor,
    routing: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A token adds up its choices from best to worst."""
    start_next_and_wait()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    total = tl.full([block], 0.0, tl.float32)
    if shared is not None:
        total += tl.load(shared + token * width + columns, inside, 0.0).to(tl.float32)
    for rank in tl.static_range(tl.constexpr(routing.top_k)):
        choice = token * routing.top_k + rank
        computed = columns < tl.where(tl.load(chosen + choice) < routing.num_experts, width, 0)
        total += tl.load(outputs + choice * width + columns, computed, 0.0).to(tl.float32) * tl.load(
            weights + choice
        )
    tl.store(result + token * width + columns, total, inside)
