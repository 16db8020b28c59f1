"""Compile kernels on first use, and keep the machine code on disk."""

import ctypes
import functools
import gc
import hashlib
import platform
import threading
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding
from numba import types
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler import Compiler
from numba.extending import register_jitable

from radixserve.kernels.cpu.memory import PointerType, numba_type

Function = TypeVar("Function", bound=Callable[..., Any])
KernelFunction = Callable[[Any, Any, int], None]

_FEATURES = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
CPU_FEATURES = frozenset(feature[1:] for feature in _FEATURES.split(",") if feature.startswith("+"))
CPU_NAME: str = numba.config.CPU_NAME or binding.get_host_cpu_name()
HAS_AVX512 = "avx512f" in CPU_FEATURES
# Zen 5 reads memory fastest as one stream that is fetched far ahead, and the others timed as several.
READS_ONE_STREAM = CPU_NAME == "znver5"


class _Pipeline(Compiler):  # type: ignore[misc]
    """Keeps none of a function's intermediate forms, which Numba's disk cache does without as well."""

    def compile_extra(self, function: Any) -> Any:
        gc.collect(0)  # so that this function reuses the last one's memory
        result = super().compile_extra(function)
        result.fndesc.typemap = result.fndesc.calltypes = None
        return result._replace(type_annotation=None, metadata=None)


# Kernels allocate nothing and raise nothing. There is no fastmath: every sum runs in the order written.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "pipeline_class": _Pipeline}
_compiling = threading.Lock()
_CKernel = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)

# Numba makes thousands of pass managers. In llvmlite 0.45 to 0.50 an empty `_dispose` shadows their own.
for _manager in (binding.ModulePassManager, binding.FunctionPassManager):
    if _manager._dispose is binding.ffi.ObjectRef._dispose:
        _manager._dispose = binding.NewPassManager._dispose


def missing_features() -> list[str]:
    """Without these, LLVM calls library functions that are slow or absent."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return [name for name in ("avx2", "fma", "f16c") if is_x86 and name not in CPU_FEATURES]


def compiled(function: Function) -> Function:
    """Let compiled code call a function, which then specializes on the types of its pointers."""
    return cast(Function, register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Like `compiled`, for a function too small to be worth a call."""
    return cast(Function, register_jitable(no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)(function))


class Kernel:
    """A C function `(job pointer, task, worker)`, with a variant for each element of `Stored` pointers.

    Kernels call each other by address, so each is compiled once, and only if it is used.
    """

    def __init__(self, job: type, context: type, function: KernelFunction) -> None:
        self._job, self._context = job, context
        self._function = function
        self._variants: dict[str, Any] = {}

    def address(self, stored: str = "uint8") -> int:
        if stored not in self._variants:
            with _compiling:
                if stored not in self._variants:
                    try:
                        self._variants[stored] = self.compile(stored, cache=True)
                    except (OSError, RuntimeError):  # nowhere to write
                        self._variants[stored] = self.compile(stored, cache=False)
        address: int = self._variants[stored].address
        return address

    def for_python(self) -> Callable[[bytes, int, int], None]:
        """Takes the job's bytes, and runs on the calling thread without the GIL."""
        return _CKernel(self.address())

    def compile(self, stored: str, cache: bool) -> Any:
        # Numba names cache files after the function, and watches only the file that defines it. With all
        # that matters in the name, no code is stale, and processes never race to fill one file differently.
        function = FunctionType(self._function.__code__, self._function.__globals__)
        function.__qualname__ = f"{function.__name__}_{stored}_{_fingerprint()}"
        second = types.int64 if self._context is int else PointerType(numba_type(self._context))
        signature = types.void(PointerType(numba_type(self._job, stored)), second, types.int64)
        variant = numba.cfunc(signature, cache=cache, **_OPTIONS)(function)
        if not variant.cache_hits:
            # A worker starts with the collector off. The pipeline's collections have aged these cycles.
            gc.collect(1)
        return variant


def kernel(job: type, context: type = int) -> Callable[[KernelFunction], Kernel]:
    """With a `context`, the kernel takes a pointer to such a struct in place of its task."""
    return functools.partial(Kernel, job, context)


@functools.cache
def _fingerprint() -> str:
    kernels = Path(__file__).parents[1]
    digest = hashlib.sha256(f"{numba.config.CPU_NAME} {_FEATURES}".encode())
    for source in sorted([*kernels.glob("cpu/**/*.py"), *kernels.glob("formats/**/*.py")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]
