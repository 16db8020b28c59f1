"""The Triton back end. With TRITON_INTERPRET=1 it also runs, slowly, on the CPU."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from radixserve.kernels.experts import Experts
from radixserve.kernels.interface import (
    AttentionSpec,
    Batch,
    Fusable,
    HeadNorms,
    KVPool,
    LayerCache,
    LayerStack,
    Norm,
    PoolSpec,
    Precision,
    Projection,
    Quantization,
    SamplingState,
)
from radixserve.kernels.moves import move_between
from radixserve.kernels.triton import attention, decode, experts, matrices, pages, sampling
from radixserve.kernels.triton.experts import PackedExperts
from radixserve.kernels.triton.matrices import PackedMatrix
from radixserve.kernels.triton.rowwise import add_and_norm, gated_activation


def _dense(x: Tensor) -> Tensor:
    """Contiguous and aligned: another alignment compiles another kernel, which may sum in another order."""
    if x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


class TritonBackend:
    def __init__(self, device: torch.device, dtype: torch.dtype, deterministic: bool) -> None:
        self.multiprocessors = 1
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
            self.multiprocessors = properties.multi_processor_count
        self.device = device
        self.dtype = dtype
        self.precision = cast(Precision, str(dtype).removeprefix("torch."))
        self.deterministic = deterministic
        # Layers share their RoPE table. The original is kept so that its id stays its own.
        self._rope_tables: dict[int, tuple[Tensor, Tensor]] = {}

    def pack_matrix(
        self, weight: Projection | Tensor, quantization: Quantization | None = None
    ) -> PackedMatrix:
        return matrices.pack(Projection.of(weight), quantization, self.device, self.dtype)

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

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        with self._on_device():
            if self.deterministic or matrix.shape.bits:
                product = matrices.product(_dense(x), matrix, self.dtype, self.deterministic)
            else:
                product = torch.nn.functional.linear(_dense(x), matrix.values, matrix.bias)
            return gated_activation(product, matrix.gate) if matrix.gate else product

    def logits(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        # Our own product, which hands over its float32 sums unrounded.
        with self._on_device():
            return matrices.product(_dense(x), matrix, torch.float32, self.deterministic)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        with self._on_device():
            return add_and_norm(_dense(x), None, 1.0, None, norm)[1]

    def page_bytes(self, spec: PoolSpec) -> int:
        return pages.page_bytes(spec)

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch) -> Tensor:
        return self.fuse(lambda ops, x, _: ops.attend(x, spec, cache, None))(qkv, batch)

    def copy_pages(self, pool: KVPool, sources: Tensor, targets: Tensor) -> None:
        with self._on_device():
            pages.copy_pages(pool, sources.contiguous(), targets.contiguous())

    def move_tokens(self, pool: KVPool, slots: Tensor, sources: Tensor, targets: Tensor) -> None:
        move_between(pages.token_views(pool), pool, slots, sources, targets)

    def sample(self, logits: Tensor, state: SamplingState, slots: Tensor, positions: Tensor) -> Tensor:
        with self._on_device():
            return sampling.sample(_dense(logits), state, slots.contiguous(), positions.contiguous())

    def _on_device(self) -> torch.cuda.device:
        """Triton launches on the thread's current device, wherever the tensors are."""
        return torch.cuda.device(self.device if self.device.type == "cuda" else -1)

    def rope_table(self, spec: AttentionSpec) -> Tensor | None:
        if spec.rope is None:
            return None
        if id(spec.rope) not in self._rope_tables:
            self._rope_tables[id(spec.rope)] = spec.rope, _dense(spec.rope.to(self.device))
        return self._rope_tables[id(spec.rope)][1]


class _Operations:
    """Each launches at once. It is a CUDA graph that joins them."""

    def __init__(self, backend: TritonBackend, batch: Batch, rows: Tensor | None) -> None:
        self._backend, self._batch, self._rows = backend, batch, rows
        self._selected: Tensor | None = None  # the rows, once they apply

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        return self._backend.linear(x, matrix)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._backend.rms_norm(x, norm)

    add = staticmethod(torch.add)
    add_and_norm = staticmethod(add_and_norm)

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: LayerCache, norms: HeadNorms | None) -> Tensor:
        backend, batch, rows, kv = self._backend, self._batch, self._selected, pages.layer_pages(cache, spec)
        queries = pages.rope_and_store(qkv, kv, batch, backend.rope_table(spec), norms)
        if rows is not None and not len(rows):
            return queries[:0]
        output = torch.empty_like(queries)
        # Splits depend on the batch, so deterministic mode decodes as it prefills.
        num_decoded = 0 if backend.deterministic else batch.num_generation
        if num_decoded:
            decode.decode(queries, output, kv, batch, backend.multiprocessors)
        if num_decoded < len(batch.kv_lens):
            attention.attend(queries, output, kv, batch, num_decoded, backend.deterministic)
        return output if rows is None else output.index_select(0, rows)

    def experts(
        self, x: Tensor, packed: PackedExperts, shared: Tensor | None, routed_by: Tensor | None = None
    ) -> Tensor:
        num_real = self._batch.query_starts[-1:] if self._selected is None else None
        return experts.mix(x, packed, shared, num_real, self._backend.deterministic, routed_by)

    def select(self, x: Tensor) -> Tensor:
        self._selected = self._rows
        return x if self._rows is None else x.index_select(0, self._rows)

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return function(x)
