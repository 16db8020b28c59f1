"""The CPU's counterpart of a CUDA graph: record the back end's calls, and replay them as one."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from radixserve.kernels.cpu.compiler import kernel
from radixserve.kernels.cpu.memory import Bytes, Pointer
from radixserve.kernels.cpu.small_operations import Substitute, compute, copy, find_top, substitute
from radixserve.kernels.cpu.tensors import Workspace, struct_array
from radixserve.kernels.cpu.threads import ThreadPool, Threads, run_tasks

Result = TypeVar("Result")

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty"}
_CLEARED_ALLOCATIONS = {"zeros", "zeros_like", "new_zeros"}


class _Call(NamedTuple):
    kernel: int
    job: int  # its offset among the jobs
    num_tasks: int


class _Calls(NamedTuple):
    threads: Threads
    calls: Annotated[Any, _Call]
    jobs: int
    num_calls: int


@kernel(_Calls)
def run_calls(runs: Pointer, _task: int, _worker: int) -> None:
    threads, calls, jobs, num_calls = runs[0]
    for index in range(num_calls):
        run_tasks(threads, calls[index].kernel, jobs + calls[index].job, calls[index].num_tasks)


class _Span(NamedTuple):
    start: Bytes
    size: int


@kernel(_Span)
def clear(spans: Pointer, _task: int, _worker: int) -> None:
    start, size = spans[0]
    for index in range(size):
        start[index] = 0


def compile_replay() -> None:
    for each in (run_calls, clear, copy, compute, find_top):
        each.address()


def capture(pool: ThreadPool, workspace: Workspace, function: Callable[[], Result]) -> Callable[[], Result]:
    """Recording changes no existing tensor. Each replay reads the same tensors, and fills the same result.

    What Python decided while recording stays decided. torch's own operations split the compiled call,
    but for allocating, and for those that `small_operations` has a kernel for.
    """
    recording = _Recording(pool)
    recording.kept.append(workspace.floats)
    pool.recording.calls = recording.calls
    try:
        with recording:
            result = function()
    finally:
        del pool.recording.calls
    recording.end_calls()

    def replay() -> Result:
        for step in recording.steps:
            step()
        return result

    return replay


class _Recording(TorchDispatchMode):
    def __init__(self, pool: ThreadPool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Callable[[], object]] = []
        self.calls: list[tuple[int, Any, int]] = []  # of the pool, since the last step
        self.kept: list[Any] = []  # all that the jobs point to
        self._pool = pool
        self._own_storages: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run, name = partial(func, *args, **(kwargs or {})), func.overloadpacket.__name__
        if torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError(f"{name} reads a tensor, whose values a recording doesn't have")
        if func._schema.is_mutable:
            target = (kwargs or {}).get("out", args[0])
            self.kept.append(args)
            self._add(substitute(func, args, kwargs or {}, target), run)
            return run() if _storage(target) in self._own_storages else target
        result = run()
        self.kept.append((result, args))
        given = {_storage(each) for each in tree_leaves(args) if isinstance(each, Tensor)}
        if new := [each for each in tree_leaves(result) if _storage(each) not in given]:
            self._own_storages.update(map(_storage, new))
            if name in _ALLOCATIONS:
                result.zero_()  # as it may serve as indices while recording
            elif name in _CLEARED_ALLOCATIONS:
                self.calls.append((clear.address(), _Span(result.data_ptr(), result.nbytes), 1))
            else:
                found = substitute(func, args, kwargs or {}, result)
                self._add(found, lambda: list(map(Tensor.copy_, new, tree_leaves(run()))))
        return result

    def end_calls(self) -> None:
        if self.calls:
            kernels, jobs, task_counts = zip(*self.calls, strict=True)
            packed_jobs, offsets = struct_array(jobs)
            calls, _ = struct_array(map(_Call, kernels, offsets, task_counts))
            job = _Calls(self._pool.threads, calls.data_ptr(), packed_jobs.data_ptr(), len(kernels))
            self.steps.append(self._pool.bind(run_calls.address(), job))
            self.kept += [packed_jobs, calls]
            self.calls.clear()

    def _add(self, found: Substitute | None, in_torch: Callable[[], object]) -> None:
        if found:
            self.calls.append((found.kernel.address(), found.job, 1))
            self.kept.append(found)
        else:
            self.end_calls()
            self.steps.append(in_torch)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
