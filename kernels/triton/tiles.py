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
_PROGRAMS_PER_MULTIPROCESSOR = 4  # that a product of a few tokens needs to keep the memory busy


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
        return Tile(16, keys, num_warps=4, num_stages=_PIPELINED)
    if not gpu.has_room_for_large_tiles:
        keys = max(16, keys // 2)
    # 64 rows are the fewest that Hopper's tensor cores take at full speed.
    if queries == "some" or padded_dim > 128:
        return Tile(64, keys, num_warps=8 if padded_dim > 128 else 4, num_stages=_PIPELINED)
    return Tile(128, keys, num_warps=8, num_stages=_PIPELINED)


def product_tile(num_tokens: int, dtype: torch.dtype, quantized: bool, deterministic: bool) -> Tile:
    """Outputs by tokens.

    In deterministic mode all tiles have one depth and at least 64 rows, which selects one family of
    instructions, so an output's sum doesn't depend on the tile.
    """
    depth = 128 if dtype.itemsize == 1 else 64
    if dtype == torch.float32:
        return Tile(64, 64, num_warps=4, num_stages=2, depth=64 if quantized else 32)
    if num_tokens <= 16:
        if quantized and not deterministic:
            return Tile(64, 16, num_warps=4, num_stages=4, depth=256)
        return Tile(64, 16, num_warps=4, num_stages=8, depth=depth)
    if num_tokens <= 256:
        return Tile(64, 64, num_warps=4, num_stages=5, depth=depth)
    return Tile(128, 128, num_warps=8, num_stages=3, depth=depth)


def count_splits(gpu: Gpu, tile: Tile, outputs: int, inputs: int) -> int:
    """Split-K: into how many runs to cut the inputs of one tile of tokens, so as to fill the device."""
    wanted = -(-gpu.multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR * tile.rows // outputs)
    num_steps = -(-inputs // tile.depth)
    steps_per_split = max(tile.num_stages // 2, -(-num_steps // wanted))
    return -(-num_steps // steps_per_split)
