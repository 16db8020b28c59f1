"""Scale up the inputs of a matrix whose weights are small, and their activations down alike.

The product is as it was, and usually rounds to int16 with less error: small weights are those that lose bits,
and in trained models they tend to meet the largest activations, which set the scale of their neighbours.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from radixserve.kernels.cpu.functions import ceil_divide

_SAMPLED_ROWS = 256
_SLICE_ROWS = 16  # the allocator would keep larger temporaries
_SMALL = 0.8  # of the median input's weights. Any nearer to 1, and ordinary inputs would be doubled
_LARGEST_FACTOR = 8  # a row outside the sample may have large weights there, and lose as much precision


def weight_factors(parts: Sequence[Tensor]) -> Tensor:
    """A power of two for each input. They are chosen in float64, so that all processors choose alike."""
    stride = ceil_divide(sum(map(len, parts)), _SAMPLED_ROWS) | 1  # an even one could meet every head alike
    totals = torch.zeros(parts[0].shape[1], dtype=torch.float64)
    for part in parts:
        for rows in part[::stride].split(_SLICE_ROWS):
            squares = rows.double().square_()
            totals += squares.div_(squares.sum(1, keepdim=True)).nansum(0)  # each row has a scale of its own
    sizes = totals.sqrt()
    shortfalls = (_SMALL * sizes.median() / sizes).nan_to_num().clamp(1, _LARGEST_FACTOR)
    return round_up_to_power_of_two(shortfalls).float()


def round_up_to_power_of_two(numbers: Tensor) -> Tensor:
    return numbers.log2().ceil().exp2()
