"""LoRA: grouped products, in which a tile of tokens passes over the adapters that none of them has."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.interface import LowRank
from radixserve.kernels.triton.tiles import UNFUSED

_TOKENS, _RANKS, _DEPTH, _OUTPUTS = (tl.constexpr(size) for size in (16, 16, 128, 64))

_Packed = tuple[Tensor, Tensor]


class AdapterSlots:
    """Every slot has room for the largest rank, so that a captured graph stays valid."""

    def __init__(self, inputs: int, modules: Tensor, count: int, max_rank: int, like: Tensor) -> None:
        rank = triton.cdiv(max_rank, _RANKS.value) * _RANKS.value
        self._down = like.new_zeros(count, int(modules.max()) + 1, rank, inputs)
        self._up = like.new_zeros(count, rank, len(modules))
        self._ranks = like.new_zeros(count, dtype=torch.int32)
        self._modules = modules.to(like.device, torch.int32)
        if like.is_cuda:  # compiled now, or the first request with an adapter would stall the others
            self.add_to(like.new_zeros(1, len(modules)), like.new_zeros(1, inputs), self._ranks[:1] - 1)

    def pack(self, update: LowRank | None) -> _Packed | None:
        if update is None:
            return None
        padding, pad = -update.up.shape[1] % _RANKS.value, torch.nn.functional.pad
        down, up = (
            pad(each, (0, 0, 0, padding)).to(self._up.dtype).contiguous()
            for each in (update.down, update.up.T)
        )
        return (down.pin_memory(), up.pin_memory()) if self._up.is_cuda else (down, up)

    def install(self, slot: int, packed: _Packed | None) -> None:
        self._ranks[slot].fill_(rank := len(packed[1]) if packed else 0)
        if packed:
            for target, source in zip(
                (*self._down[slot], self._up[slot]), (*packed[0], packed[1]), strict=True
            ):
                target[:rank].copy_(source, non_blocking=True)

    def add_to(self, result: Tensor, x: Tensor, adapters: Tensor) -> None:
        (count, num_modules, rank, inputs), outputs = self._down.shape, result.shape[1]
        reduced, tiles = x.new_empty(len(x), num_modules * rank), triton.cdiv(len(x), _TOKENS.value)
        shared = reduced, adapters, self._ranks, len(x), num_modules, rank
        _reduce[tiles, num_modules * rank // _RANKS.value, count](x, self._down, inputs, *shared, **UNFUSED)
        _expand[tiles, triton.cdiv(outputs, _OUTPUTS.value), count](
            result, self._up, self._modules, outputs, *shared, **UNFUSED
        )


@triton.jit
def _tile_of(
    adapters: tl.tensor, ranks: tl.tensor, num_tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tokens, which of them have its adapter, and that one's rank, or 0 if none does."""
    tokens = tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)
    is_own = tl.load(adapters + tokens, tokens < num_tokens, -1) == tl.program_id(2)
    rank = tl.load(ranks + tl.program_id(2)) * tl.max(is_own.to(tl.int32), 0)
    return tokens.to(tl.int64)[:, None], is_own[:, None], rank


@triton.jit(do_not_specialize=["adapters", "num_tokens"])
def _reduce(
    x: tl.tensor,
    down: tl.tensor,
    inputs: tl.constexpr,
    reduced: tl.tensor,
    adapters: tl.tensor,
    ranks: tl.tensor,
    num_tokens: tl.tensor,
    num_modules: tl.constexpr,
    max_rank: tl.constexpr,
) -> None:
    tokens, is_own, rank = _tile_of(adapters, ranks, num_tokens)
    if tl.program_id(1) * _RANKS % max_rank < rank:
        columns = (tl.program_id(1) * _RANKS + tl.arange(0, _RANKS))[None, :]
        rows = tl.program_id(2).to(tl.int64) * (num_modules * max_rank) + columns
        sums = tl.zeros([_TOKENS, _RANKS], tl.float32)
        for start in range(0, inputs, _DEPTH):
            steps = start + tl.arange(0, _DEPTH)
            block = tl.load(x + tokens * inputs + steps[None, :], is_own & (steps[None, :] < inputs), 0.0)
            weights = tl.load(down + rows * inputs + steps[:, None], steps[:, None] < inputs, 0.0)
            sums = tl.dot(block, weights, sums, input_precision="ieee")
        tl.store(reduced + tokens * (num_modules * max_rank) + columns, sums, is_own)


@triton.jit(do_not_specialize=["adapters", "num_tokens"])
def _expand(
    result: tl.tensor,
    up: tl.tensor,
    modules: tl.tensor,
    outputs: tl.constexpr,
    reduced: tl.tensor,
    adapters: tl.tensor,
    ranks: tl.tensor,
    num_tokens: tl.tensor,
    num_modules: tl.constexpr,
    max_rank: tl.constexpr,
) -> None:
    tokens, is_own, rank = _tile_of(adapters, ranks, num_tokens)
    if rank > 0:
        columns = (tl.program_id(1) * _OUTPUTS + tl.arange(0, _OUTPUTS))[None, :]
        owners = tl.load(modules + columns, columns < outputs, -1)
        places, is_stored = result + tokens * outputs + columns, is_own & (columns < outputs)
        sums = tl.load(places, is_stored, 0.0).to(tl.float32)
        for module in range(num_modules):
            for start in range(0, max_rank, _RANKS):
                if start < rank:
                    steps = start + tl.arange(0, _RANKS)
                    block = tl.load(
                        reduced + (tokens * num_modules + module) * max_rank + steps[None, :], is_own, 0.0
                    )
                    rows = tl.program_id(2).to(tl.int64) * max_rank + steps[:, None]
                    weights = tl.load(up + rows * outputs + columns, owners == module, 0.0)
                    sums = tl.dot(block, weights, sums, input_precision="ieee")
        tl.store(places, sums, is_stored)
