"""The CPU back end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from radixserve.kernels.cpu import matmul, norm, pages, rounding, sampling
from radixserve.kernels.cpu.functions import round_up
from radixserve.kernels.cpu.packing import PackedMatrix, Packer
from radixserve.kernels.cpu.stack import CpuStack, PackedLayer, attend_alone, pack_layer
from radixserve.kernels.cpu.team import Team, shared_team
from radixserve.kernels.cpu.tensors import Workspace, address, rows_of
from radixserve.kernels.cpu.tiles import Rows
from radixserve.kernels.cpu.vector import LANES
from radixserve.kernels.interface import (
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


class CpuBackend:
    """`Backend[PackedMatrix, PackedLayer]` in Numba, on every usable core unless given a team."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, team: Team | None = None) -> None:
        # torch's threads spin for milliseconds after each operation, on the cores that the kernels need.
        torch.set_num_threads(1)
        self._team = team or shared_team()
        self._packer = Packer(self._team.crew.size)
        self._workspace = Workspace()
        self._sample = sampling.sample.address()  # compiled now, and not on the first request

    def pack_matrix(self, weight: Tensor, quantization: Quantization | None = None) -> PackedMatrix:
        return self._packer.stacked([weight], quantization)

    def pack_layer(self, weights: LayerWeights, quantization: Quantization | None = None) -> PackedLayer:
        return pack_layer(self._packer, weights, quantization)

    def stack(self, layers: Sequence[PackedLayer], caches: Sequence[LayerCache]) -> LayerStack:
        return CpuStack(self._team, self._workspace, layers, caches)

    def embed(self, token_ids: Tensor, table: PackedMatrix) -> Tensor:
        weights, ids = table.weights, token_ids.tolist()
        if ids and not 0 <= min(ids) <= max(ids) < weights.outputs:
            raise IndexError(
                f"token ids must be from 0 to {weights.outputs - 1}, not {min(ids)} to {max(ids)}"
            )
        result = torch.empty(len(ids), weights.inputs, dtype=torch.float32)
        job = matmul.Lookup(address(token_ids, torch.int32), weights, result.data_ptr())
        self._team.run(matmul.look_up.address(table.element), job, len(ids))
        return result

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        x, weights = x.contiguous(), matrix.weights
        result = x.new_empty(*x.shape[:-1], weights.outputs)
        source, target = rows_of(x, weights.inputs), Rows(result.data_ptr(), weights.outputs)
        num_rows = x.numel() // weights.inputs
        if weights.round_kernel:
            stride = rounding.rounded_floats(weights.inputs)
            rounded = Rows(self._workspace.reserve(num_rows * stride)[0], stride)
            rounding_job = rounding.Rounding(source, num_rows, weights.inputs, rounded)
            self._team.run(weights.round_kernel, rounding_job, rounding.count_tasks(rounding_job))
            source = rounded
        job = matmul.Multiplication(source, num_rows, weights, target, matmul.ASSIGN)
        self._team.run(matmul.multiply.address(), job, matmul.count_tasks(job))
        return result

    def logits(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        return self.linear(x, matrix)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, size = x.contiguous(), weight.numel()
        result = torch.empty_like(x)
        source, target = rows_of(x, size), Rows(result.data_ptr(), size)
        job = norm.Normalization(
            source, x.numel() // size, size, address(weight, torch.float32), eps, target, matmul.ASSIGN
        )
        self._team.run(norm.normalize.address(), job, norm.count_tasks(job))
        return result

    def page_bytes(self, spec: PoolSpec) -> int:
        return pages.page_bytes(spec)

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch) -> Tensor:
        return attend_alone(self._team, self._workspace, qkv, spec, cache, batch)

    def copy_pages(self, pool: KVPool, sources: Tensor, targets: Tensor) -> None:
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            pool.pages[target] = pool.pages[source]

    def move_tokens(self, pool: KVPool, slots: Tensor, sources: Tensor, targets: Tensor) -> None:
        move_between(pages.token_views(pool), pool, slots, sources, targets)

    def sample(self, logits: Tensor, state: SamplingState, slots: Tensor, positions: Tensor) -> Tensor:
        logits = logits.contiguous()
        num_rows, vocabulary = logits.shape
        result = torch.empty(num_rows, dtype=torch.int32)
        padded = round_up(vocabulary, LANES)
        (scratch,) = self._workspace.reserve(self._team.crew.size * padded)
        job = sampling.Sampling(
            rows_of(logits, vocabulary),
            vocabulary,
            address(state.temperature, torch.float32),
            address(state.top_k, torch.int32),
            address(state.top_p, torch.float32),
            address(state.min_p, torch.float32),
            address(state.seed, torch.int64),
            address(slots, torch.int32),
            address(positions, torch.int32),
            result.data_ptr(),
            Rows(scratch, padded),
        )
        self._team.run(self._sample, job, num_rows)
        return result
