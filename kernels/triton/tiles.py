"""Launch settings, chosen from shapes alone.

Every tile fits the 99 KiB of shared memory that the smallest GPUs allow, unless it is for a larger one.
"""

from typing import Any, NamedTuple

import torch

# Left free, the compiler may fuse a product and a sum for one row of a tile and not for another. Kernels
# that wait for memory lose nothing by rounding as written.
UNFUSED = {"enable_fp_fusion": False}
# The block table takes half of attention's stages, so that five leave two blocks of KV in flight.
_PIPELINED = 5


class Gpu(NamedTuple):
    capability: int = 80
    multiprocessors: int = 1

    @property
    def has_room_for_large_tiles(self) -> bool:
        """These have 227 KiB of shared memory, and their tensor cores need no operand in registers."""
        return self.capability in (90, 100, 103)


class Tile(NamedTuple):
    rows: int
    columns: int
    num_warps: int
    num_stages: int
    depth: int = 0  # of a matrix product: the inputs summed in one step
    slices: int = 1  # of a matrix product: how many steps its warps take side by side

    def options(self, fused: bool = False) -> dict[str, Any]:
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, "enable_fp_fusion": fused}


def attention_tile(
    gpu: Gpu, padded_dim: int, dtype: torch.dtype, kv_dtype: torch.dtype, queries: str
) -> Tile:
    """Queries by keys, for a "token" of each sequence, for "some" (as always if deterministic), or "many"."""
    # At most 16 KiB of keys, and as much of values.
    keys = max(16, min(64, 16384 // (padded_dim * max(dtype.itemsize, kv_dtype.itemsize))))
    if padded_dim > 256:
        return Tile(16, keys, num_warps=8, num_stages=2 if dtype == torch.float32 else 3)
    if dtype == torch.float32:
        return Tile(32, keys, num_warps=8, num_stages=2)
    if queries == "token":
        # An H100 does better with more programs at once, each with one block of KV in flight.
        if gpu.capability == 90 and kv_dtype.itemsize == 2:
            return Tile(16, keys, num_warps=4, num_stages=3)
        if gpu.capability == 90 and kv_dtype.itemsize == 1 and padded_dim <= 128:
            return Tile(16, 32, num_warps=1, num_stages=3)  # 8 bits are bound by instructions, not memory
        return Tile(16, keys, num_warps=4, num_stages=_PIPELINED)
    if not gpu.has_room_for_large_tiles:
        keys = max(16, keys // 2)
    # 64 rows are the fewest that Hopper's tensor cores take at full speed.
    if queries == "some" or padded_dim > 128:
        return Tile(64, keys, num_warps=8 if padded_dim > 128 else 4, num_stages=_PIPELINED)
    return Tile(128, keys, num_warps=8, num_stages=_PIPELINED)
