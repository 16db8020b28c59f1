"""A step's inputs, packed into one array so that they reach the device in one copy."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from radixserve.engine.scheduler.batch import BatchState, Chunk, ScheduledRequests
from radixserve.engine.scheduler.sequence import S
from radixserve.kernels.interface import Batch, TreeMask

_TOKEN_IDS, _POSITIONS, _QUERY_STARTS, _KV_LENS, _SLOTS, _TREE_STARTS, _TREE_PATHS, _LAYOUTS, _ADAPTERS = (
    range(9)
)


def pack_inputs(step: ScheduledRequests[S], shape: BatchState) -> NDArray[np.int32]:
    """Lay the step's chunks end to end, padded to `shape`.

    A token that is still on the device stands as -1 - slot, for the forward pass to fill in there.
    """
    generation, num_empty = step.generation, shape.num_generation - len(step.generation)
    slots = [chunk.sequence.slot for chunk in generation]
    token_ids = [
        known[chunk.start] if chunk.start < len(known := chunk.sequence.token_ids) else -1 - slot
        for chunk, slot in zip(generation, slots, strict=True)
    ]
    positions = [chunk.start for chunk in generation]
    query_starts = [*range(len(generation) + 1), *[len(generation)] * num_empty]
    kv_lens = [chunk.stop for chunk in generation] + [0] * num_empty
    tree_starts, tree_paths = kv_lens.copy(), [0] * (shape.tree_depth * len(generation))
    slots += [0] * num_empty
    for chunk in step.context:
        token_ids += [*chunk.sequence.token_ids[chunk.start : chunk.stop], *chunk.draft.token_ids]
        if chunk.stop > len(chunk.sequence.token_ids):
            token_ids.append(-1 - chunk.sequence.slot)
        positions += [*range(chunk.start, chunk.stop), *(chunk.stop - 1 + len(p) for p in chunk.draft.paths)]
        if shape.tree_depth:
            tree_paths += _path_rows(chunk, shape.tree_depth)
        query_starts.append(len(token_ids))
        kv_lens.append(chunk.start + chunk.num_tokens)
        slots.append(chunk.sequence.slot)
        tree_starts.append(chunk.stop)
    query_starts += [len(token_ids)] * (shape.num_context - len(step.context))

    layouts = _describe_layouts(step, positions) if shape.has_layouts else []
    adapters = _list_adapters(step, shape) if shape.has_adapters else []
    fields = (token_ids, positions, query_starts, kv_lens, slots, tree_starts, tree_paths, layouts, adapters)
    packed: list[int] = []
    for values, size in zip(fields, _field_sizes(shape), strict=True):
        if size:
            packed += values + [0] * (size - len(values))
    return np.array(packed, np.int32)


def pack_increments(num_sequences: int, shape: BatchState) -> NDArray[np.int32]:
    """What takes the inputs of a step that only decodes on to the next pass, but for the token ids."""
    counts = {_POSITIONS: num_sequences, _KV_LENS: num_sequences, _LAYOUTS: 4 * num_sequences}
    fields = [np.arange(size) < counts.get(field, 0) for field, size in enumerate(_field_sizes(shape))]
    return np.concatenate(fields, dtype=np.int32)


def unpack_inputs(packed: Tensor, shape: BatchState) -> tuple[Tensor, Batch]:
    """The token ids and the batch, as views of `packed`."""
    fields = packed.split_with_sizes(_field_sizes(shape))
    tree = rope_positions = last_visible = None
    if shape.tree_depth:
        tree = TreeMask(fields[_TREE_STARTS], fields[_TREE_PATHS].view(-1, shape.tree_depth))
    if shape.has_layouts:
        layouts = fields[_LAYOUTS].view(-1, 4)
        rope_positions, last_visible = layouts[:, :3], layouts[:, 3]
    positions, query_starts, kv_lens, slots = fields[_POSITIONS : _SLOTS + 1]
    return fields[_TOKEN_IDS], Batch(
        positions,
        query_starts,
        kv_lens,
        slots,
        shape.num_generation,
        shape.max_kv_len,
        tree,
        rope_positions,
        last_visible,
        fields[_ADAPTERS] if shape.has_adapters else None,
    )


def _path_rows(chunk: Chunk[S], depth: int) -> list[int]:
    rows = [0] * (depth * (chunk.stop - chunk.start))
    for path in chunk.draft.paths:
        rows += path + [0] * (depth - len(path))
    return rows


def _describe_layouts(step: ScheduledRequests[S], positions: list[int]) -> list[int]:
    rows, stop = np.repeat(np.array(positions, np.int32)[:, None], 4, 1), 0
    for chunk in step.chunks:
        start, stop = stop, stop + chunk.num_tokens
        if chunk.sequence.layout:
            rows[start:stop] = chunk.sequence.layout.describe(rows[start:stop, 0])
    return rows.ravel().tolist()


def _list_adapters(step: ScheduledRequests[S], shape: BatchState) -> list[int]:
    slots: list[int] = []
    for chunk in step.chunks:
        slots += chunk.sequence.adapter_slots(chunk.start, chunk.start + chunk.num_tokens)
    return slots + [-1] * (shape.num_tokens - len(slots))


def _field_sizes(shape: BatchState) -> list[int]:
    tokens, sequences = shape.num_tokens, shape.num_generation + shape.num_context
    tree = [sequences if shape.tree_depth else 0, tokens * shape.tree_depth]
    optional = [4 * tokens * shape.has_layouts, tokens * shape.has_adapters]
    return [tokens, tokens, sequences + 1, sequences, sequences, *tree, *optional]
