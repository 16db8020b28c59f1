"""From the states of a text's tokens to its embedding, or to the logits of its labels."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from radixserve.engine.models.pooling_config import PoolingConfig, read_module
from radixserve.engine.models.tensors import Tensors
from radixserve.engine.models.weights import FolderWeights
from radixserve.engine.types.errors import StartupError
from radixserve.kernels.blocks import pack
from radixserve.kernels.interface import Activation, Backend, Norm, Projection

_ACTIVATIONS: dict[str, Activation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
}


class Pooler:
    def __init__(
        self, config: PoolingConfig, classifier: Sequence[Projection | Norm], backend: Backend
    ) -> None:
        self._modes, self._backend = config.modes, backend
        self._head = [pack(part, backend) for part in (*classifier, *map(read_dense, config.dense_folders))]

    def __call__(self, texts: Sequence[tuple[Tensor, int]]) -> Tensor:
        """A float32 row for each text, which is some states and the position of the first.

        Texts are pooled one by one, so that no sum depends on the batch.
        """
        rows = [_pool(mode, states, first) for states, first in texts for mode in self._modes]
        vectors = torch.stack(rows).view(len(texts), -1)
        for part in self._head:
            x = vectors.to(self._backend.dtype)
            vectors = (
                self._backend.normalize(x, part) if isinstance(part, Norm) else self._backend.linear(x, part)
            )
        return vectors.float()


def read_dense(folder: Path) -> Projection:
    config = read_module(folder / "config.json")
    if (name := str(config.get("activation_function", "Tanh")).rpartition(".")[2]) not in _ACTIVATIONS:
        raise StartupError(f"unsupported model: the activation of {folder.name} is {name}")
    tensors = Tensors(FolderWeights([folder / "model.safetensors"], False))
    return tensors.projection(["linear"], [config["out_features"]], config["in_features"], _ACTIVATIONS[name])


def _pool(mode: str, states: Tensor, first: int) -> Tensor:
    if mode in ("cls", "lasttoken"):
        return states[0 if mode == "cls" else -1].float()
    if mode == "max":
        return states.amax(0).float()
    if mode == "weightedmean":
        weights = torch.arange(first + 1, first + len(states) + 1, dtype=torch.float32, device=states.device)
        return (states * weights[:, None]).sum(0) / weights.sum()
    return states.sum(0, dtype=torch.float32).div_(len(states) ** (1 if mode == "mean" else 0.5))
