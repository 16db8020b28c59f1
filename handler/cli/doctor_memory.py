"""Whether the models fit together, and the memory that they will take once their KV caches are full."""

from collections.abc import Sequence

import torch

from radixserve.engine.runner.memory import HostMemory, gpu_budget_bytes, models_per_gpu
from radixserve.engine.runner.platform import Platform
from radixserve.engine.types.settings import Settings
from radixserve.handler.cli.findings import Finding
from radixserve.handler.cli.model_size import ModelSize

# Both as benchmarks/several_models.py finds them.
_PROCESS_BYTES = 2**29  # Python, torch and the compiled kernels
_FRONT_END_BYTES = 2**28  # the JVM, and `radixserve serve` itself


def num_processes(settings: Settings) -> int:
    return settings.tensor_parallel * (settings.replicas + settings.prefill_replicas)


def examine_memory(models: Sequence[tuple[ModelSize, Platform]]) -> tuple[list[Finding], list[Finding]]:
    """A finding for each model, and then one for the sum of those that are on the host, if any are."""
    on_host = [(size, platform) for size, platform in models if platform.backend.device.type == "cpu"]
    host = HostMemory.read()
    available = host.unclaimed_bytes
    total = _FRONT_END_BYTES + sum(_fixed_bytes(*model) for model in on_host)
    host = host._replace(unclaimed_bytes=max(0, available - total))
    findings = []
    for size, platform in models:
        if (size, platform) not in on_host:
            findings.append(_on_gpu(size, platform))
            continue
        settings, layout, spare = size.settings, size.kv_layout(platform), host.unclaimed_bytes
        copies, pools = num_processes(settings), []
        for _ in range(copies // settings.tensor_parallel):
            budget = host.kv_budget_bytes(settings, 1 / copies)
            pools.append(settings.kv_cache_tokens or layout.tokens_within(budget))
            host = host.after_claiming(settings.tensor_parallel * layout.num_bytes(pools[-1]))
        kv_bytes = settings.tensor_parallel * sum(map(layout.num_bytes, pools))
        host_tier_bytes = len(pools) * settings.offload.host_bytes
        host = host.after_claiming(host_tier_bytes)
        total += max(kv_bytes + host_tier_bytes, copies * size.loading_bytes(platform))
        weights = copies * size.weight_bytes(platform)
        findings.append(_judge(size, weights, kv_bytes, min(pools), spare, available, on_gpu=False))
    if not on_host:
        return findings, []
    text = f"{_in_units(total)} at most, with all caches full, of {_in_units(available)} available"
    if total > available:
        return findings, [Finding("FAIL", "Total", text, "serve fewer or smaller models, or smaller caches")]
    return findings, [Finding("ok", "Total", text)]


def _fixed_bytes(size: ModelSize, platform: Platform) -> int:
    """All but the caches."""
    weights = size.weight_bytes(platform) + size.screen_bytes(platform)
    return num_processes(size.settings) * (weights + _PROCESS_BYTES)


def _on_gpu(size: ModelSize, platform: Platform) -> Finding:
    """Each process has a GPU, taken to be like this one."""
    settings, layout, weights = size.settings, size.kv_layout(platform), size.weight_bytes(platform)
    free, total = torch.cuda.mem_get_info(platform.backend.device)
    sharers = models_per_gpu(settings)
    budget = gpu_budget_bytes(max(0, free - weights), total, weights, sharers)
    tokens = settings.kv_cache_tokens or layout.tokens_within(budget)
    available = free // sharers
    return _judge(
        size, weights, layout.num_bytes(tokens), tokens, available - weights, available, on_gpu=True
    )


def _judge(
    size: ModelSize, weights: int, kv_bytes: int, tokens: int, spare: int, available: int, *, on_gpu: bool
) -> Finding:
    settings = size.settings
    text, supply = f"{_in_units(weights)} of weights", f"{_in_units(available)} available"
    if spare <= 0:
        fewer_bits = {"none": "quantization=int8 or int4_k", "int8": "quantization=int4_k"}
        remedies = [
            f"set {fewer_bits[settings.quantization]}" if settings.quantization in fewer_bits else "",
            "raise tensor_parallel" if on_gpu else "",
            "run fewer replicas or ranks" if num_processes(settings) > 1 and not on_gpu else "",
            "free some memory, or choose a smaller model",
        ]
        return Finding(
            "FAIL", "Memory", f"{text} don't fit in the {supply}", ", ".join(filter(None, remedies))
        )
    text += f" and {_in_units(kv_bytes)} of KV, for {tokens:,} tokens, against {supply}"
    if kv_bytes > spare or not tokens:
        return Finding("FAIL", "Memory", text, "lower kv_cache_tokens, or set kv_dtype=int8 or quantization")
    if tokens + -tokens % settings.page_size < size.context_length:
        text += f": too few for one context of {size.context_length:,}"
        fix = "lower max_model_len, or make room with kv_cache_tokens, kv_dtype=int8 or quantization"
        return Finding("FAIL" if settings.max_model_len else "warn", "Memory", text, fix)
    return Finding("ok", "Memory", text)


def _in_units(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:,.2f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
