"""The Triton back end. With TRITON_INTERPRET=1 it also runs, slowly, on the CPU."""

from collections.abc import Callable
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from radixserve.kernels import states
from radixserve.kernels.experts import Experts
from radixserve.kernels.formats.projections import split_by_format
from radixserve.kernels.interface import (
    Activation,
    Adapted,
    AttentionSpec,
    Batch,
    EditedRows,
    Fusable,
    HeadNorms,
    KVPool,
    LayerCache,
    LayerStack,
    LogitEdits,
    Matrix,
    Norm,
    PoolSpec,
    Precision,
    Projection,
    Quantization,
    Recurrence,
    SamplingState,
    StatePool,
    StatePoolSpec,
)
from radixserve.kernels.moves import move_between
from radixserve.kernels.triton import (
    attention,
    experts,
    logit_edits,
    matrices,
    pages,
    recurrent,
    rowwise,
    sampling,
    split_attention,
)
from radixserve.kernels.triton.dependent_launch import finish_tables
from radixserve.kernels.triton.experts import PackedExperts
from radixserve.kernels.triton.heads import rope_and_store
from radixserve.kernels.triton.low_rank import AdapterSlots
from radixserve.kernels.triton.matrices import PackedMatrix
from radixserve.kernels.triton.pages import LayerPages
from radixserve.kernels.triton.product_tiles import outruns_cublas
from radixserve.kernels.triton.products import head_product, product
from radixserve.kernels.triton.rowwise import add_and_norm, gated_activation
from radixserve.kernels.triton.tiles import Gpu, attention_tile


def _dense(x: Tensor) -> Tensor:
    """Contiguous and aligned: another alignment compiles another kernel, which may sum in another order."""
    if x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


