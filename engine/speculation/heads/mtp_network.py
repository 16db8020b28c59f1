"""The layer for multi-token prediction that Qwen3.5, DeepSeek and GLM checkpoints carry."""

from collections.abc import Sequence

import torch
from torch import Tensor

from radixserve.engine.models.decoder import Decoder
from radixserve.engine.models.tensors import Tensors
from radixserve.engine.speculation.heads.layers import Guesses, Readout
from radixserve.engine.types.errors import StartupError
from radixserve.kernels import blocks
from radixserve.kernels.interface import Batch, LayerCache, Quantization


class MtpNetwork:
    """As `EagleNetwork`. It shares the target's embeddings and output head, and repeats its first layer."""

    tapped_layers = ()

    def __init__(
        self, tensors: Tensors, target: Decoder, context_length: int, quantization: Quantization | None
    ) -> None:
        family, config, backend = target.config.family, target.config.pretrained, target.backend
        assert family is not None
        index, size = config.num_hidden_layers, config.hidden_size
        if "mtp.fc.weight" in tensors:
            own, layer = tensors.at("mtp"), tensors.at("mtp.layers.0")
            names = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
        elif f"model.layers.{index}.eh_proj.weight" in tensors:
            own = layer = tensors.at(f"model.layers.{index}")
            names = "eh_proj", "enorm", "hnorm", "shared_head.norm"
        else:
            raise StartupError(
                "setting speculative.method: this checkpoint carries no MTP head: it has neither "
                f"mtp.fc.weight nor model.layers.{index}.eh_proj.weight"
            )
        self._backend, self._target, self._readout = backend, target, Readout(target.logits)
        self.spec = family.mixer_spec("full_attention", context_length, backend.device)
        self._layer = blocks.pack(family.layer(layer, index, self.spec), backend, quantization)
        self._fusion = backend.pack_matrix(own.projection(names[:1], [size], 2 * size), quantization)
        norms = (blocks.pack(family.norm(own, name), backend) for name in names[1:])
        self._embedding_norm, self._state_norm, self._final_norm = norms

    def bind(self, caches: Sequence[LayerCache]) -> None:
        self._stack = blocks.stack(self._backend, [self._layer], caches)

    def read_target(self, hidden: Tensor) -> Tensor:
        return hidden

    def advance(self, states: Tensor, token_ids: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        norm = self._backend.normalize
        parts = [norm(self._target.embed(token_ids), self._embedding_norm), norm(states, self._state_norm)]
        states = self._stack(self._backend.linear(torch.cat(parts, 1), self._fusion), batch, rows)
        return norm(states, self._final_norm) if len(states) else states

    def guess(self, states: Tensor, count: int) -> Guesses:
        return self._readout.guess(states, count)
