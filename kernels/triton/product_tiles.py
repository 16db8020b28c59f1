"""The matrix product's launch settings. Those for a GPU with room for large tiles were timed on an H100."""

import torch

from radixserve.kernels.triton.matrices import MatrixShape
from radixserve.kernels.triton.tiles import Gpu, Tile

_FEWEST_TOKENS, FEW_TOKENS, _MANY_TOKENS = 4, 16, 1024
_MAX_SPLITS = 8
_LEAST_SHARE = 0.7  # of the multiprocessors, that a larger tile must keep busy
_WIDE_WEIGHT_TILES = (
    Tile(128, 256, num_warps=8, num_stages=3, depth=64),
    Tile(128, 128, num_warps=8, num_stages=4, depth=64),
    Tile(64, 128, num_warps=4, num_stages=4, depth=128),
    Tile(64, 64, num_warps=4, num_stages=5, depth=128),
)
_NARROW_WEIGHT_TILES = (
    Tile(256, 128, num_warps=8, num_stages=3, depth=128),
    Tile(128, 128, num_warps=8, num_stages=3, depth=128),
    Tile(64, 128, num_warps=4, num_stages=3, depth=128),
    Tile(64, 64, num_warps=4, num_stages=4, depth=128),
)


def outruns_cublas(gpu: Gpu, num_tokens: int, dtype: torch.dtype) -> bool:
    """Our product starts before the kernel that it follows has ended, which counts when both are short."""
    return gpu.capability == 90 and num_tokens <= FEW_TOKENS and dtype != torch.float32


def token_bucket(num_tokens: int) -> int:
    """Products of up to so many tokens share their kernels. The last bucket has no end."""
    buckets = _FEWEST_TOKENS, FEW_TOKENS, 64, 128, 256
    return next((most for most in buckets if num_tokens <= most), _MANY_TOKENS)


def is_sliced(num_tokens: int, deterministic: bool) -> bool:
    return num_tokens <= _FEWEST_TOKENS and not deterministic


def product_tile(
    gpu: Gpu, num_tokens: int, shape: MatrixShape, dtype: torch.dtype, deterministic: bool
) -> Tile:
    """Outputs by tokens.

    In deterministic mode all tiles have at least 64 rows, which selects one family of instructions, and in
    FP8 one depth. So an output's sum doesn't depend on the tile.
    """
    tokens, is_narrow = token_bucket(num_tokens), shape.bits < 16
    if dtype == torch.float32:
        return Tile(64, 64, num_warps=4, num_stages=2, depth=128 if shape.codes else 32)
    if is_sliced(num_tokens, deterministic):
        return _sliced_tile(gpu, shape)
    if tokens <= FEW_TOKENS:
        num_stages = 6 if gpu.has_room_for_large_tiles and not is_narrow else 4
        return Tile(64, FEW_TOKENS, num_warps=4, num_stages=num_stages, depth=128)
    if not gpu.has_room_for_large_tiles:
        if tokens < _MANY_TOKENS:
            return Tile(64, 64, num_warps=4, num_stages=3, depth=128)
        columns, depth = 64 if shape.codes else 128, 128 if is_narrow else 64
        return Tile(128, columns, num_warps=8, num_stages=3, depth=depth)
    *larger, smallest = _NARROW_WEIGHT_TILES if is_narrow else _WIDE_WEIGHT_TILES
    for tile in larger:
        if (
            tile.columns <= tokens
            and _count_programs(tile, tokens, shape) >= _LEAST_SHARE * gpu.multiprocessors
        ):
            return tile
    return smallest


def _sliced_tile(gpu: Gpu, shape: MatrixShape) -> Tile:
    """Its warps share out the inputs, so that low tiles fill the device without split-K."""
    rows = 32 if shape.codes and shape.outputs >= 4096 else 16
    programs_each = shape.outputs / rows / gpu.multiprocessors
    if programs_each > 8 and shape.inputs <= 2048:  # a program is soon over, so more should run at once
        return Tile(rows, _FEWEST_TOKENS, num_warps=2, num_stages=3, depth=128, slices=2)
    if programs_each <= 2 and gpu.has_room_for_large_tiles:
        num_stages = 6
    else:
        num_stages = 3 if programs_each > 4 and shape.bits < 16 else 4
    return Tile(rows, _FEWEST_TOKENS, num_warps=4, num_stages=num_stages, depth=128, slices=4)


def _count_programs(tile: Tile, num_tokens: int, shape: MatrixShape) -> int:
    return -(-shape.outputs // tile.rows) * -(-num_tokens // tile.columns)


def count_splits(gpu: Gpu, tile: Tile, num_tokens: int, shape: MatrixShape) -> int:
    """Split-K: into how many runs to cut the inputs, so as to fill the device."""
    tokens, num_steps = token_bucket(num_tokens), -(-shape.inputs // tile.depth)
    if tile.slices > 1 or tokens == _MANY_TOKENS:
        return 1
    # Widening weights takes more warps than waiting for them does.
    num_warps = gpu.multiprocessors * (8 if shape.bits < 16 else 2)
    wanted = round(num_warps / (_count_programs(tile, tokens, shape) * tile.num_warps))
    steps_per_split = max(2, -(-num_steps // min(max(wanted, 1), _MAX_SPLITS)))
    return -(-num_steps // steps_per_split)
