"""What the engine asks of a model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from radixserve.engine.models.config import ModelConfig
from radixserve.kernels.interface import Backend, Batch, LayerCache, MixerSpec


class LanguageModel(Protocol):
    config: ModelConfig
    backend: Backend
    weight_bytes: int
    can_be_captured: bool  # in a CUDA graph

    @property
    def mixer_specs(self) -> Sequence[MixerSpec]:
        """One for each mixer that has a cache of its own."""

    def bind(self, caches: Sequence[LayerCache], tapped_layers: Sequence[int] = ()) -> None:
        """Give each layer its KV. `forward` will also give the input of each of `tapped_layers`."""

    def embed(self, token_ids: Tensor) -> Tensor:
        """A new tensor, with a row for each token."""

    def embed_inputs(self, token_ids: Tensor, images: Sequence[tuple[Tensor, Tensor]] = ()) -> Tensor:
        """What `forward` takes: the embeddings, and beside them anything else that the layers need.

        Each of `images` is some rows of the batch, and the features that fill them.
        """

    def forward(self, embeddings: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """Store every token's KV, and give the final states of the tokens that `rows` names, or of all."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Contiguous float32, from states that `forward` gave."""
