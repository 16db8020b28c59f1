"""Lay codes and their factors out as `code_tiles` reads them."""

import torch
from torch import Tensor

from radixserve.kernels.cpu.code_tiles import factor_offsets
from radixserve.kernels.cpu.integers import GROUP_STEPS
from radixserve.kernels.cpu.rounding import PIECE_SIZE
from radixserve.kernels.cpu.tiles import PLANES, STRIP
from radixserve.kernels.cpu.vector import LANES
from radixserve.kernels.formats.codes import CodeFormat


def write_codes(form: CodeFormat, codes: Tensor, planes: Tensor, first_group: int) -> None:
    """Write whole strips of rows into int16 [panel, plane, turn, word, lane]."""
    steps = codes.view(-1, 2, LANES, codes.shape[1] // (2 * GROUP_STEPS), GROUP_STEPS, 2)
    steps = steps.permute(4, 1, 0, 3, *((5, 2) if form.levels == "e4m3" else (2, 5)))
    steps = steps.contiguous().view(GROUP_STEPS, 2, -1, 2 * LANES).short()
    words = steps.new_zeros(form.bits, *steps.shape[1:])
    for step, own in enumerate(steps):
        word, shift = divmod(step * form.bits, 16)
        words[word] |= own << shift
        if shift + form.bits > 16:
            words[word + 1] |= own >> 16 - shift
    for group in range(min(PLANES, words.shape[2])):
        turn, plane = divmod(first_group + group, PLANES)
        own = words[:, :, group::PLANES].permute(1, 2, 0, 3)
        planes[:, plane, turn : turn + own.shape[1]] = own


def write_factors(form: CodeFormat, factors: list[Tensor], pieces: Tensor) -> None:
    """Write those of whole strips of rows into bytes [strip, piece, bytes]."""
    for (_, span), own, start in zip(form.factors, factors, factor_offsets(form), strict=False):
        padded = torch.nn.functional.pad(own, (0, -own.shape[1] % (PIECE_SIZE // span)))
        by_piece = padded.view(len(pieces), STRIP, pieces.shape[1], -1).permute(0, 2, 3, 1).contiguous()
        source = by_piece.flatten(2).view(torch.uint8)
        pieces[..., start : start + source.shape[2]] = source
