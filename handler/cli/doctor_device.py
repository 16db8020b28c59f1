"""The checks of `radixserve doctor` that need torch: the device, the kernels, and whether the model fits."""

import shutil
from collections.abc import Iterator

import torch

from radixserve.engine.runner import memory
from radixserve.engine.runner.platform import Platform, choose_platform
from radixserve.engine.runner.self_check import check_attention_shapes
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.handler.cli.findings import Finding
from radixserve.handler.cli.model_size import ModelSize
from radixserve.kernels.interface import AttentionSpec

_TYPICAL_LAYER = AttentionSpec(num_heads=8, num_kv_heads=2, head_dim=64, scale=0.125)
_PROCESS_BYTES = 2**29  # Python, torch and the activations, on the host


def examine_device(settings: Settings, *, has_model: bool) -> Iterator[Finding]:
    size = None
    try:
        if has_model:
            size = ModelSize(settings)
            yield _model(size)
    except StartupError as error:
        yield Finding("FAIL", "Model", str(error))
    if settings.ray_address:
        fix = "run this on each, without ray_address and with the replicas that it will hold"
        yield Finding("warn", "Device", "not checked on other machines", fix)
        return
    try:
        platform = choose_platform(settings, size.config.dtype if size else torch.bfloat16)
    except (StartupError, RuntimeError) as error:  # torch raises the second for a broken driver
        yield Finding("FAIL", "Device", str(error), "change the setting, or the driver or build of torch")
        return
    yield _device(platform.backend.device, settings)
    if size:
        yield _memory(size, platform, settings)
    yield _kernels(size, platform, settings)


def _model(size: ModelSize) -> Finding:
    config = size.config.pretrained
    code = "the built-in decoder" if size.config.family else "transformers' modelling code"
    return Finding(
        "ok", "Model", f"{config.model_type} on {code}, a context of {size.context_length:,} tokens"
    )


def _num_processes(settings: Settings) -> int:
    return settings.tensor_parallel * (settings.replicas + settings.prefill_replicas)


def _device(device: torch.device, settings: Settings) -> Finding:
    if device.type == "cuda":
        needed, found = _num_processes(settings), torch.cuda.device_count()
        if needed > found:
            text = f"the ranks and replicas need {needed} GPUs, and torch sees {found}"
            return Finding("FAIL", "Device", text, "lower tensor_parallel or replicas")
        return Finding("ok", "Device", f"{device}, {torch.cuda.get_device_name(device)}")
    if settings.device == "auto" and shutil.which("nvidia-smi"):
        text = f"the CPU: there is an NVIDIA driver, but torch {torch.__version__} sees no GPU"
        return Finding(
            "warn", "Device", text, "install a CUDA build of torch, and check CUDA_VISIBLE_DEVICES"
        )
    return Finding("ok", "Device", "the CPU")


def _memory(size: ModelSize, platform: Platform, settings: Settings) -> Finding:
    device = platform.backend.device
    weights, budget = size.weight_bytes(platform), memory.kv_budget_bytes(device)
    if device.type == "cuda":  # each process has a GPU, taken to be like this one
        copies, available = 1, torch.cuda.mem_get_info(device)[0]
        spare = available - weights
        budget = max(budget - weights, spare // 4)
    else:
        copies, available = _num_processes(settings), memory.available_host_bytes()
        spare = available // copies - weights - _PROCESS_BYTES
        budget = budget * spare // max(available, 1)
    text = f"{_in_units(copies * weights)} of weights"
    supply = f"{_in_units(available)} available"
    if spare <= 0:
        fewer_bits = {"none": "quantization=int8 or int4", "int8": "quantization=int4"}
        remedies = [
            f"set {fewer_bits[settings.quantization]}" if settings.quantization in fewer_bits else "",
            "raise tensor_parallel" if device.type == "cuda" else "",
            "run fewer replicas or ranks" if copies > 1 else "",
            "free some memory, or choose a smaller model",
        ]
        return Finding(
            "FAIL", "Memory", f"{text} don't fit in the {supply}", ", ".join(filter(None, remedies))
        )

    layout = size.kv_layout(platform)
    tokens = settings.kv_cache_tokens or layout.tokens_within(budget)
    kv_bytes = layout.num_bytes(tokens)
    text += f" and {_in_units(copies * kv_bytes)} of KV, for {tokens:,} tokens, against {supply}"
    if kv_bytes > spare or not tokens:
        return Finding("FAIL", "Memory", text, "lower kv_cache_tokens, or set kv_dtype=int8 or quantization")
    if tokens + -tokens % settings.page_size < size.context_length:
        text += f": too few for one context of {size.context_length:,}"
        fix = "lower max_model_len, or make room with kv_cache_tokens, kv_dtype=int8 or quantization"
        return Finding("FAIL" if settings.max_model_len else "warn", "Memory", text, fix)
    return Finding("ok", "Memory", text)


def _kernels(size: ModelSize | None, platform: Platform, settings: Settings) -> Finding:
    backend = platform.backend
    try:
        layers = size.layers(backend.device) if size else [_TYPICAL_LAYER]
        activation = size.config.activation if size and size.config.family else "silu"
        check_attention_shapes(backend, layers, platform.kv_dtype, activation, settings)
    except Exception as error:  # a compiler's failure is a finding too
        fix = "upgrade numba, and delete its cached code (NUMBA_CACHE_DIR, or __pycache__ in radixserve)"
        if backend.device.type == "cuda":
            fix = "install the Triton that torch asks for and a C compiler, or set device=cpu"
        cause = error.__cause__ if isinstance(error, StartupError) else error  # less the engine's advice
        return Finding("FAIL", "Kernels", f"{type(cause).__name__}: {cause}", fix)
    return Finding("ok", "Kernels", "they match the reference")


def _in_units(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:,.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
