"""Describe layers and batches to the compiled code, and keep the memory that they point to alive."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from radixserve.kernels.cpu.attention import Heads, attend, scratch_floats, store_kv
from radixserve.kernels.cpu.functions import round_up
from radixserve.kernels.cpu.layers import (
    Attender,
    AttentionPass,
    Dense,
    Layer,
    StackPass,
    Step,
    Tools,
    run_attention,
    run_stack,
)
from radixserve.kernels.cpu.matmul import GELU_GATED, SILU_GATED, multiply
from radixserve.kernels.cpu.memory import to_bytes
from radixserve.kernels.cpu.norm import normalize
from radixserve.kernels.cpu.packing import Packer
from radixserve.kernels.cpu.pages import describe_cache, page_bytes
from radixserve.kernels.cpu.plan import Query, Sequences
from radixserve.kernels.cpu.rounding import rounded_floats
from radixserve.kernels.cpu.team import Team
from radixserve.kernels.cpu.tensors import Workspace, address, prefer_huge_pages, rows_of
from radixserve.kernels.cpu.tiles import Rows, multiply_strip
from radixserve.kernels.cpu.vector import LANES
from radixserve.kernels.interface import AttentionSpec, Batch, LayerCache, LayerWeights, Quantization

_NO_WINDOW = 2**40
_QUERY_FLOATS = 2 * len(Query._fields)


@dataclass(frozen=True)
class PackedLayer:
    dense: Dense
    heads: Heads
    head_dim: int
    owners: tuple[object, ...]  # of the memory that the structs point to


def pack_layer(packer: Packer, weights: LayerWeights, quantization: Quantization | None) -> PackedLayer:
    qkv = packer.stacked([weights.query, weights.key, weights.value], quantization, weights.qkv_bias)
    output = packer.stacked([weights.output], quantization, weights.output_bias)
    gate_up = packer.gated(weights.gate, weights.up, quantization)
    down = packer.stacked([weights.down], quantization)
    owners: list[object] = [qkv, output, gate_up, down, weights.attention]

    def copied(vector: Tensor | None) -> int:
        if vector is None:
            return 0
        owners.append(copy := vector.to(torch.float32, copy=True).contiguous())
        return copy.data_ptr()

    dense = Dense(
        attention_norm=copied(weights.attention_norm),
        qkv=qkv.weights,
        output=output.weights,
        attention_output_norm=copied(weights.attention_output_norm),
        mlp_norm=copied(weights.mlp_norm),
        gate_up=gate_up.weights,
        activation={"silu": SILU_GATED, "gelu_tanh": GELU_GATED}[weights.activation],
        down=down.weights,
        mlp_output_norm=copied(weights.mlp_output_norm),
        eps=weights.norm_eps,
    )
    heads = _describe_heads(weights.attention)._replace(
        query_norm=copied(weights.query_norm), key_norm=copied(weights.key_norm), eps=weights.norm_eps
    )
    return PackedLayer(dense, heads, weights.attention.head_dim, tuple(owners))


class CpuStack:
    """Layers that run in one call, without the GIL."""

    def __init__(
        self, team: Team, workspace: Workspace, layers: Sequence[PackedLayer], caches: Sequence[LayerCache]
    ) -> None:
        self._team, self._workspace = team, workspace
        self._owners = (tuple(layers), tuple(caches))
        for cache in caches:
            prefer_huge_pages(cache.pool.pages)
        described = [
            Layer(layer.dense, _attender(layer.heads, layer.head_dim, cache))
            for layer, cache in zip(layers, caches, strict=True)
        ]
        self._layers = torch.frombuffer(bytearray().join(map(to_bytes, described)), dtype=torch.uint8)
        self._num_layers = len(layers)
        self._widest_layer = max(range(len(layers)), key=lambda index: layers[index].heads.window)
        self._kernel = run_stack.address()
        self._multiply, self._normalize = multiply.address(), normalize.address()

        denses = [layer.dense for layer in layers]
        self._hidden_size = denses[0].qkv.inputs
        narrow = _stride(self._hidden_size, *(dense.output.inputs for dense in denses))
        wide = _stride(self._hidden_size, *(max(dense.qkv.outputs, dense.down.inputs) for dense in denses))
        self._strides = (_QUERY_FLOATS, narrow, wide, _stride(rounded_floats(max(narrow, wide))))
        self._scratch = max(_scratch_floats(layer.heads, layer.head_dim) for layer in layers)

    def __call__(self, hidden: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        hidden = hidden.contiguous()
        num_rows = -1 if rows is None else rows.numel()
        result = hidden if rows is None else hidden.new_zeros(num_rows, self._hidden_size)
        count = max(hidden.shape[0], num_rows)
        step, (selected, narrow, wide, rounded) = _prepare(
            self._team, self._workspace, batch, count, self._scratch, *self._strides
        )
        job = StackPass(
            step,
            Tools(self._team.crew, self._multiply, self._normalize, rounded),
            self._layers.data_ptr(),
            self._num_layers,
            self._widest_layer,
            rows_of(hidden, self._hidden_size),
            0 if rows is None else address(rows, torch.int32),
            num_rows,
            Rows(result.data_ptr(), self._hidden_size),
            selected.data,
            narrow,
            wide,
        )
        self._team.run(self._kernel, job)
        return result


def attend_alone(
    team: Team, workspace: Workspace, qkv: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch
) -> Tensor:
    qkv = qkv.contiguous()
    heads = _describe_heads(spec)
    result = qkv.new_zeros(qkv.shape[0], spec.num_heads * spec.head_dim)
    step, _ = _prepare(team, workspace, batch, qkv.shape[0], _scratch_floats(heads, spec.head_dim))
    source = rows_of(qkv, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
    job = AttentionPass(
        step, _attender(heads, spec.head_dim, cache), source, rows_of(result, result.shape[1])
    )
    team.run(run_attention.address(), job)
    return result


def _prepare(
    team: Team, workspace: Workspace, batch: Batch, count: int, scratch: int, *strides: int
) -> tuple[Step, list[Rows]]:
    """Describe a batch of at most `count` queries, and reserve that many rows of each of `strides`."""
    if batch.positions.numel() > count:
        raise ValueError(f"the batch has {batch.positions.numel()} tokens, but there are only {count} rows")
    queries, bundle_starts, scratches, *buffers = workspace.reserve(
        count * _QUERY_FLOATS, count + 1, team.crew.size * scratch, *[count * stride for stride in strides]
    )
    tree = batch.tree
    sequences = Sequences(
        batch.kv_lens.numel(),
        address(batch.positions, torch.int32),
        address(batch.query_starts, torch.int32),
        address(batch.kv_lens, torch.int32),
        address(batch.slots, torch.int32),
        address(batch.kv_lens if tree is None else tree.starts, torch.int32),
        0 if tree is None else address(tree.paths, torch.int32),
        0 if tree is None else tree.paths.stride(0),
    )
    step = Step(team.crew, sequences, queries, bundle_starts, Rows(scratches, scratch))
    return step, list(map(Rows, buffers, strides))


def _describe_heads(spec: AttentionSpec) -> Heads:
    if spec.rope is not None and not spec.rope.is_contiguous():
        raise ValueError("the RoPE table must be contiguous")
    return Heads(
        num_heads=spec.num_heads,
        num_kv_heads=spec.num_kv_heads,
        scale=spec.scale,
        soft_cap=spec.soft_cap or 0.0,
        window=spec.window or _NO_WINDOW,
        rope=0 if spec.rope is None else address(spec.rope, torch.float32),
        rotary_dim=0 if spec.rope is None else spec.rope.shape[1],
        query_norm=0,
        key_norm=0,
        eps=0.0,
        strip_kernel=multiply_strip.address("float32"),
    )


def _attender(heads: Heads, head_dim: int, cache: LayerCache) -> Attender:
    spec = cache.pool.spec
    if (spec.num_kv_heads, spec.head_dim) != (heads.num_kv_heads, head_dim):
        raise ValueError(f"{heads.num_kv_heads} KV heads of size {head_dim} don't fit the pool: {spec}")
    if cache.pool.pages.shape[1] != page_bytes(spec):
        raise ValueError(f"pages must have {page_bytes(spec)} bytes, not {cache.pool.pages.shape[1]}")
    return Attender(heads, describe_cache(cache), store_kv.address(spec.dtype), attend.address(spec.dtype))


def _scratch_floats(heads: Heads, head_dim: int) -> int:
    return scratch_floats(heads.num_heads // heads.num_kv_heads, head_dim)


def _stride(*sizes: int) -> int:
    """An odd number of cache lines, so that the rows of a tile fall in different sets of the cache."""
    return round_up(max(sizes), 2 * LANES) + LANES
