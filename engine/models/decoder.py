"""The one decoder that every family runs on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.layers import Layers
from radixserve.engine.models.per_layer import PerLayerEmbeddings
from radixserve.engine.models.tensors import Tensors
from radixserve.engine.models.weights import Weights
from radixserve.kernels.blocks import pack
from radixserve.kernels.interface import Backend, Batch, GreedyLogits, LayerCache, Matrix, Norm, Quantization

_HEAD = "lm_head.weight"


class Decoder:
    """Loads a checkpoint onto a back end. Its layers run once `bind` has given them somewhere for KV."""

    can_be_captured = True

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        backend: Backend,
        load_layers: Callable[[], Layers],
        quantization: Quantization | None = None,
    ) -> None:
        assert config.family is not None
        self.config = config
        self.backend = backend
        self._family, tensors = config.family, Tensors(weights)
        self._hidden_size = config.pretrained.hidden_size

        def load_table(name: str) -> Matrix:
            # Four bits cost the output head far more accuracy than they cost a layer.
            return backend.pack_matrix(
                tensors.matrix(name, config.vocab_size, self._hidden_size), quantization and "int8"
            )

        only_head = config.ties_embeddings and config.family.embeddings not in weights and _HEAD in weights
        self._embeddings = load_table(_HEAD if only_head else config.family.embeddings)
        self._head = (
            self._embeddings
            if only_head or not config.generates or _shares_head(config, weights, config.family.embeddings)
            else load_table(_HEAD)
        )
        self._final_norm: Norm = pack(config.family.norm(tensors, config.family.final_norm), backend)
        self._per_layer = None
        if config.family.per_layer_size:
            self._per_layer = PerLayerEmbeddings(config.family, tensors.at("model"), backend, quantization)
        # The layers come last: a table is mapped whole while it is packed, which would add to their peak.
        layers = load_layers()
        self.mixer_specs, self.num_layers = layers.mixer_specs, len(layers)
        self.weight_bytes = layers.weight_bytes + sum(tensors.taken.values())  # as the checkpoint stores them
        self.code_formats = layers.code_formats | tensors.formats
        self._layers, self.adapted = layers, layers.adapted

    def bind(self, caches: Sequence[LayerCache], tapped_layers: Sequence[int] = ()) -> None:
        """`forward` will also give the input of each of `tapped_layers`, which are in ascending order.

        The layer after the last stands for the final norm.
        """
        self._bound = self._layers.bind(caches, tapped_layers)

    def embed(self, token_ids: Tensor) -> Tensor:
        embeddings, scale = self.backend.embed(token_ids, self._embeddings), self._family.embedding_scale
        return embeddings if scale == 1 else embeddings.mul_(scale)

    def embed_inputs(self, token_ids: Tensor, images: Sequence[tuple[Tensor, Tensor]] = ()) -> Tensor:
        inputs = self.embed(token_ids)
        if images:  # which may bring further features beside their embeddings
            inputs = torch.nn.functional.pad(inputs, (0, images[0][1].shape[1] - self._hidden_size))
        for rows, features in images:
            inputs[rows] = features
        if self._per_layer is None:
            return inputs
        for rows, _ in images:
            token_ids = token_ids.index_fill(0, rows.long(), self.config.pretrained.pad_token_id)
        return torch.cat([inputs, self._per_layer(token_ids, inputs)], 1)

    def forward(self, embeddings: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """The final hidden states of the tokens that `rows` names, or of all, and their taps beside them."""
        hidden, taps = self._bound(embeddings, batch, rows)
        hidden = self.backend.normalize(hidden, self._final_norm)
        return torch.cat([hidden, *taps], dim=1) if taps else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._through_head(partial(self.backend.logits, matrix=self._head), hidden)

    def greedy_logits(self, make: Callable[[Matrix], GreedyLogits | None]) -> GreedyLogits | None:
        """What can stand in for `logits` where only the likeliest token counts."""
        if (screened := make(self._head)) is None:
            return None
        return replace(screened, compute=partial(self._through_head, screened.compute))

    def _through_head(self, multiply: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        if hidden.shape[1] > self._hidden_size:
            hidden = hidden[:, : self._hidden_size].contiguous()  # without the taps
        logits = multiply(hidden)
        if (divisor := self._family.logit_divisor) != 1:
            logits.div_(divisor)
        return logits.div_(cap).tanh_().mul_(cap) if (cap := self._family.logit_cap) else logits


def _shares_head(config: ModelConfig, weights: Weights, embeddings: str) -> bool:
    """A fine-tuned checkpoint may store a head of its own, though its config still calls it tied."""
    if not config.ties_embeddings or _HEAD not in weights:
        return config.ties_embeddings
    shape = (config.vocab_size, config.pretrained.hidden_size)
    tables = weights.read(dict.fromkeys((embeddings, _HEAD), shape))
    return torch.equal(*tables.values())
