"""The one decoder that every family runs on."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.weights import Weights
from radixserve.engine.vision.encoder import ImageEncoder
from radixserve.kernels.interface import (
    AttentionSpec,
    Backend,
    Batch,
    LayerCache,
    LayerStack,
    LayerWeights,
    Quantization,
)


class Decoder:
    """Loads a checkpoint onto a back end. Its layers run once `bind` has given them somewhere for KV."""

    can_be_captured = True
    image_encoder: ImageEncoder | None = None

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        backend: Backend[Any, Any],
        context_length: int,
        quantization: Quantization | None = None,
    ) -> None:
        assert config.family is not None
        self.config = config
        self._family = config.family
        self.backend = backend
        self.attention_specs = config.attention_specs(context_length, backend.device)
        self.weight_bytes = 0  # as the checkpoint stores them
        pretrained = config.pretrained
        hidden_size = pretrained.hidden_size
        self._norm_eps = pretrained.rms_norm_eps
        self._embedding_scale = hidden_size**0.5 if config.family.scales_embeddings else None
        self._logit_cap = getattr(pretrained, "final_logit_softcapping", None)

        def read(name: str, *shape: int) -> Tensor:
            return self._read(weights, {name: shape})[name]

        def load_table(name: str) -> Any:
            # Four bits cost the output head far more accuracy than they cost a layer.
            return backend.pack_matrix(read(name, config.vocab_size, hidden_size), quantization and "int8")

        self._embeddings = load_table("model.embed_tokens.weight")
        self._head = self._embeddings if _shares_head(config, weights) else load_table("lm_head.weight")
        self._final_norm = self._norm_weight(read("model.norm.weight", hidden_size)).to(backend.device)
        self._layers = [
            backend.pack_layer(self._read_layer(weights, f"model.layers.{index}", spec), quantization)
            for index, spec in enumerate(self.attention_specs)
        ]
        self._stacks: list[LayerStack | None] = []

    def bind(self, caches: Sequence[LayerCache], tapped_layers: Sequence[int] = ()) -> None:
        """`forward` will also give the input of each of `tapped_layers`, which are in ascending order."""
        bounds = pairwise([0, *tapped_layers, len(self._layers)])
        self._stacks = [
            self.backend.stack(self._layers[a:b], caches[a:b]) if a < b else None for a, b in bounds
        ]

    def embed(self, token_ids: Tensor) -> Tensor:
        embeddings = self.backend.embed(token_ids, self._embeddings)
        return embeddings.mul_(self._embedding_scale) if self._embedding_scale else embeddings

    def forward(self, embeddings: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """The final hidden states of the tokens that `rows` names, or of all, and their taps beside them."""
        hidden, taps = embeddings, []
        *earlier, last = self._stacks
        for stack in earlier:
            hidden = stack(hidden, batch) if stack else hidden
            taps.append(hidden.clone() if rows is None else hidden[rows])
        assert last is not None
        hidden = self.backend.rms_norm(last(hidden, batch, rows), self._final_norm, self._norm_eps)
        return torch.cat([hidden, *taps], dim=1) if taps else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        if hidden.shape[1] > len(self._final_norm):
            hidden = hidden[:, : len(self._final_norm)].contiguous()  # without the taps
        logits = self.backend.logits(hidden, self._head)
        return logits.div_(self._logit_cap).tanh_().mul_(self._logit_cap) if self._logit_cap else logits

    def _read(self, weights: Weights, shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
        tensors = weights.read(shapes)
        self.weight_bytes += sum(tensor.nbytes for tensor in tensors.values())
        return tensors

    def _norm_weight(self, stored: Tensor) -> Tensor:
        return stored.float() + self._family.norm_offset

    def _read_layer(self, weights: Weights, prefix: str, spec: AttentionSpec) -> LayerWeights:
        field_shapes = _field_shapes(self.config.pretrained, spec)
        module_fields: dict[str, list[str]] = {}
        for name, module in self._family.modules.items():
            module_fields.setdefault(f"{prefix}.{module}", []).append(name)

        shapes: dict[str, tuple[int, ...]] = {}
        for module, names in module_fields.items():
            num_rows = sum(field_shapes[name][0] for name in names)
            shapes[f"{module}.weight"] = (num_rows, *field_shapes[names[0]][1:])
            if f"{module}.bias" in weights:
                shapes[f"{module}.bias"] = (num_rows,)
        tensors = self._read(weights, shapes)

        fields: dict[str, Any] = {}
        biases: dict[str, Tensor] = {}
        for module, names in module_fields.items():
            sizes = [field_shapes[name][0] for name in names]
            for name, part in zip(names, tensors[f"{module}.weight"].split(sizes), strict=True):
                fields[name] = self._norm_weight(part) if part.ndim == 1 else part
            if (bias := tensors.get(f"{module}.bias")) is not None:
                biases.update(zip(names, bias.to(torch.float32, copy=True).split(sizes), strict=True))
        if "query" in biases:
            fields["qkv_bias"] = torch.cat([biases["query"], biases["key"], biases["value"]])
        return LayerWeights(
            spec, self.config.activation, self._norm_eps, output_bias=biases.get("output"), **fields
        )


def _shares_head(config: ModelConfig, weights: Weights) -> bool:
    """A fine-tuned checkpoint may store a head of its own, though its config still calls it tied."""
    if not config.ties_embeddings or "lm_head.weight" not in weights:
        return config.ties_embeddings
    shape = (config.vocab_size, config.pretrained.hidden_size)
    tables = weights.read(dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), shape))
    return torch.equal(*tables.values())


def _field_shapes(config: Any, spec: AttentionSpec) -> dict[str, tuple[int, ...]]:
    hidden, mlp = config.hidden_size, config.intermediate_size
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    return {
        "query": (queries, hidden),
        "output": (hidden, queries),
        "down": (hidden, mlp),
        **dict.fromkeys(("key", "value"), (keys, hidden)),
        **dict.fromkeys(("gate", "up"), (mlp, hidden)),
        **dict.fromkeys(("query_norm", "key_norm"), (spec.head_dim,)),
        **dict.fromkeys(
            ("attention_norm", "attention_output_norm", "mlp_norm", "mlp_output_norm"), (hidden,)
        ),
    }
