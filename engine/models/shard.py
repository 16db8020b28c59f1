"""The part of each decoder layer that one tensor-parallel rank holds."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from radixserve.engine.models.config import ModelConfig
from radixserve.engine.types.errors import StartupError
from radixserve.kernels.interface import AttentionSpec, LayerWeights


@dataclass(frozen=True)
class Shard:
    """An equal run of the query heads, the KV heads that they read, and an equal run of the MLP."""

    rank: int
    size: int

    def of_layer(self, whole: LayerWeights) -> LayerWeights:
        """The matrices are views, so the rest of a mapped checkpoint is never read."""
        spec = whole.attention
        num_kv_parts = min(self.size, spec.num_kv_heads)  # with fewer heads than ranks, neighbours share one

        def own(tensor: Tensor, dimension: int = 0) -> Tensor:
            return tensor.chunk(self.size, dimension)[self.rank]

        def own_kv(tensor: Tensor) -> Tensor:
            return tensor.chunk(num_kv_parts)[self.rank * num_kv_parts // self.size]

        qkv_bias = None
        if whole.qkv_bias is not None:
            query, key, value = whole.qkv_bias.split([len(whole.query), len(whole.key), len(whole.value)])
            qkv_bias = torch.cat([own(query), own_kv(key), own_kv(value)])
        return replace(
            whole,
            attention=self.of_attention(spec),
            query=own(whole.query),
            key=own_kv(whole.key),
            value=own_kv(whole.value),
            qkv_bias=qkv_bias,
            output=own(whole.output, 1),
            gate=own(whole.gate),
            up=own(whole.up),
            down=own(whole.down, 1),
        )

    def of_attention(self, whole: AttentionSpec) -> AttentionSpec:
        num_kv_heads = max(1, whole.num_kv_heads // self.size)
        return replace(whole, num_heads=whole.num_heads // self.size, num_kv_heads=num_kv_heads)


def check_divides(config: ModelConfig, size: int) -> None:
    """Refuse a model that can't be cut into `size` shards."""
    model = config.pretrained
    if config.family is None:
        raise StartupError(
            "setting tensor_parallel: needs the built-in decoder, "
            f"but {model.model_type} runs on transformers' modelling code"
        )
    heads, kv_heads, mlp = model.num_attention_heads, model.num_key_value_heads, model.intermediate_size
    sizes = [n for n in range(1, heads + 1) if not (heads % n or mlp % n or (kv_heads % n and n % kv_heads))]
    if size not in sizes:
        raise StartupError(
            f"setting tensor_parallel: {size} doesn't divide this model's {heads} attention heads, "
            f"{kv_heads} KV heads and MLP of width {mlp}; the sizes that do are {', '.join(map(str, sizes))}"
        )
