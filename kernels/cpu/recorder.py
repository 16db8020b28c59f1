"""Record the operations that a function asks for, and replay them without Python or the GIL."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from radixserve.kernels.cpu import (
    attention,
    attention_layer,
    low_rank,
    program,
    recurrent,
    rowwise,
    states,
)
from radixserve.kernels.cpu.bundles import plan_floats
from radixserve.kernels.cpu.compiler import Kernel
from radixserve.kernels.cpu.functions import round_up
from radixserve.kernels.cpu.heads import describe_heads
from radixserve.kernels.cpu.matmul import ADD, ASSIGN
from radixserve.kernels.cpu.norms import normalize
from radixserve.kernels.cpu.packing import products_of
from radixserve.kernels.cpu.pages import describe_cache
from radixserve.kernels.cpu.plan import Sequences
from radixserve.kernels.cpu.program import EXCHANGE, HIDDEN, NORMED, RESULT, WORKSPACE, Bases, Buffer, Step
from radixserve.kernels.cpu.rounding import rounded_floats
from radixserve.kernels.cpu.tensors import Workspace, address, struct_array
from radixserve.kernels.cpu.threads import Planes, ThreadPool, Upcoming
from radixserve.kernels.cpu.tiles import Rows
from radixserve.kernels.cpu.vector import LANES
from radixserve.kernels.interface import (
    Adapted,
    AttentionSpec,
    Batch,
    Fusable,
    Gate,
    HeadNorms,
    LayerCache,
    Matrix,
    Norm,
    Precision,
    Recurrence,
    Value,
)
from radixserve.kernels.states import prepared_width


class Form(NamedTuple):
    """What a recording depends on, of a `LayerStack`'s arguments."""

    width: int
    has_rows: bool = False
    normed_width: int = 0


