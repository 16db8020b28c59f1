"""What the back ends share in handling recurrent state: the layout of a draft's inputs, and their replay."""

from dataclasses import replace

import torch
from torch import Tensor

from radixserve.kernels.interface import CHECKPOINTS, Batch, RecurrentSpec, StatePool, StatePoolSpec

L2_NORM_EPS = 1e-6
_ALIGNMENT = 16  # floats


def aligned(num_floats: int) -> int:
    return -(-num_floats // _ALIGNMENT) * _ALIGNMENT


def prepared_width(spec: RecurrentSpec) -> int:
    """Of what updates the heads: queries, keys, values, each head's decay, and each head's strength."""
    return aligned(spec.channels + 2 * spec.num_heads) if spec.num_heads else 0


def draft_width(spec: RecurrentSpec) -> int:
    """In each layer a draft node leaves its prepared row, and then its input to the convolution."""
    return prepared_width(spec) + aligned(spec.channels)


def draft_bytes(spec: StatePoolSpec) -> int:
    return 4 * spec.num_layers * draft_width(spec.layer)


def accepted_as_text(pool: StatePool, pages: Tensor, rows: Tensor) -> tuple[Tensor, StatePool, Batch]:
    """The accepted nodes' inputs end to end, with the tables and the batch that make them text of `pages`."""
    counts = (rows >= 0).sum(1)
    order = rows.flatten()[(rows < 0).flatten().int().argsort(stable=True)]
    query_starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    slots = torch.arange(len(pages), dtype=torch.int32, device=pages.device)
    tables = torch.nn.functional.pad(pages[:, None], (0, CHECKPOINTS - 1))
    # Only trees need positions, and any length will do that doesn't start the text at position 0.
    batch = Batch(order, query_starts, counts.int() + 1, slots, 0, rows.shape[1] + 1)
    inputs = pool.drafts.view(torch.float32).index_select(0, order.clamp(min=0))
    return inputs, replace(pool, block_tables=tables), batch
