"""How long a workload would take at the processor's ceilings."""

from dataclasses import dataclass
from pathlib import Path

import torch
from ceilings import operation_rate, read_rate

from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.loading import quantization_of
from radixserve.engine.runner.platform import choose_platform
from radixserve.engine.types.settings import Settings, parse_settings
from radixserve.handler.cli.bench.workloads import STANDARD_WORKLOADS
from radixserve.handler.cli.model_size import ModelSize

from .rows import Row


@dataclass(frozen=True)
class Costs:
    """Of a dense model, in numbers."""

    layer_weights: int
    head_weights: int
    position_products: int  # the multiply-adds of one token's look at one position
    position_kv: int

    @classmethod
    def of(cls, config: ModelConfig) -> "Costs":
        model = config.pretrained
        queries, keys = (n * model.head_dim for n in (model.num_attention_heads, model.num_key_value_heads))
        layer = model.hidden_size * (2 * queries + 2 * keys + 3 * model.intermediate_size)
        layers = model.num_hidden_layers
        return cls(
            layers * layer, model.hidden_size * model.vocab_size, layers * 2 * queries, layers * 2 * keys
        )

    def prompt_operations(self, start: int, stop: int) -> float:
        return (stop - start) * (2 * self.layer_weights + (start + stop + 1) * self.position_products)


def cpu_settings(model: Path, assignments: list[str]) -> Settings:
    return parse_settings(
        {"model": model, "device": "cpu", **dict(each.split("=", 1) for each in assignments)}
    )


def limit_seconds(
    checkpoint: Path, row: Row, assignments: list[str], shared_file: Path | None = None
) -> float:
    """A step takes the longer of its bytes and its operations. Each prefix is computed, and read, once."""
    config, work = ModelConfig.read(checkpoint), STANDARD_WORKLOADS[row.workload]
    settings = cpu_settings(checkpoint, assignments)
    platform = choose_platform(settings, config)
    is_quantized = shared_file is not None or settings.quantization != "none"
    precision = platform.backend.precision
    precision = "int16" if is_quantized and precision == "float32" else precision
    costs, reading, computing = Costs.of(config), read_rate(), operation_rate(precision)
    weights, shared = costs.layer_weights + costs.head_weights, work.num_prefixes * work.prefix_tokens
    # `int4_k` takes somewhat more than `int4`, so its share of the limit is understated.
    quantization = "int4" if settings.quantization == "int4_k" else quantization_of(settings)
    width = platform.bytes_per_weight(config.dtype, quantization)
    weight_bytes = shared_file.stat().st_size if shared_file else weights * width
    size = ModelSize(cpu_settings(shared_file or checkpoint, assignments))
    head_width = size.head_block_format.bytes_per_weight if size.head_block_format else width
    copy = size.screen_bytes(platform)
    if copy and work.clients == 1:  # the other workloads have too many sequences for it
        weight_bytes += copy - costs.head_weights * head_width  # read in place of the head

    def step(operations: float, positions: int) -> float:
        num_bytes = weight_bytes + positions * costs.position_kv * getattr(torch, platform.kv_dtype).itemsize
        return max(num_bytes / reading, (operations + 2 * work.clients * costs.head_weights) / computing)

    length = work.prefix_tokens + work.unique_tokens
    wave = step(work.clients * costs.prompt_operations(work.prefix_tokens, length), shared)
    for position in range(length, length + work.output_tokens - 1):
        own = work.clients * (position - work.prefix_tokens)
        wave += step(work.clients * costs.prompt_operations(position, position + 1), shared + own)
    prefixes = work.num_prefixes * costs.prompt_operations(0, work.prefix_tokens) / computing
    return prefixes + wave * work.num_requests / work.clients