class TritonBackend:
    def __init__(self, device: torch.device, dtype: torch.dtype, deterministic: bool) -> None:
        self.gpu = Gpu()
        if device.type == "cuda":
            device = torch.device(
                "cuda", torch.cuda.current_device() if device.index is None else device.index
            )
            properties = torch.cuda.get_device_properties(device)
            if properties.major < 8:
                raise ValueError(
                    f"{properties.name} has compute capability {properties.major}.{properties.minor}, "
                    "and the GPU kernels need 8.0 or later"
                )
            self.gpu = Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)
        self.device = device
        self.dtype = dtype
        self.precision = cast(Precision, str(dtype).removeprefix("torch."))
        self.deterministic = deterministic
        # Layers share their RoPE table. The original is kept so that its id stays its own.
        self._rope_tables: dict[int, tuple[Tensor, Tensor]] = {}

    def pack_matrix(self, weight: Projection | Tensor, quantization: Quantization | None = None) -> Matrix:
        """A tuple, if the parts differ in format."""
        runs = split_by_format(Projection.of(weight))
        packed = [matrices.pack(each, quantization, self.device, self.dtype) for each in runs]
        return tuple(packed) if len(packed) > 1 else packed[0]

    def adapter_slots(self, matrix: Matrix, modules: Tensor, count: int, max_rank: int) -> AdapterSlots:
        inputs = (matrix[0] if isinstance(matrix, tuple) else matrix).shape.inputs
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        with self._on_device():
            return AdapterSlots(inputs, modules, count, max_rank, like)

    def pack_heads(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype, copy=True).contiguous()

    def pack_experts(self, stored: Experts, quantization: Quantization | None = None) -> PackedExperts:
        return experts.pack(stored, quantization, self.device, self.dtype)

    def fuse(self, function: Fusable) -> LayerStack:
        def run(
            hidden: Tensor, batch: Batch, rows: Tensor | None = None, normed: Tensor | None = None
        ) -> Tensor:
            with self._on_device():
                result: Tensor = function(_Operations(self, batch, rows), _dense(hidden), normed)
            return result

        return run

    def embed(self, token_ids: Tensor, table: PackedMatrix) -> Tensor:
        with self._on_device():
            return matrices.embed(token_ids.contiguous(), table, self.dtype)

    def linear(self, x: Tensor, matrix: Matrix, adapters: Tensor | None = None) -> Tensor:
        """With `adapters`, the matrix is `Adapted`."""
        x, packed = _dense(x), matrix.matrix if isinstance(matrix, Adapted) else matrix
        with self._on_device():
            if isinstance(packed, tuple):
                result, gate = torch.cat([self._product(x, each) for each in packed], 1), None
            elif packed is matrix:  # one that may have adapters runs the same kernels with or without them
                return self._product(x, packed, packed.gate)
            else:
                result, gate = self._product(x, packed), packed.gate
            if adapters is not None and len(x):
                matrix.slots.add_to(result, x, adapters)
            return gated_activation(result, gate) if gate else result

    def _product(self, x: Tensor, matrix: PackedMatrix, gate: Activation | None = None) -> Tensor:
        if self.deterministic or matrix.scales is not None or outruns_cublas(self.gpu, len(x), self.dtype):
            return product(x, matrix, self.dtype, self.gpu, self.deterministic, gate)
        result = torch.nn.functional.linear(x, matrix.values, matrix.bias)
        return gated_activation(result, gate) if gate else result

    def logits(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        # Our own product, which hands over its float32 sums unrounded.
        with self._on_device():
            return product(_dense(x), matrix, torch.float32, self.gpu, self.deterministic)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        with self._on_device():
            return add_and_norm(_dense(x), None, 1.0, None, norm)[1]

    def page_bytes(self, spec: PoolSpec | StatePoolSpec) -> int:
        return pages.page_bytes(spec) if isinstance(spec, PoolSpec) else recurrent.page_bytes(spec)

    draft_bytes = staticmethod(states.draft_bytes)

    def accept_drafts(self, pool: StatePool, pages: Tensor, rows: Tensor) -> None:
        with self._on_device():
            recurrent.accept_drafts(pool, pages, rows)

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch) -> Tensor:
        return self.fuse(lambda ops, x, _: ops.attend(x, spec, cache, None))(qkv, batch)

    def copy_pages(self, pool: KVPool | StatePool, sources: Tensor, targets: Tensor) -> None:
        with self._on_device():
            pages.copy_pages(pool, sources.contiguous(), targets.contiguous())

    def move_tokens(self, pool: KVPool, slots: Tensor, sources: Tensor, targets: Tensor) -> None:
        move_between(pages.token_views(pool), pool, slots, sources, targets)

    def edit_logits(self, logits: Tensor, edits: LogitEdits, rows: EditedRows) -> None:
        with self._on_device():
            logit_edits.edit_logits(logits, edits, rows)

    def sample(self, logits: Tensor, state: SamplingState, slots: Tensor, positions: Tensor) -> Tensor:
        with self._on_device():
            return sampling.sample(_dense(logits), state, slots.contiguous(), positions.contiguous())

    def _on_device(self) -> torch.cuda.device:
        """Triton launches on the thread's current device, wherever the tensors are."""
        return torch.cuda.device(self.device if self.device.type == "cuda" else -1)

    def rope_table(self, table: Tensor | None) -> Tensor | None:
        if table is None:
            return None
        if id(table) not in self._rope_tables:
            self._rope_tables[id(table)] = table, _dense(table.to(self.device))
        return self._rope_tables[id(table)][1]


