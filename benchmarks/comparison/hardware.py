"""What this machine is. Linux only."""

import os
import platform
from pathlib import Path

import psutil


def describe_hardware() -> str:
    vectors, flags = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}, cpu_flags()
    widest = next((name for flag, name in vectors.items() if flag in flags), platform.machine())
    model = _cpu_fields().get("model name", platform.machine())
    cores, gibibytes = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    return f"{model}, {cores} cores, {widest}, {gibibytes:.0f} GiB"


def cpu_flags() -> list[str]:
    fields = _cpu_fields()
    return (fields.get("flags") or fields.get("Features", "")).split()


def _cpu_fields() -> dict[str, str]:
    lines = [line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines()]
    return {name.strip(): value.strip() for name, _, value in lines}
