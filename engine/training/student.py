"""A head in training: a torch module that predicts the target's final states."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from radixserve.engine.training.examples import Examples
from radixserve.engine.training.optimizer import Dense, damped_inverse
from radixserve.engine.training.teacher import Target

# Heads learn the target's distribution sharpened, as a draft should be its likeliest token.
TEMPERATURE = 0.7

Export = tuple[dict[str, Any], dict[str, Tensor]]  # a config and tensors, in the method's public format


class Student(nn.Module, ABC):
    """Its output matrix is the target's own times a small learnt one, so it knows tokens it never saw."""

    file_name: ClassVar[str] = "model.safetensors"
    state_scale: Tensor  # the spread of the target's final states

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.vocab_size, self.size = target.head.shape
        self.register_buffer("state_scale", torch.ones(()))

    @abstractmethod
    def features(self, examples: Examples) -> list[Tensor]:
        """What the output matrix gets, at each depth."""

    @abstractmethod
    def output(self, depth: int) -> Dense:
        """From features to the target's final state."""

    @abstractmethod
    def export(self, token_ids: Sequence[int]) -> Export:
        """A head that drafts from these tokens."""

    @abstractmethod
    def _initialize_layers(self, examples: Examples) -> None: ...

    def forward(self, examples: Examples) -> list[Tensor]:
        return [
            self.output(depth)(each) * self.state_scale for depth, each in enumerate(self.features(examples))
        ]

    @torch.no_grad()
    def initialize(self, examples: Examples) -> None:
        """Start from what least squares can give, which would take many steps to learn."""
        self.state_scale.copy_(examples.final[examples.roots].var(0, correction=0).mean().sqrt() + 1e-6)
        self._initialize_layers(examples)
        for depth, features in reversed(list(enumerate(self.features(examples)))):
            wanted = examples.final[examples.roots_at(depth) + depth + 1] / self.state_scale
            self.output(depth).assign(regress(features, wanted))

    def _output_rows(self, depth: int, token_ids: Sequence[int] | slice = slice(None)) -> Tensor:
        return self.target.head[token_ids] @ (self.output(depth).weight.data * self.state_scale / TEMPERATURE)


def regress(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The matrix [outputs, inputs] of a ridge regression."""
    return outputs.T @ inputs / len(inputs) @ damped_inverse(inputs.T @ inputs / len(inputs), 0.02)


def whiten(rows: Tensor) -> Tensor:
    """A matrix that gives the rows' principal components at about unit size, the largest first.

    The rows aren't centred, so the first component is mostly their mean.
    """
    variances, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
    floor = 0.2 * variances.median().clamp(min=0) + 1e-5 * variances.mean()
    columns: Tensor = directions / (variances.clamp(min=0) + floor).sqrt()
    return columns.T.flip(0)