class _Operations:
    """Each launches at once. It is a CUDA graph that joins them."""

    def __init__(self, backend: TritonBackend, batch: Batch, rows: Tensor | None) -> None:
        self._backend, self._batch, self._rows = backend, batch, rows
        self._selected: Tensor | None = None  # the rows, once they apply
        self._selection: Tensor | None = None  # what `select` gave
        self._adapters = batch.adapters  # of the rows that products are now given
        self._bundles: dict[tuple[int, pages.HeadShape, bool], split_attention.Bundles] = {}

    @cached_property
    def _sequences(self) -> Tensor:
        """The index of each token's sequence. Padding belongs to the one after the last."""
        starts = self._batch.query_starts
        tokens = torch.arange(len(self._batch.positions), dtype=torch.int32, device=starts.device)
        sequences = torch.searchsorted(starts[1:], tokens, right=True, out_int32=True)
        finish_tables()
        return sequences

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        self._follow_selection(x)
        return self._backend.linear(x, matrix, self._adapters if isinstance(matrix, Adapted) else None)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        self._follow_selection(x)
        return self._backend.normalize(x, norm)

    def _follow_selection(self, x: Tensor | None) -> None:
        """The last mixer's inputs still have every token, though `select` comes before it."""
        if x is self._selection and self._selected is not None and self._batch.adapters is not None:
            self._adapters = self._batch.adapters.index_select(0, self._selected)

    normalize_hidden = normalize
    add = staticmethod(torch.add)
    add_and_norm = staticmethod(add_and_norm)
    gate = staticmethod(rowwise.gate)

    def norm_groups(self, x: Tensor, norm: Norm, size: int) -> Tensor:
        return rowwise.norm_groups(_dense(x), norm, size)

    def linear_heads(self, x: Tensor, matrices: Tensor) -> Tensor:
        return head_product(_dense(x), matrices, self._backend.gpu, self._backend.deterministic)

    def join(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, second], 1)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop]

    def attend(
        self,
        qkv: Tensor,
        spec: AttentionSpec,
        cache: LayerCache,
        norms: HeadNorms | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows, kv = self._selected, pages.layer_pages(cache, spec)
        rope, axes = map(self._backend.rope_table, (spec.rope, spec.rope_axes))
        queries = rope_and_store(qkv, spec, kv, self._batch, self._sequences, rope, axes, norms)
        output = qkv.new_empty(len(qkv), spec.num_heads * spec.value_dim)
        self._follow_selection(self._selection)
        if rows is not None and not len(rows):
            return output[:0]
        self._attend(queries, output, sinks, kv)
        if spec.gated:
            output = rowwise.gate(output, qkv[:, -output.shape[1] :], "sigmoid")
        return output if rows is None else output.index_select(0, rows)

    def _attend(self, queries: Tensor, output: Tensor, sinks: Tensor | None, kv: LayerPages) -> None:
        batch, gpu, deterministic = self._batch, self._backend.gpu, self._backend.deterministic
        split = split_attention.choose_split(batch, kv.shape, gpu.multiprocessors, deterministic)
        types = queries.dtype, kv.elements.dtype
        if split.num_tokens:
            only_decodes = split.num_sequences == batch.num_generation and not deterministic
            tile = attention_tile(gpu, kv.shape.padded_dim, *types, "token" if only_decodes else "some")
            if (key := (id(kv.block_tables), kv.shape, kv.bidirectional)) not in self._bundles:
                self._bundles[key] = split_attention.bundle(kv, batch, self._sequences, split, tile)
            split_attention.attend(
                *(queries, output, sinks, kv, batch, self._sequences, split, self._bundles[key], tile),
                *(gpu.multiprocessors, deterministic),
            )
        if split.num_sequences < len(batch.kv_lens):
            tile = attention_tile(gpu, kv.shape.padded_dim, *types, "some" if deterministic else "many")
            attention.attend(queries, output, sinks, kv, batch, split.num_sequences, tile, deterministic)

    def recur(self, x: Tensor, recurrence: Recurrence, cache: LayerCache) -> Tensor:
        return recurrent.recur(x, recurrence, cache, self._batch, self._sequences)

    def experts(
        self, x: Tensor, packed: PackedExperts, shared: Tensor | None, routed_by: Tensor | None = None
    ) -> Tensor:
        num_real = self._batch.query_starts[-1:] if self._selected is None else None
        return experts.mix(
            x, packed, shared, num_real, self._backend.gpu, self._backend.deterministic, routed_by
        )

    def select(self, x: Tensor) -> Tensor:
        self._selected = self._rows
        self._selection = x if self._rows is None else x.index_select(0, self._rows)
        return self._selection

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return function(x)
