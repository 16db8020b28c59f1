"""Per-layer embeddings: for each token, a small vector that each layer takes in beside the hidden state."""

from torch import Tensor

from radixserve.engine.models.families.base import Family
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels.blocks import pack
from radixserve.kernels.interface import Backend, Norm, Quantization


class PerLayerEmbeddings:
    """Each is a row of a table of its own, plus a projection of the token's ordinary embedding."""

    def __init__(
        self, family: Family, tensors: Tensors, backend: Backend, quantization: Quantization | None
    ) -> None:
        config, self._backend, self._size = family.config, backend, family.per_layer_size
        width = config.num_hidden_layers * self._size
        num_rows = max(config.vocab_size, config.vocab_size_per_layer_input)
        table = tensors.matrix("embed_tokens_per_layer.weight", num_rows, width)
        projection = tensors.matrix("per_layer_model_projection.weight", width, config.hidden_size)
        self._table = backend.pack_matrix(table, quantization and "int8")
        self._projection = backend.pack_matrix(projection, quantization and "int8")
        self._norm: Norm = pack(family.norm(tensors, "per_layer_projection_norm", self._size), backend)

    def __call__(self, token_ids: Tensor, embeddings: Tensor) -> Tensor:
        """A row for each token, with the layers' vectors end to end."""
        backend = self._backend
        projected = backend.linear(embeddings, self._projection).mul_(embeddings.shape[1] ** -0.5)
        normed = backend.normalize(projected.view(-1, self._size), self._norm).view_as(projected)
        return normed.add_(backend.embed(token_ids, self._table).mul_(self._size**0.5)).mul_(2**-0.5)
