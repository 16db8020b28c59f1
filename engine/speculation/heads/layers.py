"""The parts that heads are made of, on the target's back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from radixserve.engine.models.tensors import Tensors
from radixserve.engine.speculation.heads.checkpoint import HeadCheckpoint
from radixserve.kernels.blocks import pack
from radixserve.kernels.interface import Backend, Norm, Projection, Quantization

Layer = Callable[[Tensor], Tensor]
Guesses = tuple[Tensor, Tensor]  # for each row: probabilities and their token ids, the likeliest first


@dataclass(frozen=True)
class Readout:
    """From states to tokens. A head may score only some of the vocabulary."""

    logits: Layer
    token_ids: Tensor | None = None  # of each column of the logits

    def guess(self, states: Tensor, count: int) -> Guesses:
        probabilities = self.logits(states).softmax(1)
        if (num_missing := count - probabilities.shape[1]) > 0:
            probabilities = pad(probabilities, (0, num_missing))
        best, columns = probabilities.topk(count)
        return best, columns if self.token_ids is None else self.token_ids[columns % len(self.token_ids)]


@dataclass(frozen=True)
class LayerLoader:
    """Moves a checkpoint's modules to the device."""

    checkpoint: HeadCheckpoint
    backend: Backend
    quantization: Quantization | None

    def linear(self, name: str, outputs: int, inputs: int) -> Layer:
        return self.pack(Tensors(self.checkpoint).projection([name], [outputs], inputs))

    def pack(self, projection: Projection) -> Layer:
        return partial(self.backend.linear, matrix=self.backend.pack_matrix(projection, self.quantization))

    def norm(self, name: str, size: int, eps: float) -> Layer:
        norm = Norm(self.checkpoint.take(f"{name}.weight", size), eps)
        return partial(self.backend.normalize, norm=pack(norm, self.backend))

    def residual_blocks(self, prefix: str, count: int, size: int) -> Layer:
        linears = [self.linear(f"{prefix}.{index}.linear", size, size) for index in range(count)]

        def run(x: Tensor) -> Tensor:
            for linear in linears:
                x = silu(linear(x), inplace=True).add_(x)
            return x

        return run

    def readout(self, weight: Tensor, token_ids: Sequence[int]) -> Readout:
        matrix = self.backend.pack_matrix(weight, self.quantization)
        return Readout(
            partial(self.backend.logits, matrix=matrix), torch.tensor(token_ids, device=self.backend.device)
        )

    def shortlisted_readout(self, name: str, vocab_size: int, inputs: int) -> Readout:
        """The rows that the config's `draft_token_ids` lists, of a matrix over the whole vocabulary."""
        weight = self.checkpoint.take(f"{name}.weight", vocab_size, inputs)
        if not (listed := self.checkpoint.config.get("draft_token_ids")):
            return self.readout(weight, range(vocab_size))
        if not isinstance(listed, list) or not all(type(i) is int and 0 <= i < vocab_size for i in listed):
            self.checkpoint.refuse(f"its draft_token_ids must list token ids below {vocab_size}")
        return self.readout(weight[listed], listed)
