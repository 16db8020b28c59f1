"""The parts that heads are made of, on the target's back end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from radixserve.engine.speculation.heads.checkpoint import HeadCheckpoint
from radixserve.kernels.interface import Backend, Quantization

Layer = Callable[[Tensor], Tensor]
Guesses = Sequence[tuple[int, float]]  # token ids and their probabilities, the likeliest first


@dataclass(frozen=True)
class Readout:
    """From states to tokens. A head may score only some of the vocabulary."""

    logits: Layer
    token_ids: Sequence[int]  # of each column of the logits

    def guess(self, states: Tensor, count: int) -> list[Guesses]:
        best = self.logits(states).softmax(1).topk(min(count, len(self.token_ids)))
        return [
            [(self.token_ids[column], probability) for column, probability in zip(*row, strict=True)]
            for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]


@dataclass(frozen=True)
class LayerLoader:
    """Moves a checkpoint's modules to the device."""

    checkpoint: HeadCheckpoint
    backend: Backend[Any, Any]
    quantization: Quantization | None

    def linear(self, name: str, outputs: int, inputs: int) -> Layer:
        return self.pack(*self.read({name: outputs}, inputs))

    def read(self, outputs: Mapping[str, int], inputs: int) -> tuple[Tensor, Tensor | None]:
        """The weights and biases of linear modules that share their input, end to end."""
        take = self.checkpoint.take
        weight = torch.cat([take(f"{name}.weight", size, inputs) for name, size in outputs.items()])
        if not any(f"{name}.bias" in self.checkpoint.tensors for name in outputs):
            return weight, None
        return weight, torch.cat([take(f"{name}.bias", size) for name, size in outputs.items()])

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Layer:
        product = partial(self.backend.linear, matrix=self.backend.pack_matrix(weight, self.quantization))
        if bias is None:
            return product
        offset = bias.to(self.backend.device, self.backend.dtype, copy=True)
        return lambda x: product(x).add_(offset)

    def norm(self, name: str, size: int, eps: float) -> Layer:
        weight = self.checkpoint.take(f"{name}.weight", size).to(
            self.backend.device, torch.float32, copy=True
        )
        return partial(self.backend.rms_norm, weight=weight, eps=eps)

    def residual_blocks(self, prefix: str, count: int, size: int) -> Layer:
        linears = [self.linear(f"{prefix}.{index}.linear", size, size) for index in range(count)]

        def run(x: Tensor) -> Tensor:
            for linear in linears:
                x = silu(linear(x), inplace=True).add_(x)
            return x

        return run

    def readout(self, weight: Tensor, token_ids: Sequence[int]) -> Readout:
        matrix = self.backend.pack_matrix(weight, self.quantization)
        return Readout(partial(self.backend.logits, matrix=matrix), token_ids)

    def shortlisted_readout(self, name: str, vocab_size: int, inputs: int) -> Readout:
        """The rows that the config's `draft_token_ids` lists, of a matrix over the whole vocabulary."""
        weight = self.checkpoint.take(f"{name}.weight", vocab_size, inputs)
        if not (listed := self.checkpoint.config.get("draft_token_ids")):
            return self.readout(weight, range(vocab_size))
        if not isinstance(listed, list) or not all(type(i) is int and 0 <= i < vocab_size for i in listed):
            self.checkpoint.refuse(f"its draft_token_ids must list token ids below {vocab_size}")
        return self.readout(weight[listed], listed)
