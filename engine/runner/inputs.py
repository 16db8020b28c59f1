"""A step's inputs, packed into one array so that they reach the device in one copy."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from radixserve.engine.scheduler.batch import BatchState, Chunk, ScheduledRequests
from radixserve.engine.scheduler.sequence import S
from radixserve.kernels.interface import Batch, TreeMask


def pack_inputs(step: ScheduledRequests[S], shape: BatchState) -> NDArray[np.int32]:
    """Lay the step's chunks end to end, padded to `shape`.

    A token that is still on the device stands as -1 - slot, for the forward pass to fill in there.
    """
    token_ids: list[int] = []
    positions: list[int] = []
    query_starts, kv_lens, slots, tree_starts, tree_paths = [0], [], [], [], []
    for chunks, size in ((step.generation, shape.num_generation), (step.context, shape.num_context)):
        for chunk in chunks:
            sequence = chunk.sequence
            token_ids += sequence.token_ids[chunk.start : chunk.stop]
            if chunk.stop > len(sequence.token_ids):
                token_ids.append(-1 - sequence.slot)
            positions += range(chunk.start, chunk.stop)
            if chunk.draft:
                token_ids += chunk.draft.token_ids
                positions += [chunk.stop - 1 + len(path) for path in chunk.draft.paths]
            if shape.tree_depth:
                tree_paths += _path_rows(chunk, shape.tree_depth)
            query_starts.append(len(token_ids))
            kv_lens.append(chunk.start + chunk.num_tokens)
            slots.append(sequence.slot)
            tree_starts.append(chunk.stop)
        num_empty = size - len(chunks)
        query_starts += [len(token_ids)] * num_empty
        for column in (kv_lens, slots, tree_starts):
            column.extend([0] * num_empty)

    fields = (token_ids, positions, query_starts, kv_lens, slots, tree_starts, tree_paths)
    packed: list[int] = []
    for values, size in zip(fields, _field_sizes(shape), strict=False):
        packed += values + [0] * (size - len(values))
    return np.array(packed, np.int32)


def unpack_inputs(packed: Tensor, shape: BatchState) -> tuple[Tensor, Batch]:
    """The token ids and the batch, as views of `packed`."""
    token_ids, positions, query_starts, kv_lens, slots, *mask = packed.split_with_sizes(_field_sizes(shape))
    tree = TreeMask(mask[0], mask[1].view(-1, shape.tree_depth)) if mask else None
    batch = Batch(positions, query_starts, kv_lens, slots, shape.num_generation, shape.max_kv_len, tree)
    return token_ids, batch


def _path_rows(chunk: Chunk[S], depth: int) -> list[int]:
    rows = [0] * (depth * (chunk.stop - chunk.start))
    for path in chunk.draft.paths:
        rows += path + [0] * (depth - len(path))
    return rows


def _field_sizes(shape: BatchState) -> list[int]:
    num_sequences = shape.num_generation + shape.num_context
    sizes = [shape.num_tokens, shape.num_tokens, num_sequences + 1, num_sequences, num_sequences]
    return [*sizes, num_sequences, shape.num_tokens * shape.tree_depth] if shape.tree_depth else sizes
