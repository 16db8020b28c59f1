"""The Triton back end. With TRITON_INTERPRET=1 it also runs, slowly, on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from radixserve.kernels.interface import (
    Activation,
    AttentionSpec,
    Batch,
    KVPool,
    LayerCache,
    LayerStack,
    LayerWeights,
    PoolSpec,
    Quantization,
    SamplingState,
)
from radixserve.kernels.moves import move_between
from radixserve.kernels.triton import attention, decode, matrices, pages, sampling
from radixserve.kernels.triton.matrices import PackedMatrix
from radixserve.kernels.triton.pages import LayerPages
from radixserve.kernels.triton.rowwise import add_and_norm, gated_activation


@dataclass(frozen=True)
class PackedLayer:
    attention: AttentionSpec
    activation: Activation
    norm_eps: float
    qkv: PackedMatrix
    output: PackedMatrix
    gate_up: PackedMatrix
    down: PackedMatrix
    attention_norm: Tensor | None
    mlp_norm: Tensor | None
    qkv_bias: Tensor | None
    output_bias: Tensor | None
    query_norm: Tensor | None
    key_norm: Tensor | None
    attention_output_norm: Tensor | None
    mlp_output_norm: Tensor | None


def _dense(x: Tensor) -> Tensor:
    """Contiguous and aligned: another alignment compiles another kernel, which may sum in another order."""
    if x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


class TritonBackend:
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

    def pack_matrix(self, weight: Tensor, quantization: Quantization | None = None) -> PackedMatrix:
        return matrices.pack(weight, quantization, self.device, self.dtype)

    def pack_layer(self, weights: LayerWeights, quantization: Quantization | None = None) -> PackedLayer:
        def vector(values: Tensor | None) -> Tensor | None:
            return None if values is None else _dense(values.to(self.device, torch.float32, copy=True))

        return PackedLayer(
            attention=weights.attention,
            activation=weights.activation,
            norm_eps=float(weights.norm_eps),
            qkv=self.pack_matrix(torch.cat([weights.query, weights.key, weights.value]), quantization),
            output=self.pack_matrix(weights.output, quantization),
            gate_up=self.pack_matrix(torch.cat([weights.gate, weights.up]), quantization),
            down=self.pack_matrix(weights.down, quantization),
            attention_norm=vector(weights.attention_norm),
            mlp_norm=vector(weights.mlp_norm),
            qkv_bias=vector(weights.qkv_bias),
            output_bias=vector(weights.output_bias),
            query_norm=vector(weights.query_norm),
            key_norm=vector(weights.key_norm),
            attention_output_norm=vector(weights.attention_output_norm),
            mlp_output_norm=vector(weights.mlp_output_norm),
        )

    def stack(self, layers: Sequence[PackedLayer], caches: Sequence[LayerCache]) -> LayerStack:
        bound = [
            (layer, pages.layer_pages(cache, layer.attention), self._rope(layer.attention))
            for layer, cache in zip(layers, caches, strict=True)
        ]
        return partial(self._run_layers, bound)

    def embed(self, token_ids: Tensor, table: PackedMatrix) -> Tensor:
        with self._on_device():
            return matrices.embed(token_ids.contiguous(), table, self.dtype)

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        with self._on_device():
            return self._linear(_dense(x), matrix)

    def logits(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        # Our own product, which hands over its float32 sums unrounded.
        with self._on_device():
            return matrices.product(_dense(x), matrix, torch.float32, self.deterministic)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        with self._on_device():
            return add_and_norm(_dense(x), _dense(weight.to(self.device)), float(eps))[1]

    def page_bytes(self, spec: PoolSpec) -> int:
        return pages.page_bytes(spec)

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch) -> Tensor:
        kv = pages.layer_pages(cache, spec)
        with self._on_device():
            return self._attend(pages.rope_and_store(_dense(qkv), kv, batch, self._rope(spec)), kv, batch)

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

    def _linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        if self.deterministic or matrix.bits:
            return matrices.product(x, matrix, self.dtype, self.deterministic)
        return torch.nn.functional.linear(x, matrix.values)

    def _attend(self, queries: Tensor, kv: LayerPages, batch: Batch) -> Tensor:
        output = torch.empty_like(queries)
        # Splits depend on the batch, so deterministic mode decodes as it prefills.
        num_decoded = 0 if self.deterministic else batch.num_generation
        if num_decoded:
            decode.decode(queries, output, kv, batch, self._multiprocessors)
        if num_decoded < len(batch.kv_lens):
            attention.attend(queries, output, kv, batch, num_decoded, self.deterministic)
        return output

    def _run_layers(
        self,
        bound: Sequence[tuple[PackedLayer, LayerPages, Tensor | None]],
        hidden: Tensor,
        batch: Batch,
        rows: Tensor | None = None,
    ) -> Tensor:
        with self._on_device():
            first = bound[0][0]
            hidden, normed = add_and_norm(_dense(hidden), first.attention_norm, first.norm_eps)
            for following, (layer, kv, rope) in enumerate(bound, 1):
                last, eps = following == len(bound), layer.norm_eps
                qkv = self._linear(normed, layer.qkv)
                queries = pages.rope_and_store(
                    qkv, kv, batch, rope, layer.qkv_bias, layer.query_norm, layer.key_norm, eps
                )
                attended = self._attend(queries, kv, batch)
                if last and rows is not None:
                    hidden, attended = hidden.index_select(0, rows), attended.index_select(0, rows)

                update = self._linear(attended, layer.output)
                hidden, normed = add_and_norm(
                    hidden, layer.mlp_norm, eps, update, layer.output_bias, layer.attention_output_norm
                )
                gated = gated_activation(self._linear(normed, layer.gate_up), layer.activation)
                update = self._linear(gated, layer.down)
                next_norm = None if last else bound[following][0].attention_norm
                hidden, normed = add_and_norm(hidden, next_norm, eps, update, None, layer.mlp_output_norm)
            return hidden
