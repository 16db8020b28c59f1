"""A step's inputs, packed into one array so that they reach the device in one copy."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from radixserve.engine.scheduler.batch import BatchState, ScheduledRequests
from radixserve.engine.scheduler.sequence import S
from radixserve.kernels.interface import Batch


def pack_inputs(step: ScheduledRequests[S], shape: BatchState) -> NDArray[np.int32]:
    """Lay the step's chunks end to end, padded to `shape`.

    A token that is still on the device stands as -1 - slot, for the runner to fill in there.
    """
    token_ids: list[int] = []
    positions: list[int] = []
    query_starts, kv_lens, slots = [0], [], []
    for chunks, size in ((step.generation, shape.num_generation), (step.context, shape.num_context)):
        for chunk in chunks:
            sequence = chunk.sequence
            token_ids += sequence.token_ids[chunk.start : chunk.stop]
            if chunk.stop > len(sequence.token_ids):
                token_ids.append(-1 - sequence.slot)
            positions += range(chunk.start, chunk.stop)
            query_starts.append(len(token_ids))
            kv_lens.append(chunk.stop)
            slots.append(sequence.slot)
        num_empty = size - len(chunks)
        query_starts += [len(token_ids)] * num_empty
        kv_lens += [0] * num_empty
        slots += [0] * num_empty

    fields = (token_ids, positions, query_starts, kv_lens, slots)
    packed: list[int] = []
    for values, size in zip(fields, _field_sizes(shape), strict=True):
        packed += values + [0] * (_aligned(size) - len(values))
    return np.array(packed, np.int32)


def unpack_inputs(packed: Tensor, shape: BatchState) -> tuple[Tensor, Batch]:
    """The token ids and the batch, as views of `packed`."""
    fields, start = [], 0
    for size in _field_sizes(shape):
        fields.append(packed[start : start + size])
        start += _aligned(size)
    token_ids, positions, query_starts, kv_lens, slots = fields
    return token_ids, Batch(positions, query_starts, kv_lens, slots, shape.num_generation, shape.max_kv_len)


def _field_sizes(shape: BatchState) -> tuple[int, ...]:
    num_sequences = shape.num_generation + shape.num_context
    return shape.num_tokens, shape.num_tokens, num_sequences + 1, num_sequences, num_sequences


def _aligned(size: int) -> int:
    """Triton compiles a kernel again for a pointer that isn't a multiple of 16 bytes."""
    return size + -size % 4
