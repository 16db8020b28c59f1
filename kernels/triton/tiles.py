"""Launch settings, chosen from shapes alone.

Compiled for Ampere or Ada, every tile fits the 99 KiB of shared memory that their smallest GPUs allow.
"""

from typing import NamedTuple

import torch

# Left free, the compiler may fuse a product and a sum for one row of a tile and not for another. Kernels
# that wait for memory lose nothing by rounding as written.
UNFUSED = {"enable_fp_fusion": False}


class Tile(NamedTuple):
    rows: int
    columns: int
    num_warps: int
    num_stages: int
    depth: int = 0  # of a matrix product: the inputs summed in one step


def _block_keys(padded_dim: int, dtype: torch.dtype, kv_dtype: torch.dtype) -> int:
    """At most 16 KiB of keys, and as much of values."""
    return max(16, min(64, 16384 // (padded_dim * max(dtype.itemsize, kv_dtype.itemsize))))


def attention_tile(padded_dim: int, dtype: torch.dtype, kv_dtype: torch.dtype, deterministic: bool) -> Tile:
    """Queries by keys. The batch has no say, so a token is summed in the same way in every batch."""
    keys = _block_keys(padded_dim, dtype, kv_dtype)
    if dtype == torch.float32:
        return Tile(32, keys, num_warps=8, num_stages=2)
    # 64 rows are the fewest that Hopper's tensor cores take at full speed. Deterministic decode fills few.
    if deterministic or padded_dim > 128:
        return Tile(64, keys, num_warps=4, num_stages=3)
    return Tile(128, keys, num_warps=8, num_stages=3)


def decode_tile(padded_dim: int, dtype: torch.dtype, kv_dtype: torch.dtype) -> Tile:
    # The block table takes half the stages, which leaves two blocks of KV in flight.
    return Tile(16, _block_keys(padded_dim, dtype, kv_dtype), num_warps=4, num_stages=5)


def product_tile(num_tokens: int, dtype: torch.dtype, quantized: bool, deterministic: bool) -> Tile:
    """Outputs by tokens.

    In deterministic mode all tiles have one depth and at least 64 rows, which selects one family of
    instructions, so an output's sum doesn't depend on the tile.
    """
    if dtype == torch.float32:
        return Tile(64, 64, num_warps=4, num_stages=2, depth=32)
    if num_tokens <= 16:
        if quantized and not deterministic:
            return Tile(32, 16, num_warps=4, num_stages=4, depth=256)
        return Tile(64, 16, num_warps=4, num_stages=8, depth=64)
    if num_tokens <= 256:
        return Tile(64, 64, num_warps=4, num_stages=5, depth=64)
    return Tile(128, 128, num_warps=8, num_stages=3, depth=64)
