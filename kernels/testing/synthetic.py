"""Made-up weights, pools and batches, on which a back end can be compared with the reference."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from radixserve.kernels.blocks import Attention, GatedMLP, Layer, Residual
from radixserve.kernels.formats.codes import CodeFormat, Codes
from radixserve.kernels.formats.rows import Quantized
from radixserve.kernels.interface import (
    PLAIN_ACTIVATIONS,
    Activation,
    AttentionSpec,
    Backend,
    Batch,
    HeadNorms,
    KVPool,
    Norm,
    PoolSpec,
    Projection,
    SamplingState,
)

OPTIONAL_PARTS = ("qkv_bias", "output_bias", "head_norms", "mixer_output_norm", "mlp_output_norm", "scale")


class Chunk(NamedTuple):
    """Tokens `start` to `end` - 1 of the sequence in a slot."""

    slot: int
    start: int
    end: int


def indices(values: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def random_matrix(outputs: int, inputs: int, generator: torch.Generator) -> Tensor:
    """It keeps activations near 1."""
    return torch.randn(outputs, inputs, generator=generator).mul(inputs**-0.5).bfloat16()


def random_mlp(hidden_size: int, width: int, generator: torch.Generator, activation: Activation) -> GatedMLP:
    count = 1 if activation in PLAIN_ACTIVATIONS else 2
    gate_up = random_matrix(count * width, hidden_size, generator).chunk(count)
    return GatedMLP(
        Projection(gate_up, gate=activation), Projection.of(random_matrix(hidden_size, width, generator))
    )


def random_layer(
    spec: AttentionSpec,
    hidden_size: int,
    mlp_size: int,
    generator: torch.Generator,
    activation: Activation = "silu",
    optional_parts: Sequence[str] = (),
) -> Layer:
    def vector(size: int, mean: float = 1.0) -> Tensor:
        return mean + 0.3 * torch.randn(size, generator=generator)

    def optional(name: str, part: Any) -> Any:
        return part if name in optional_parts else None

    sizes = [width for width in spec.qkv_widths if width]
    qkv = random_matrix(sum(sizes), hidden_size, generator).split(sizes)
    output = random_matrix(hidden_size, spec.num_heads * spec.value_dim, generator)
    # The queries' norm keeps scores near 1 whatever the spec's scale, as the tolerances assume.
    head_norms = HeadNorms(
        vector(spec.head_dim) * spec.head_dim**-0.5 / spec.scale, vector(spec.value_dim), 1e-5
    )
    attention = Attention(
        spec,
        Projection(qkv, optional("qkv_bias", vector(sum(sizes), 0.0))),
        Projection((output,), optional("output_bias", vector(hidden_size, 0.0))),
        optional("head_norms", replace(head_norms, query=None) if spec.latent_dim else head_norms),
    )
    mlp, scale = random_mlp(hidden_size, mlp_size, generator, activation), optional("scale", 0.7) or 1.0
    norms = [Norm(vector(hidden_size), 1e-5) for _ in range(4)]
    return Layer(
        Residual(norms[0], attention, optional("mixer_output_norm", norms[1]), scale),
        Residual(norms[2], mlp, optional("mlp_output_norm", norms[3]), scale),
    )


def poisoned_pool(backend: Backend, spec: PoolSpec, num_slots: int, max_tokens: int) -> KVPool:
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


def random_codes(
    form: CodeFormat, outputs: int, inputs: int, generator: torch.Generator | None = None
) -> Quantized:
    """Weights of about 1 / sqrt(inputs)."""
    codes = torch.randint(2**form.bits, (outputs, inputs), dtype=torch.uint8, generator=generator)
    if form.levels == "e4m3":
        codes[codes % 128 == 127] = 0  # which would be NaN
    size = {"e4m3": 100, "iq4": 64, "e2m1": 6}.get(form.levels, 2**form.bits / 2) * inputs**0.5
    size *= 8 ** (len(form.scale) - 1)

    def factor(dtype: str, span: int) -> Tensor:
        shape = outputs, -(-inputs // span)
        values = torch.rand(shape, generator=generator)
        values = 16 * values if "int" in dtype else (values + 0.5) / size
        return values.to(getattr(torch, dtype))

    factors = [factor(*each) for each in form.factors]
    return Quantized.of(codes.shape, form, lambda rows: Codes(codes[rows], [each[rows] for each in factors]))
