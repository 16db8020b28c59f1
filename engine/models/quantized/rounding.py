"""`quantization=int4_k`: round a checkpoint's matrices as they load, to the size of llama.cpp's Q4_K_M."""

import re
from functools import partial

import torch
from torch import Tensor

from radixserve.kernels.formats.codes import CodeFormat, Codes, Factor
from radixserve.kernels.formats.rows import Quantized

_GROUP, _BLOCK, _LARGEST_MULTIPLIER = 32, 256, 127
_FACTORS = (Factor("float16", _BLOCK), Factor("int8", _GROUP)) * 2
# How many steps more than it has levels a group's range is first cut into. More steps clip its extremes.
_STRETCHES = (-0.5, 0.0, 0.5, 1.0)
_TABLE = re.compile(r"embed|lm_head|^(model\.)?shared\.")
_SENSITIVE = re.compile(r"layers\.(\d+)\..*\b(v_proj|down_proj|w2|output_linear)\b")
_NARROW = 1024


def choose_bits(name: str, num_layers: int, hidden_size: int) -> int:
    """Errors cost most in the output head, and in the values and the down projections of the outer layers.

    A narrow model has less to spare, and its weights are few, so it gets a bit more throughout.
    """
    extra = hidden_size < _NARROW
    if _TABLE.search(name):
        return 6 + 2 * extra
    if match := _SENSITIVE.search(name):
        index, edge = int(match[1]), num_layers // 8
        if match[2] == "v_proj" or not edge <= index < num_layers - edge:
            return 6
    return 4 + extra


def rounded_format(bits: int) -> CodeFormat:
    return CodeFormat(bits, "unsigned", _FACTORS, (0, 1), (2, 3))


def rounded(weight: Tensor, bits: int) -> Quantized:
    """`weight` is [..., outputs, inputs], and its inputs are whole groups."""
    by_matrix, form = weight.reshape(-1, *weight.shape[-2:]), rounded_format(bits)
    return Quantized.of(weight.shape, form, partial(_round_rows, by_matrix, 2**bits - 1))


def can_round(shape: tuple[int, ...]) -> bool:
    return shape[-1] % _GROUP == 0


def _round_rows(by_matrix: Tensor, highest: int, rows: Tensor) -> Codes:
    outputs = by_matrix.shape[1]
    groups = by_matrix[rows // outputs, rows % outputs].float().unflatten(1, (-1, _GROUP))
    scales, offsets = _fit(groups, highest)
    (scales, scale_factors), (offsets, offset_factors) = _in_two_levels(scales), _in_two_levels(offsets)
    codes = _nearest(groups + offsets, scales, highest)
    return Codes(codes.flatten(1).byte(), [*scale_factors, *offset_factors])


def _nearest(shifted: Tensor, scales: Tensor, highest: int) -> Tensor:
    return (shifted * scales.reciprocal().nan_to_num_(0, 0, 0)).round_().clamp_(0, highest)


def _fit(groups: Tensor, highest: int) -> tuple[Tensor, Tensor]:
    """Each group's scale and offset: the best of some least-squares fits, each to the codes of one guess."""
    low, high = groups.aminmax(dim=2, keepdim=True)
    mean = groups.mean(2, keepdim=True)
    centred, best_gain = groups - mean, torch.full_like(mean, -1.0)
    best_scales, best_offsets = torch.zeros_like(mean), -mean
    for stretch in _STRETCHES:
        step = (high - low) / (highest + stretch)
        codes = _nearest(groups - (low + step * stretch / 2), step, highest)
        middle = codes.mean(2, keepdim=True)
        codes -= middle
        covariance = torch.linalg.vecdot(codes, centred)[..., None]
        scales = covariance / torch.linalg.vecdot(codes, codes)[..., None].clamp(min=1e-9)
        is_better = (gain := scales * covariance) > best_gain  # the variance that the fit explains
        best_gain, best_scales = torch.maximum(gain, best_gain), torch.where(is_better, scales, best_scales)
        best_offsets = torch.where(is_better, scales * middle - mean, best_offsets)
    return best_scales, best_offsets


def _in_two_levels(values: Tensor) -> tuple[Tensor, list[Tensor]]:
    """[rows, groups, 1] as a float16 for each block times an int8 for each group, and those two factors."""
    count, per_block = values.shape[1], _BLOCK // _GROUP
    blocks = torch.nn.functional.pad(values[..., 0], (0, -count % per_block)).unflatten(1, (-1, per_block))
    # Rounded up, or a float16 that is too small to be precise would clip the largest multiplier.
    coarse = (blocks.abs().amax(2, keepdim=True) / _LARGEST_MULTIPLIER + 2**-24).half()
    fine = (blocks / coarse).round().clamp(-_LARGEST_MULTIPLIER, _LARGEST_MULTIPLIER)
    return (fine * coarse).flatten(1)[:, :count, None], [coarse[..., 0], fine.flatten(1)[:, :count].char()]
