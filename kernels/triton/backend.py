"""The Triton back end. With TRITON_INTERPRET=1 it also runs, slowly, on the CPU."""

from collections.abc import Callable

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
    """A `Backend` that is its own `Operations`: each launches at once, and a CUDA graph does the fusing."""

    def __init__(self, device: torch.device, dtype: torch.dtype, deterministic: bool) -> None:
        self._multiprocessors = 1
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
            self._multiprocessors = properties.multi_processor_count
        self.device = device
        self.dtype = dtype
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
                result: Tensor = function(self, _dense(hidden), batch, rows, normed)
            return result

        return run

    def embed(self, token_ids: Tensor, table: PackedMatrix) -> Tensor:
        with self._on_device():
            return matrices.embed(token_ids.contiguous(), table, self.dtype)

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        with self._on_device():
            if self.deterministic or matrix.bits:
                product = matrices.product(_dense(x), matrix, self.dtype, self.deterministic)
            else:
                product = torch.nn.functional.linear(_dense(x), matrix.values, matrix.bias)
            return gated_activation(product, matrix.gate) if matrix.gate else product

    def logits(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        # Our own product, which hands over its float32 sums unrounded.
        with self._on_device():
            return matrices.product(_dense(x), matrix, torch.float32, self.deterministic)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        with self._on_device():
            return add_and_norm(_dense(x), None, 1.0, None, Norm(_dense(weight.to(self.device)), eps))[1]

    add_and_norm = staticmethod(add_and_norm)

    def experts(self, x: Tensor, packed: PackedExperts, shared: Tensor | None, batch: Batch | None) -> Tensor:
        return experts.mix(_dense(x), packed, shared, batch, self.deterministic)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return function(x)

    def page_bytes(self, spec: PoolSpec) -> int:
        return pages.page_bytes(spec)

    def attend(
        self,
        qkv: Tensor,
        spec: AttentionSpec,
        cache: LayerCache,
        batch: Batch,
        norms: HeadNorms | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        with self._on_device():
            kv = pages.layer_pages(cache, spec)
            queries = pages.rope_and_store(_dense(qkv), kv, batch, self._rope(spec), norms)
            if rows is not None and not len(rows):
                return queries[:0]
            output = torch.empty_like(queries)
            # Splits depend on the batch, so deterministic mode decodes as it prefills.
            num_decoded = 0 if self.deterministic else batch.num_generation
            if num_decoded:
                decode.decode(queries, output, kv, batch, self._multiprocessors)
            if num_decoded < len(batch.kv_lens):
                attention.attend(queries, output, kv, batch, num_decoded, self.deterministic)
            return output if rows is None else output.index_select(0, rows)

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

    def _rope(self, spec: AttentionSpec) -> Tensor | None:
        if spec.rope is None:
            return None
        if id(spec.rope) not in self._rope_tables:
            self._rope_tables[id(spec.rope)] = spec.rope, _dense(spec.rope.to(self.device))
        return self._rope_tables[id(spec.rope)][1]
