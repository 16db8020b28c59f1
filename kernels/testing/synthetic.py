"""Made-up weights, pools and batches, on which a back end can be compared with the reference."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from radixserve.kernels.interface import (
    Activation,
    AttentionSpec,
    Backend,
    Batch,
    KVPool,
    LayerWeights,
    PoolSpec,
    SamplingState,
)


class Chunk(NamedTuple):
    """Tokens `start` to `end` - 1 of the sequence in a slot."""

    slot: int
    start: int
    end: int


def indices(values: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def random_layer(
    attention: AttentionSpec,
    hidden_size: int,
    mlp_size: int,
    generator: torch.Generator,
    activation: Activation = "silu",
    optional_parts: Sequence[str] = (),
) -> LayerWeights:
    """A layer that keeps activations near 1. `optional_parts` names fields of `LayerWeights`."""

    def matrix(outputs: int, inputs: int) -> Tensor:
        return torch.randn(outputs, inputs, generator=generator).mul(inputs**-0.5).bfloat16()

    def vector(size: int, mean: float = 1.0) -> Tensor:
        return mean + 0.3 * torch.randn(size, generator=generator)

    query_size = attention.num_heads * attention.head_dim
    kv_size = attention.num_kv_heads * attention.head_dim
    optional = {
        "qkv_bias": vector(query_size + 2 * kv_size, mean=0.0),
        "output_bias": vector(hidden_size, mean=0.0),
        "query_norm": vector(attention.head_dim),
        "key_norm": vector(attention.head_dim),
        "attention_output_norm": vector(hidden_size),
        "mlp_output_norm": vector(hidden_size),
    }
    return LayerWeights(
        attention=attention,
        activation=activation,
        norm_eps=1e-5,
        attention_norm=vector(hidden_size),
        query=matrix(query_size, hidden_size),
        key=matrix(kv_size, hidden_size),
        value=matrix(kv_size, hidden_size),
        output=matrix(hidden_size, query_size),
        mlp_norm=vector(hidden_size),
        gate=matrix(mlp_size, hidden_size),
        up=matrix(mlp_size, hidden_size),
        down=matrix(hidden_size, mlp_size),
        **{name: optional[name] for name in optional_parts},
    )


def poisoned_pool(backend: Backend[Any, Any], spec: PoolSpec, num_slots: int, max_tokens: int) -> KVPool:
    """A pool full of NaN, in which every slot owns scattered pages. No slot owns page 0."""
    pages_per_slot = -(-max_tokens // spec.page_size)
    order = torch.randperm(num_slots * pages_per_slot, generator=torch.Generator().manual_seed(0)) + 1
    shape = (len(order) + 1, backend.page_bytes(spec))
    pages = torch.full(shape, 0xFF, dtype=torch.uint8, device=backend.device)
    return KVPool(spec, pages, order.view(num_slots, -1).to(backend.device, torch.int32))


def batch_of(
    chunks: Sequence[Chunk], device: torch.device, num_generation: int = 0, padding: int = 0
) -> Batch:
    """Lay chunks end to end, followed by `padding` tokens that belong to no sequence."""
    positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
    return Batch(
        positions=indices(positions + [0] * padding, device),
        query_starts=indices([0, *accumulate(chunk.end - chunk.start for chunk in chunks)], device),
        kv_lens=indices([chunk.end for chunk in chunks], device),
        slots=indices([chunk.slot for chunk in chunks], device),
        num_generation=num_generation,
        max_kv_len=max(chunk.end for chunk in chunks),
    )


def rows_of(sequences: Sequence[Tensor], chunks: Sequence[Chunk]) -> Tensor:
    """The rows that a batch of these chunks holds, given each slot's whole sequence."""
    return torch.cat([sequences[chunk.slot][chunk.start : chunk.end] for chunk in chunks])


def sampling_state(settings: Sequence[dict[str, Any]], device: torch.device) -> SamplingState:
    """One slot per entry. Whatever an entry leaves out filters nothing."""

    def column(name: str, default: float, dtype: torch.dtype) -> Tensor:
        return torch.tensor([entry.get(name, default) for entry in settings], dtype=dtype, device=device)

    return SamplingState(
        temperature=column("temperature", 1.0, torch.float32),
        top_k=column("top_k", 0, torch.int32),
        top_p=column("top_p", 1.0, torch.float32),
        min_p=column("min_p", 0.0, torch.float32),
        seed=column("seed", 0, torch.int64),
    )
