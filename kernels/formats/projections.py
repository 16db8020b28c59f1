"""Bring a projection's parts into forms that a single product can take."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from radixserve.kernels.formats.rows import as_floats, kernel_format
from radixserve.kernels.interface import Projection


def split_by_format(projection: Projection) -> list[Projection]:
    """Runs of parts, whose results lie end to end. A gate needs its two parts in one product."""
    if projection.gate:
        return in_one_format([projection])
    runs = [tuple(run) for _, run in groupby(projection.parts, kernel_format)]
    sizes = [sum(map(len, run)) for run in runs]
    biases = [None] * len(runs) if projection.bias is None else projection.bias.split(sizes)
    return [in_one_format([Projection(run, bias)])[0] for run, bias in zip(runs, biases, strict=True)]


def in_one_format(projections: Sequence[Projection]) -> list[Projection]:
    """As they are if all their parts have the same codes, and otherwise as floats, which hold any of them."""
    formats = {kernel_format(part) for projection in projections for part in projection.parts}
    if len(formats) == 1 and None not in formats:
        return list(projections)
    return [replace(each, parts=tuple(map(as_floats, each.parts))) for each in projections]
