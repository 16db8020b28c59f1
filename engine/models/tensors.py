"""From a checkpoint's tensors to blocks, whose matrices stay views of the file until they are packed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from radixserve.engine.models.weights import Shapes, Weights, read_matrices
from radixserve.kernels.blocks import Attention, GatedMLP
from radixserve.kernels.formats.codes import CodeFormat
from radixserve.kernels.formats.rows import kernel_format
from radixserve.kernels.interface import (
    PLAIN_ACTIVATIONS,
    Activation,
    AttentionSpec,
    HeadNorms,
    Projection,
    RecurrentSpec,
)

QKV: Sequence[str] = ("q_proj", "k_proj", "v_proj")
GATE_UP: Sequence[str] = ("gate_proj", "up_proj")


@dataclass(frozen=True)
class Tensors:
    """The tensors of one module of a checkpoint."""

    weights: Weights
    prefix: str = ""
    taken: dict[str, int] = field(default_factory=dict)  # the bytes of each, in any module
    formats: set[CodeFormat] = field(default_factory=set)  # of those that are codes
    zeros: tuple[str, ...] = ()  # biases that the architecture lacks, though their neighbours have one

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def at(self, module: str) -> "Tensors":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def take(self, name: str, *shape: int) -> Tensor:
        """As floats, however it is stored."""
        return self._count(self.weights.read({self.prefix + name: shape}))[0]

    def matrix(self, name: str, *shape: int, transposed: bool = False) -> Any:
        """For a `Projection`: a tensor, or `MatrixRows`, which can only be cut and reordered."""
        return self.matrices({name: shape}, transposed)[0]

    def matrices(self, shapes: Shapes, transposed: bool = False) -> list[Any]:
        named = {self.prefix + name: shape for name, shape in shapes.items()}
        return self._count(read_matrices(self.weights, named, transposed))

    def _count(self, tensors: dict[str, Tensor]) -> list[Tensor]:
        self.taken.update({name: tensor.nbytes for name, tensor in tensors.items()})
        self.formats.update(found[0] for found in map(kernel_format, tensors.values()) if found)
        return list(tensors.values())

    def discard(self, name: str, *shape: int) -> None:
        """Pass over a tensor that published checkpoints hold, and that transformers doesn't use either."""
        if name in self:
            read_matrices(self.weights, {self.prefix + name: shape})

    def projection(
        self, modules: Sequence[str], sizes: Sequence[int], inputs: int, gate: Activation | None = None
    ) -> Projection:
        """A part of each size, from a module each or all from one. Biases are taken if there are any."""

        def take(kind: str, read: Callable[..., Any], *rest: int) -> list[Any]:
            if len(modules) == 1:
                return list(read(f"{modules[0]}.{kind}", sum(sizes), *rest).split(list(sizes)))
            return [
                torch.zeros(size) if f"{m}.{kind}" in self.zeros else read(f"{m}.{kind}", size, *rest)
                for m, size in zip(modules, sizes, strict=True)
            ]

        has_bias = gate in (None, *PLAIN_ACTIVATIONS) and any(f"{module}.bias" in self for module in modules)
        parts = tuple(take("weight", self.matrix, inputs))
        return Projection(parts, torch.cat(take("bias", self.take)) if has_bias else None, gate)

    def attention(
        self,
        spec: AttentionSpec,
        size: int,
        modules: Sequence[str] = QKV,
        norms: HeadNorms | None = None,
        inputs: int | None = None,
        output: str = "o_proj",
    ) -> Attention:
        sizes = [count * spec.head_dim for count in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]
        qkv = self.projection(modules, sizes, inputs or size)
        return Attention(spec, qkv, self.projection([output], [size], sizes[0]), norms)

    def gated_mlp(
        self,
        size: int,
        width: int,
        activation: Activation,
        modules: Sequence[str] = GATE_UP,
        down: str = "down_proj",
    ) -> GatedMLP:
        gate_up = self.projection(
            modules, [width] * (1 if activation in PLAIN_ACTIVATIONS else 2), size, activation
        )
        return GatedMLP(gate_up, self.projection([down], [size], width))

    def convolution(self, module: str, spec: RecurrentSpec) -> tuple[Tensor, Tensor | None]:
        """Its taps, and any bias."""
        taps, bias = self.take(f"{module}.weight", spec.channels, 1, spec.conv_width), f"{module}.bias"
        return taps[:, 0].T, self.take(bias, spec.channels) if bias in self else None
