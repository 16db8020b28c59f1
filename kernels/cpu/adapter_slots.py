"""Pack adapters' updates of one matrix for `low_rank`. A slot takes only the memory of the adapter in it."""

from dataclasses import replace

import torch
from torch import Tensor

from radixserve.kernels.cpu.functions import round_up
from radixserve.kernels.cpu.low_rank import HEADER_FLOATS, Update
from radixserve.kernels.cpu.memory import struct_bytes, to_bytes
from radixserve.kernels.cpu.packing import PackedMatrix
from radixserve.kernels.cpu.vector import LANES
from radixserve.kernels.interface import LowRank

_Packed = list[tuple[Tensor, Tensor, Tensor]]  # for each product of the matrix: `down`, `up` and `panels`


class AdapterSlots:
    def __init__(
        self, products: tuple[PackedMatrix, ...], modules: Tensor, count: int, max_rank: int
    ) -> None:
        self._products, self._installed = products, dict[int, _Packed]()
        self.tables = torch.zeros(len(products), 1 + count, struct_bytes(Update), dtype=torch.uint8)
        self.reduced_floats = HEADER_FLOATS + round_up((int(modules.max()) + 1) * max_rank, LANES)

    def pack(self, update: LowRank | None) -> _Packed:
        if update is None:
            return []
        sizes = [product.num_columns for product in self._products]
        parts = zip(self._products, update.up.split(sizes), update.modules.split(sizes), strict=True)
        return [_pack(replace(update, up=up, modules=modules), product) for product, up, modules in parts]

    def install(self, slot: int, packed: _Packed) -> None:
        self._installed[slot], entries = packed, self.tables.numpy()[:, 1 + slot]
        entries[:] = 0
        for entry, (down, *rest) in zip(entries, packed, strict=False):
            width = len(down) * LANES
            update = Update(1 + slot if width else 0, width, *(each.data_ptr() for each in (down, *rest)))
            entry[:] = memoryview(to_bytes(update))


def _pack(update: LowRank, product: PackedMatrix) -> tuple[Tensor, Tensor, Tensor]:
    """Modules that the adapter leaves alone, or that are another product's, are left out."""
    used = update.modules[update.up.any(1)].unique()
    rank, down = update.up.shape[1], update.down[used].flatten(0, 1)
    down = torch.nn.functional.pad(down, (0, 0, 0, -len(down) % LANES)).unflatten(0, (-1, LANES))
    whole = (update.up[:, None] * (update.modules[:, None] == used)[..., None]).flatten(1)
    up = product.in_column_order(whole).unflatten(0, (-1, LANES)).mT
    # Each panel keeps only the steps from its first module to its last.
    is_used = up.any(2).unflatten(1, (len(used), rank)).any(2)
    is_kept = (is_used.cumsum(1) * is_used.flip(1).cumsum(1).flip(1) > 0).repeat_interleave(rank, 1)
    firsts, depths = (is_kept.cumsum(1) == 0).sum(1), is_kept.sum(1)
    panels = torch.stack([(depths.cumsum(0) - depths) * LANES, firsts, depths], 1).int()
    return down.mT.contiguous(), up[is_kept], panels
