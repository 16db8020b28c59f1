"""Matrices that a checkpoint stores as codes and scales. They are widened as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from radixserve.engine.types.errors import StartupError

_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_MXFP4_GROUP = 32
_SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Reader(Protocol):
    def __call__(self, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        """A stored tensor, checked to have that shape and one of those types."""


class WeightFormat(Protocol):
    @property
    def scale_suffix(self) -> str:
        """After the name of each matrix that is stored this way."""

    def widen(self, read: Reader, name: str, shape: tuple[int, ...]) -> Tensor: ...


@dataclass(frozen=True)
class Fp8:
    """Eight-bit floats, with a scale for each block of a matrix or one for all of it."""

    block: tuple[int, int] | None
    dtype: torch.dtype
    scale_suffix: str = "_scale_inv"

    def widen(self, read: Reader, name: str, shape: tuple[int, ...]) -> Tensor:
        values = read(name, shape, torch.float8_e4m3fn).float()
        if self.block is None:
            return values.mul_(read(name + self.scale_suffix, (), *_SCALE_TYPES)).to(self.dtype)
        (*stack, rows, columns), (height, width) = shape, self.block
        grid = (*stack, -(-rows // height), -(-columns // width))
        scales = read(name + self.scale_suffix, grid, *_SCALE_TYPES).repeat_interleave(width, -1)
        for band, own in zip(values.split(height, -2), scales[..., :columns].split(1, -2), strict=True):
            band.mul_(own)
        return values.to(self.dtype)


class Mxfp4:
    """gpt-oss's stacked experts: 32 four-bit floats share a power of two. bfloat16 holds them exactly."""

    scale_suffix = "_scales"

    def widen(self, read: Reader, name: str, shape: tuple[int, ...]) -> Tensor:
        """`shape` is [experts, inputs, outputs], but the codes run along the inputs."""
        count, inputs, outputs = shape
        grid = (count, outputs, inputs // _MXFP4_GROUP)
        blocks = read(f"{name}_blocks", (*grid, _MXFP4_GROUP // 2), torch.uint8)
        exponents = read(name + self.scale_suffix, grid, torch.uint8)
        levels = torch.tensor([sign * each for sign in (1, -1) for each in _FP4_MAGNITUDES]).bfloat16()
        pairs = torch.cartesian_prod(levels, levels).flip(1).contiguous()  # the low nibble comes first
        widened = torch.empty(*grid, _MXFP4_GROUP, dtype=torch.bfloat16)
        for target, codes, powers in zip(widened, blocks, exponents, strict=True):
            values = pairs.view(torch.int32).flatten()[codes.int()].view(torch.bfloat16)
            torch.mul(values, (powers[..., None] - 127.0).exp2().bfloat16(), out=target)
        return widened.flatten(2).mT


def weight_format(quantization_config: Mapping[str, Any] | None, dtype: torch.dtype) -> WeightFormat | None:
    """`dtype` is that of the matrices which aren't quantized."""
    if not quantization_config:
        return None
    if quantization_config["quant_method"] == "mxfp4":
        return Mxfp4()
    match quantization_config.get("weight_block_size", [128, 128]):
        case None:
            return Fp8(None, dtype)
        case [int(height), int(width)] if height > 0 and width > 0:
            return Fp8((height, width), dtype)
        case other:
            raise StartupError(f"unsupported model: its weight_block_size is {other!r}")