class Recorder:
    """`Operations` whose values are buffers. The latest job's result can still be sent elsewhere."""

    def __init__(self, has_rows: bool, precision: Precision) -> None:
        self._has_rows, self._is_selected, self._precision = has_rows, False, precision
        self.kernels: list[Kernel] = []
        self.jobs: list[Any] = []
        self.stops: list[tuple[int, Callable[[Tensor], Tensor], Buffer]] = []
        self.caches: list[LayerCache] = []
        self.row_floats = self.scratch_floats = self._used_floats = 0

    def linear(self, x: Buffer, matrix: Matrix) -> Buffer:
        slots = matrix.slots if isinstance(matrix, Adapted) else None
        products = products_of(matrix.matrix if slots else matrix)
        result, start = self.allocate(sum(each.weights.outputs for each in products), x), 0
        for index, product in enumerate(products):
            weights = product.weights
            _check_width(x, weights.inputs)
            rounded = self.allocate(rounded_floats(x.width), x) if weights.round_kernel else x
            own, start = self.columns(result, start, start + weights.outputs), start + weights.outputs
            job = program.Linear(x, weights, rounded, own, product.finish)
            if slots:
                table, reduced = slots.tables[index].data_ptr(), self.allocate(slots.reduced_floats, x)
                job = job._replace(adapters=program.Adapters(table, reduced, low_rank.reduce.address()))
            self.record(program.linear, job)
        return result

    def normalize(self, x: Buffer, norm: Norm | None) -> Buffer:
        """Without a norm it only copies."""
        _check_width(x, len(norm.weight) if norm else x.width)
        weight, eps = (address(norm.weight, torch.float32), norm.eps) if norm else (0, 0.0)
        bias = address(norm.bias if norm else None, torch.float32)
        job = program.Normalize(x, weight, eps, normalize.address(), self.allocate(x.width, x))
        return self.record(program.normalize, job._replace(bias=bias))

    def normalize_hidden(self, hidden: Buffer, norm: Norm) -> Buffer:
        self.normalize(hidden, norm)
        self.jobs[-1] = self.jobs[-1]._replace(result=hidden)
        return hidden

    def linear_heads(self, x: Buffer, matrices: Any) -> Value:
        return matrices.record(self, x)

    def join(self, first: Buffer, second: Buffer) -> Buffer:
        result, start = self.allocate(first.width + second.width, first), 0
        for part in (first, second):
            target, start = self.columns(result, start, start + part.width), start + part.width
            self.record(program.normalize, program.Normalize(part, 0, 0.0, normalize.address(), target))
        return result

    def attend(
        self,
        qkv: Buffer,
        spec: AttentionSpec,
        cache: LayerCache,
        norms: HeadNorms | None,
        sinks: Tensor | None = None,
    ) -> Buffer:
        _check_width(qkv, sum(spec.qkv_widths))
        self.caches.append(cache)
        heads, pages = describe_heads(spec, norms, sinks), describe_cache(cache, spec)
        result = self.allocate(spec.num_heads * spec.value_dim, qkv)._replace(selected=self._is_selected)
        job = attention_layer.describe_layer(
            qkv, heads, pages, cache.pool.spec.dtype, self._precision, result
        )
        self.scratch_floats = max(self.scratch_floats, attention.scratch_floats(heads.shape, job.arithmetic))
        return self.record(attention_layer.attend_layer, job)

    def experts(
        self, x: Buffer, packed: Any, shared: Buffer | None, routed_by: Buffer | None = None
    ) -> Value:
        return packed.record(self, x, shared, routed_by or x)

    def add(self, x: Buffer, other: Buffer) -> Buffer:
        _check_width(other, x.width)
        return self.record(program.normalize, program.Normalize(other, 0, 0.0, normalize.address(), x, ADD))

    def recur(self, x: Buffer, recurrence: Recurrence, cache: LayerCache) -> Buffer:
        spec = recurrence.spec
        _check_width(x, spec.input_width)
        self.caches.append(cache)
        self.scratch_floats = max(self.scratch_floats, spec.key_dim * states.BLOCK)
        result, prepared = self.allocate(spec.output_width, x), self.allocate(prepared_width(spec), x)
        return self.record(recurrent.recur, recurrent.describe(x, recurrence, cache, prepared, result))

    def columns(self, x: Buffer, start: int, stop: int) -> Buffer:
        _check_width(x, max(x.width, stop))
        return x._replace(column=x.column + start, width=stop - start)

    def gate(self, x: Buffer, gates: Buffer, activation: Gate) -> Buffer:
        _check_width(gates, 1 if gates.width == 1 else x.width)
        result, code = self.allocate(x.width, x), rowwise.ACTIVATIONS.index(activation)
        return self.record(
            rowwise.for_each_row, rowwise.RowWise(rowwise.gate.address(), x, result, gates, code)
        )

    def norm_groups(self, x: Buffer, norm: Norm, size: int) -> Buffer:
        _check_width(x, len(norm.weight) // size * size)
        job = rowwise.RowWise(rowwise.norm_groups.address(), x, self.allocate(x.width, x), x)
        weight = address(norm.weight, torch.float32)
        return self.record(rowwise.for_each_row, job._replace(weight=weight, eps=norm.eps, group_size=size))

    def select(self, x: Buffer) -> Buffer:
        if not self._has_rows:
            return x
        self._is_selected = True
        return self.record(program.select, program.Select(x, _given(RESULT, x.width, True)))

    def add_and_norm(
        self, hidden: Buffer, update: Buffer, scale: float, update_norm: Norm | None, next_norm: Norm | None
    ) -> tuple[Buffer, Buffer]:
        """The job that makes the update adds it too."""
        _check_width(update, hidden.width)
        if update_norm and update_norm.bias is not None:
            update, update_norm = self.normalize(update, update_norm), None
        last = self.jobs[-1]
        if update_norm or update.base != WORKSPACE or update != last.result or not _can_add(last):
            self.normalize(update, update_norm)
        self.jobs[-1] = self.jobs[-1]._replace(result=hidden, finish=ADD, scale=scale)
        self._used_floats = 0  # the block has ended, and its buffers with it
        return hidden, self.normalize(hidden, next_norm) if next_norm else hidden

    def call(self, function: Callable[[Tensor], Tensor], x: Buffer) -> Buffer:
        if any(isinstance(each, Buffer) and each.base == EXCHANGE for each in self.jobs[-1]):
            x = self.normalize(x, None)  # a copy, as the job can't write where it reads
        x = self.redirect(x, EXCHANGE)
        self.stops.append((len(self.jobs), function, x))
        return x

    def allocate(self, width: int, like: Buffer, count: int = 1) -> Buffer:
        """Room for `count` rows for each row of `like`."""
        # An odd number of cache lines, so that the rows of a tile fall in different sets of the cache.
        stride, offset = round_up(width, 2 * LANES) + LANES, self._used_floats
        self._used_floats += count * stride
        self.row_floats = max(self.row_floats, self._used_floats)
        return Buffer(WORKSPACE, offset, stride, width, like.selected)

    def record(self, kernel: Kernel, job: Any) -> Buffer:
        self.kernels.append(kernel)
        self.jobs.append(job)
        result: Buffer = job.result
        return result

    def redirect(self, x: Buffer, base: int) -> Buffer:
        """Have the job that makes `x` write to one of the call's tensors."""
        if x != self.jobs[-1].result:
            x = self.normalize(x, None)
        self.jobs[-1] = self.jobs[-1]._replace(result=(result := _given(base, x.width, x.selected)))
        return result


class Program:
    """A function as recorded for one form of its arguments. The function keeps the weights alive."""

    def __init__(
        self, pool: ThreadPool, workspace: Workspace, function: Fusable, form: Form, precision: Precision
    ) -> None:
        self._pool, self._workspace = pool, workspace
        self.recorded = recorded = Recorder(form.has_rows, precision)
        normed = _given(NORMED, form.normed_width) if form.normed_width else None
        result = function(recorded, _given(HIDDEN, form.width), normed)
        self._result: Buffer = recorded.redirect(result, RESULT) if result.base == WORKSPACE else result

        jobs = recorded.jobs
        attention_layer.share_plans(jobs)
        self._jobs, offsets = struct_array(jobs)
        kernels = [kernel.address() for kernel in recorded.kernels]
        self._instructions, _ = struct_array(
            map(program.Instruction, kernels, offsets, _upcoming_matrices(jobs))
        )
        self._kernel = program.run_program.address()

    def run(
        self, hidden: Tensor, batch: Batch, rows: Tensor | None = None, normed: Tensor | None = None
    ) -> Tensor:
        pool, hidden, normed = (
            self._pool,
            hidden.contiguous(),
            None if normed is None else normed.contiguous(),
        )
        recorded, num_tokens, num_rows = self.recorded, hidden.shape[0], 0 if rows is None else rows.numel()
        if batch.positions.numel() > (num_tokens if normed is None else min(num_tokens, len(normed))):
            raise ValueError(f"the batch has {batch.positions.numel()} tokens, which is more than its rows")
        result, capacity = hidden, max(num_tokens, num_rows)
        if self._result.base == RESULT:
            result = hidden.new_zeros(num_rows if self._result.selected else num_tokens, self._result.width)
        widths = [buffer.width for _, _, buffer in recorded.stops]
        exchange = hidden.new_empty(capacity * max(widths)) if widths else None
        plan, scratch, room = self._workspace.reserve(
            plan_floats(capacity, pool.threads.size),
            pool.threads.size * recorded.scratch_floats,
            capacity * recorded.row_floats,
        )
        bases = Bases(room, *[address(each, torch.float32) for each in (hidden, normed, result, exchange)])
        step = Step(
            *(pool.threads, bases, capacity, describe_batch(batch), address(rows, torch.int32), num_rows),
            *(plan, Rows(scratch, recorded.scratch_floats), address(batch.adapters, torch.int32)),
        )
        start, code = 0, (step, self._instructions.data_ptr(), self._jobs.data_ptr())
        for stop, function, buffer in recorded.stops:
            pool.run(self._kernel, program.Run(*code, start, stop))
            assert exchange is not None
            count = num_rows if buffer.selected else num_tokens
            start, part = stop, exchange[: count * buffer.width].view(count, buffer.width)
            part.copy_(function(part))
        pool.run(self._kernel, program.Run(*code, start, len(recorded.jobs)))
        return result


def _upcoming_matrices(jobs: list[Any]) -> list[Upcoming]:
    """For each job, the first two matrices that later ones read, in this call or the next."""
    products = [job.weights for job in jobs if isinstance(job, program.Linear)]
    planes = [Planes(each.data, each.plane_bytes) for each in products] or [Planes(0, 0)]
    counts = accumulate(isinstance(job, program.Linear) for job in jobs)
    return [Upcoming(planes[count % len(planes)], planes[(count + 1) % len(planes)]) for count in counts]


def describe_batch(batch: Batch) -> Sequences:
    tree = batch.tree
    starts, paths = (tree.starts, tree.paths) if tree else (batch.kv_lens, None)
    indices = (batch.positions, batch.query_starts, batch.kv_lens, batch.slots, starts, paths)
    addresses = [address(each, torch.int32) for each in (*indices, batch.rope_positions)]
    addresses.append(0 if batch.last_visible is None else batch.last_visible.data_ptr())
    strides = [0 if each is None else each.stride(0) for each in (paths, batch.rope_positions)]
    return Sequences._make([batch.kv_lens.numel(), *addresses, *strides])


def _can_add(job: Any) -> bool:
    return getattr(job, "finish", None) == ASSIGN and not getattr(job, "bias", 0)


def _given(base: int, width: int, selected: int = False) -> Buffer:
    return Buffer(base, 0, width, width, selected)


def _check_width(x: Buffer, width: int) -> None:
    if x.width != width:
        raise ValueError(f"expected rows of size {width}, not {x.width}")
