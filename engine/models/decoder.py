"""The one decoder that every family runs on."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.layers import Layers
from radixserve.engine.models.tensors import Tensors
from radixserve.engine.models.weights import Weights
from radixserve.kernels.blocks import pack
from radixserve.kernels.interface import Backend, Batch, LayerCache, LayerStack, Matrix, Norm, Quantization

_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Decoder:
    """Loads a checkpoint onto a back end. Its layers run once `bind` has given them somewhere for KV."""

    can_be_captured = True

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        backend: Backend,
        layers: Layers,
        quantization: Quantization | None = None,
    ) -> None:
        assert config.family is not None
        self.config = config
        self.backend = backend
        self.attention_specs, self.num_layers = layers.attention_specs, len(layers)
        self._family, tensors = config.family, Tensors(weights)
        self._hidden_size = config.pretrained.hidden_size

        def load_table(name: str) -> Matrix:
            # Four bits cost the output head far more accuracy than they cost a layer.
            return backend.pack_matrix(
                tensors.take(name, config.vocab_size, self._hidden_size), quantization and "int8"
            )

        only_head = config.ties_embeddings and _EMBEDDINGS not in weights and _HEAD in weights
        self._embeddings = load_table(_HEAD if only_head else _EMBEDDINGS)
        self._head = self._embeddings if only_head or _shares_head(config, weights) else load_table(_HEAD)
        self._final_norm: Norm = pack(config.family.norm(tensors, "model.norm"), backend)
        self.weight_bytes = layers.weight_bytes + sum(tensors.taken.values())  # as the checkpoint stores them
        self._layers = layers
        self._stacks: list[LayerStack | None] = []

    def bind(self, caches: Sequence[LayerCache], tapped_layers: Sequence[int] = ()) -> None:
        """`forward` will also give the input of each of `tapped_layers`, which are in ascending order.

        The layer after the last stands for the final norm.
        """
        num_layers = self.num_layers
        self._taps_final_norm = num_layers in tapped_layers
        bounds = pairwise([0, *(layer for layer in tapped_layers if layer < num_layers), num_layers])
        self._stacks = [self._layers.stack(a, b, caches) if a < b else None for a, b in bounds]

    def embed(self, token_ids: Tensor) -> Tensor:
        embeddings, scale = self.backend.embed(token_ids, self._embeddings), self._family.embedding_scale
        return embeddings if scale == 1 else embeddings.mul_(scale)

    def forward(self, embeddings: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """The final hidden states of the tokens that `rows` names, or of all, and their taps beside them."""
        hidden, taps = embeddings, []
        *earlier, last = self._stacks
        for stack in earlier:
            hidden = stack(hidden, batch) if stack else hidden
            taps.append(hidden.clone() if rows is None else hidden[rows])
        assert last is not None
        hidden = last(hidden, batch, rows)
        taps += [hidden] if self._taps_final_norm else []
        hidden = self.backend.rms_norm(hidden, self._final_norm)
        return torch.cat([hidden, *taps], dim=1) if taps else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        if hidden.shape[1] > self._hidden_size:
            hidden = hidden[:, : self._hidden_size].contiguous()  # without the taps
        logits = self.backend.logits(hidden, self._head)
        if (divisor := self._family.logit_divisor) != 1:
            logits.div_(divisor)
        return logits.div_(cap).tanh_().mul_(cap) if (cap := self._family.logit_cap) else logits


def _shares_head(config: ModelConfig, weights: Weights) -> bool:
    """A fine-tuned checkpoint may store a head of its own, though its config still calls it tied."""
    if not config.ties_embeddings or _HEAD not in weights:
        return config.ties_embeddings
    shape = (config.vocab_size, config.pretrained.hidden_size)
    tables = weights.read(dict.fromkeys((_EMBEDDINGS, _HEAD), shape))
    return torch.equal(*tables.values())
