"""What the engine asks of a model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from radixserve.engine.models.config import ModelConfig
from radixserve.kernels.interface import AttentionSpec, Backend, Batch, LayerCache


class LanguageModel(Protocol):
    config: ModelConfig
    backend: Backend
    attention_specs: list[AttentionSpec]  # one for each mixer that has a cache of its own
    weight_bytes: int
    can_be_captured: bool  # in a CUDA graph

    def bind(self, caches: Sequence[LayerCache], tapped_layers: Sequence[int] = ()) -> None:
        """Give each layer its KV. `forward` will also give the input of each of `tapped_layers`."""

    def embed(self, token_ids: Tensor) -> Tensor:
        """A new tensor, with a row for each token."""

    def forward(self, embeddings: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """Store every token's KV, and give the final states of the tokens that `rows` names, or of all."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Contiguous float32, from states that `forward` gave."""
