"""Round weights to 8 or 4 bits. Each back end packs the result in its own layout."""

import torch
from torch import Tensor

from radixserve.kernels.interface import Quantization

GROUP_SIZE = 32
BITS = {"int8": 8, "int4": 4}
# A code, and a group's scale.
BYTES_PER_WEIGHT = {"int8": 1 + 2 / GROUP_SIZE, "int4": 0.5 + 2 / GROUP_SIZE, "fp8": 1}
FP8, FP8_LIMIT = torch.float8_e4m3fn, 448.0


def quantize(
    weight: Tensor, quantization: Quantization, group_size: int = GROUP_SIZE
) -> tuple[Tensor, Tensor]:
    return round_to_bits(weight, BITS[quantization], group_size)


def round_to_bits(weight: Tensor, bits: int, group_size: int) -> tuple[Tensor, Tensor]:
    """Return signed int8 codes [outputs, groups, group_size] and float16 scales [outputs, groups].

    A weight is its code times its group's scale. The inputs are padded with zeros to whole groups.
    """
    lowest = -(2 ** (bits - 1))
    padded = torch.nn.functional.pad(weight.float(), (0, -weight.shape[1] % group_size))
    groups = padded.unflatten(1, (-1, group_size))
    # The sign of the scale puts each group's extreme on the lowest code, which has no positive twin.
    extremes = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    scales = (extremes / lowest).half()
    codes = (groups / scales.float()).nan_to_num(0, 0, 0).round().clamp(lowest, -lowest - 1)
    return codes.to(torch.int8), scales.squeeze(2)


def quantize_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return E4M3 codes, and a float32 scale for each row."""
    scales = rows.float().abs().amax(-1, keepdim=True) / FP8_LIMIT
    return (rows.float() / scales.clamp(min=1e-30)).to(FP8), scales.squeeze(-1)
