"""Programmatic dependent launch: from sm_90 on, a kernel may start while those before it still run.

A decode step is hundreds of short kernels, and memory would stand idle between them. A kernel that is
launched with `early_start` must call `wait_for_inputs` before it ends. Until then it may write nothing, and
read only what was there at the last `finish_tables`: the batch and the tables that are made from it.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.constexpr_function
def _is_available() -> bool:
    return not triton.knobs.runtime.interpret and tl.target_info.cuda_capability_geq(9)


@cache
def early_start(device: torch.device) -> dict[str, bool]:
    """Launch options, for the current device."""
    return {"launch_pdl": _is_available()}


@triton.jit
def start_next() -> None:
    """The next kernel may start once every program has come this far."""
    if _is_available():
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs() -> None:
    """Until all earlier kernels have ended."""
    if _is_available():
        gdc_wait()


@triton.jit
def start_next_and_wait() -> None:
    start_next()
    wait_for_inputs()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Into the L2 cache, which never goes stale, so this may come before the wait."""
    if _is_available():
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def _barrier() -> None:
    pass


def finish_tables() -> None:
    """No later kernel starts before all earlier ones have ended, so it may read their results at once."""
    _barrier[(1,)]()
