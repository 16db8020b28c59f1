"""The checks of `radixserve doctor` that need torch: the device, the kernels, and whether the model fits."""

import os
import shutil
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from radixserve.engine.runner.platform import Platform, choose_platform
from radixserve.engine.runner.self_check import check_mixers
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.handler.cli.doctor_memory import examine_memory, num_processes
from radixserve.handler.cli.findings import Finding
from radixserve.handler.cli.model_size import ModelSize
from radixserve.kernels.interface import AttentionSpec, Backend

_TYPICAL_LAYER = AttentionSpec(num_heads=8, num_kv_heads=2, head_dim=64, scale=0.125)


def examine_device(settings_by_name: Mapping[str, Settings], *, has_model: bool) -> Iterator[Finding]:
    def about(name: str, finding: Finding) -> Finding:
        return finding._replace(text=f"{name}: {finding.text}") if len(settings_by_name) > 1 else finding

    placed: dict[str, tuple[ModelSize | None, Platform]] = {}
    for name, settings in settings_by_name.items():
        size = None
        try:
            if has_model:
                size = ModelSize(settings)
                yield about(name, _model(size))
        except StartupError as error:
            yield about(name, Finding("FAIL", "Model", str(error)))
        platform, finding = _place(settings, size)
        yield about(name, finding)
        if platform:
            placed[name] = size, platform
    sized = {name: (size, platform) for name, (size, platform) in placed.items() if size}
    footprints, total = examine_memory(list(sized.values()))
    yield from map(about, sized, footprints)
    yield from total
    if any(platform.backend.device.type == "cuda" for _, platform in placed.values()):
        yield examine_compiler()
    for name, (size, platform) in placed.items():
        yield about(name, _kernels(size, platform, settings_by_name[name]))


def examine_compiler() -> Finding:
    """Triton builds its launcher from C on first use, and looks for the compiler in this order."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not (compiler := next(filter(None, map(shutil.which, names)), None)):
        text = f"Triton needs a C compiler, and there is no {' or '.join(names)}"
        return Finding("FAIL", "Compiler", text, "install gcc, or name a compiler in CC")
    if not (header := Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")).exists():
        text = f"Triton needs Python's headers, and there is no {header}"
        return Finding("FAIL", "Compiler", text, "install them: on Debian and Ubuntu, python3-dev")
    return Finding("ok", "Compiler", compiler)


def _place(settings: Settings, size: ModelSize | None) -> tuple[Platform | None, Finding]:
    if settings.ray_address:
        fix = "run this on each, without ray_address and with the replicas that it will hold"
        return None, Finding("warn", "Device", "not checked on other machines", fix)
    try:
        platform = choose_platform(settings, size.config if size else None)
    except (StartupError, RuntimeError) as error:  # torch raises the second for a broken driver
        return None, Finding(
            "FAIL", "Device", str(error), "change the setting, or the driver or build of torch"
        )
    return platform, _device(platform.backend, settings)


def _model(size: ModelSize) -> Finding:
    config = size.config.pretrained
    built_in = "the built-in encoder" if size.config.has_encoder else "the built-in decoder"
    code = built_in if size.config.family else "transformers' modelling code"
    return Finding(
        "ok", "Model", f"{config.model_type} on {code}, a context of {size.context_length:,} tokens"
    )


def _device(backend: Backend, settings: Settings) -> Finding:
    if (device := backend.device).type == "cuda":
        needed, found = num_processes(settings), torch.cuda.device_count()
        if needed > found:
            text = f"the ranks and replicas need {needed} GPUs, and torch sees {found}"
            return Finding("FAIL", "Device", text, "lower tensor_parallel or replicas")
        return Finding("ok", "Device", f"{device}, {torch.cuda.get_device_name(device)}")
    if settings.device == "auto" and shutil.which("nvidia-smi"):
        text = f"the CPU: there is an NVIDIA driver, but torch {torch.__version__} sees no GPU"
        return Finding(
            "warn", "Device", text, "install a CUDA build of torch, and check CUDA_VISIBLE_DEVICES"
        )
    return Finding("ok", "Device", f"the CPU, {_name_instructions(backend)}")


def _name_instructions(backend: Any) -> str:
    from radixserve.kernels.cpu.compiler import CPU_FEATURES

    names = {"avx512f": "AVX-512", "avx2": "AVX2"}
    if backend.precision in ("int16", "int8"):
        names = {"avx512vnni": "AVX-512 VNNI"} | names
    elif backend.precision == "bfloat16":
        names = {"avx512bf16": "AVX-512 BF16"} | names
    used = next((name for feature, name in names.items() if feature in CPU_FEATURES), "NEON")
    return f"multiplying in {backend.precision} with {used}"


def _kernels(size: ModelSize | None, platform: Platform, settings: Settings) -> Finding:
    backend = platform.backend
    try:
        layers = size.layers(backend.device) if size else [_TYPICAL_LAYER]
        check_mixers(backend, layers, platform.kv_dtype, size.config.family if size else None, settings)
    except Exception as error:  # a compiler's failure is a finding too
        fix = "upgrade numba, and delete its cached code (NUMBA_CACHE_DIR, or __pycache__ in radixserve)"
        if backend.device.type == "cuda":
            fix = "install the Triton that torch asks for, or set device=cpu"
        cause = error.__cause__ if isinstance(error, StartupError) else error  # less the engine's advice
        return Finding("FAIL", "Kernels", f"{type(cause).__name__}: {cause}", fix)
    return Finding("ok", "Kernels", "they match the reference")
