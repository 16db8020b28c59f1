"""The CPU back end."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from radixserve.kernels.cpu import (
    logit_edits,
    matmul,
    norms,
    pages,
    recurrent,
    rounding,
    sampling,
    screening,
    states,
)
from radixserve.kernels.cpu.adapter_slots import AdapterSlots
from radixserve.kernels.cpu.capture import Result, capture, compile_replay
from radixserve.kernels.cpu.experts import PackedExperts
from radixserve.kernels.cpu.functions import round_up
from radixserve.kernels.cpu.head_products import PackedHeads
from radixserve.kernels.cpu.packing import PackedMatrix, Packer, products_of
from radixserve.kernels.cpu.recorder import Form, Program, describe_batch
from radixserve.kernels.cpu.tensors import Workspace, address, prefer_huge_pages, rows_of
from radixserve.kernels.cpu.threads import ThreadPool, shared_pool
from radixserve.kernels.cpu.tiles import Rows
from radixserve.kernels.cpu.vector import LANES
from radixserve.kernels.experts import Experts
from radixserve.kernels.formats.projections import split_by_format
from radixserve.kernels.interface import (
    AttentionSpec,
    Batch,
    EditedRows,
    Fusable,
    GreedyLogits,
    KVPool,
    LayerCache,
    LayerStack,
    LogitEdits,
    Matrix,
    Norm,
    Operations,
    PoolSpec,
    Precision,
    Projection,
    Quantization,
    SamplingState,
    StatePool,
    StatePoolSpec,
    Value,
)
from radixserve.kernels.moves import move_between
from radixserve.kernels.states import accepted_as_text, draft_bytes


class CpuBackend:
    """A `Backend` in Numba, on every usable core unless given a pool of threads."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, pool: ThreadPool | None = None, precision: Precision = "float32") -> None:
        # torch's threads spin for milliseconds after each operation, on the cores that the kernels need.
        torch.set_num_threads(1)
        self.precision = precision
        self._pool = pool or shared_pool()
        self._packer = Packer(self._pool.threads.size, precision)
        self._exact_packer = Packer(self._pool.threads.size, "float32")
        self._workspace = Workspace()
        # Compiled now, and not on the first request.
        self._sample, self._edit = sampling.sample.address(), logit_edits.edit.address()
        compile_replay()

    def pack_matrix(self, weight: Projection | Tensor, quantization: Quantization | None = None) -> Matrix:
        # Tables and output heads come bare. They seldom take many rows, and their errors reach the logits.
        is_layer, projections = isinstance(weight, Projection), split_by_format(Projection.of(weight))
        packed = [self._packer.pack(each, quantization, for_winograd=is_layer) for each in projections]
        return tuple(packed) if len(packed) > 1 else packed[0]

    def adapter_slots(self, matrix: Matrix, modules: Tensor, count: int, max_rank: int) -> AdapterSlots:
        return AdapterSlots(products_of(matrix), modules, count, max_rank)

    def pack_heads(self, weight: Tensor) -> PackedHeads:
        return PackedHeads(self._exact_packer, weight)

    def pack_experts(self, stored: Experts, quantization: Quantization | None = None) -> PackedExperts:
        return PackedExperts(self._packer, stored, quantization)

    def fuse(self, function: Fusable) -> LayerStack:
        @functools.cache
        def record(form: Form) -> Program:
            program = Program(self._pool, self._workspace, function, form, self.precision)
            for each in program.recorded.caches:
                prefer_huge_pages(each.pool.pages)
            return program

        def run(
            hidden: Tensor, batch: Batch, rows: Tensor | None = None, normed: Tensor | None = None
        ) -> Tensor:
            form = Form(hidden.shape[1], rows is not None, 0 if normed is None else normed.shape[1])
            return record(form).run(hidden, batch, rows, normed)

        return run

    def capture(self, function: Callable[[], Result]) -> Callable[[], Result]:
        return capture(self._pool, self._workspace, function)

    def embed(self, token_ids: Tensor, table: PackedMatrix) -> Tensor:
        weights, ids = table.weights, token_ids.tolist()
        if ids and not 0 <= min(ids) <= max(ids) < weights.outputs:
            raise IndexError(
                f"token ids must be from 0 to {weights.outputs - 1}, not {min(ids)} to {max(ids)}"
            )
        return self._look_up(token_ids, table)

    def _look_up(self, token_ids: Tensor, table: PackedMatrix) -> Tensor:
        result = torch.empty(len(token_ids), table.weights.inputs, dtype=torch.float32)
        job = matmul.Lookup(address(token_ids, torch.int32), table.weights, result.data_ptr())
        self._pool.run(table.look_up_kernel(), job, len(token_ids))
        return result

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, tuple):
            return torch.cat([self.linear(x, each) for each in matrix], -1)
        x = x.contiguous()
        result = x.new_empty(*x.shape[:-1], matrix.weights.outputs)
        job = self._prepare_product(x, matrix, result)
        self._pool.run(matrix.weights.task_kernel, job, matmul.count_tasks(job))
        return result

    def _prepare_product(self, x: Tensor, matrix: PackedMatrix, result: Tensor) -> matmul.Multiplication:
        """Rounds x into the workspace, if the matrix takes it so."""
        weights = matrix.weights
        source, target = rows_of(x, weights.inputs), Rows(result.data_ptr(), weights.outputs)
        num_rows = x.numel() // weights.inputs
        if weights.round_kernel:
            (room,) = self._workspace.reserve(num_rows * rounding.rounded_floats(weights.inputs))
            rounding_job = rounding.Rounding(
                source, num_rows, weights.inputs, room, weights.order, weights.input_scales
            )
            self._pool.run(weights.round_kernel, rounding_job, rounding.count_tasks(rounding_job))
            source = Rows(room, weights.rounded_stride)
        return matmul.Multiplication(source, num_rows, weights, target, matrix.finish)

    def logits(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        return self.linear(x, matrix)

    def make_greedy_logits(self, head: PackedMatrix) -> GreedyLogits | None:
        if not screening.can_screen(head):
            return None
        screen = screening.Screen(head, self._exact_packer, self._look_up)
        compute = functools.partial(self._screened_logits, screen)
        compute(torch.ones(1, head.weights.inputs))  # compiles its kernels
        return GreedyLogits(compute, screening.max_rows(head))

    def _screened_logits(self, screen: screening.Screen, x: Tensor) -> Tensor:
        assert len(x) <= screen.head.weights.block_rows
        x, (num_rows, size), count = x.contiguous(), x.shape, screen.head.weights.outputs
        scaled, logits, limits = torch.empty_like(x), x.new_empty(num_rows, count), x.new_empty(2, num_rows)
        norms, cutoffs = limits[0].data_ptr(), limits[1].data_ptr()
        scaling = screen.describe_scaling(rows_of(x, size), rows_of(scaled, size), norms, cutoffs)
        self._pool.run(screening.scale_row.address(), scaling, num_rows)
        estimates, product = self.linear(scaled, screen.copy), self._prepare_product(x, screen.head, logits)
        job = screening.Screening(
            rows_of(estimates, count), screen.copy_errors.data_ptr(), norms, cutoffs, product
        )
        self._pool.run(screening.compute_best_strips.address(), job)
        self._pool.run(screening.compute_rivals.address(), job, screen.head.weights.num_strips)
        return logits

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        x, size, weight = x.contiguous(), norm.weight.numel(), address(norm.weight, torch.float32)
        result = torch.empty_like(x)
        source, target = rows_of(x, size), Rows(result.data_ptr(), size)
        job = norms.Normalization(source, x.numel() // size, size, weight, norm.eps, target, matmul.ASSIGN)
        job = job._replace(bias=address(norm.bias, torch.float32))
        self._pool.run(norms.normalize.address(), job, norms.count_tasks(job))
        return result

    def page_bytes(self, spec: PoolSpec | StatePoolSpec) -> int:
        return pages.page_bytes(spec) if isinstance(spec, PoolSpec) else states.page_bytes(spec)

    draft_bytes = staticmethod(draft_bytes)

    def accept_drafts(self, pool: StatePool, pages: Tensor, rows: Tensor) -> None:
        drafts, pool, batch = accepted_as_text(pool, pages, rows)
        recurrent.replay(self._pool, drafts, pool, describe_batch(batch))

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch) -> Tensor:
        def function(ops: Operations, x: Value, _: object) -> Value:
            return ops.attend(x, spec, cache, None)

        return self.fuse(function)(qkv, batch)

    def copy_pages(self, pool: KVPool | StatePool, sources: Tensor, targets: Tensor) -> None:
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            pool.pages[target] = pool.pages[source]

    def move_tokens(self, pool: KVPool, slots: Tensor, sources: Tensor, targets: Tensor) -> None:
        move_between(pages.token_views(pool), pool, slots, sources, targets)

    def edit_logits(self, logits: Tensor, edits: LogitEdits, rows: EditedRows) -> None:
        self._pool.run(self._edit, logit_edits.describe(logits, edits, rows), len(logits))

    def sample(self, logits: Tensor, state: SamplingState, slots: Tensor, positions: Tensor) -> Tensor:
        logits = logits.contiguous()
        num_rows, vocabulary = logits.shape
        result = torch.empty(num_rows, dtype=torch.int32)
        padded = round_up(vocabulary, LANES)
        (scratch,) = self._workspace.reserve(self._pool.threads.size * padded)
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
        self._pool.run(self._sample, job, num_rows)
        return result
