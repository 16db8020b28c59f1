"""The instructions that let threads share work, and sleep when there is none."""

import platform
from typing import Any

from llvmlite import ir
from numba import types

from radixserve.kernels.cpu.instructions import INT32, INT64, call_external, instruction

_MACHINE = platform.machine().lower()


@instruction(types.int64, None)
def atomic_load(builder: Any, pointer: Any) -> Any:
    return builder.load_atomic(pointer, "acquire", 8)


@instruction(types.void, None, types.int64)
def atomic_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store_atomic(value, pointer, "release", 8)


@instruction(types.int64, None, types.int64)
def atomic_add(builder: Any, pointer: Any, value: Any) -> Any:
    return builder.atomic_rmw("add", pointer, value, "acq_rel")


@instruction(types.boolean, None, types.int64, types.int64)
def compare_and_swap(builder: Any, pointer: Any, expected: Any, value: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(pointer, expected, value, "acq_rel", "acquire"), 1)


@instruction(types.void)
def pause(builder: Any) -> None:
    """Tell the core that this is a spin loop."""
    if _MACHINE in ("x86_64", "amd64"):
        call_external(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif _MACHINE in ("aarch64", "arm64"):
        call_external(builder, "llvm.aarch64.isb", ir.VoidType(), INT32(15))


@instruction(types.int32)
def yield_core(builder: Any) -> Any:
    """Let any other thread that is ready have this core."""
    return call_external(builder, "sched_yield", INT32)


@instruction(types.int32, None)
def lock(builder: Any, mutex: Any) -> Any:
    return call_external(builder, "pthread_mutex_lock", INT32, mutex)


@instruction(types.int32, None)
def unlock(builder: Any, mutex: Any) -> Any:
    return call_external(builder, "pthread_mutex_unlock", INT32, mutex)


@instruction(types.int32, None, None)
def sleep_on(builder: Any, condition: Any, mutex: Any) -> Any:
    return call_external(builder, "pthread_cond_wait", INT32, condition, mutex)


@instruction(types.int32, None)
def wake_all(builder: Any, condition: Any) -> Any:
    return call_external(builder, "pthread_cond_broadcast", INT32, condition)


@instruction(types.void, types.int64, types.int64, types.int64, types.int64)
def call_kernel(builder: Any, kernel: Any, job: Any, task: Any, worker: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [INT64] * 3)
    builder.call(builder.inttoptr(kernel, signature.as_pointer()), [job, task, worker])
