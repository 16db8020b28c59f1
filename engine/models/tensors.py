"""From a checkpoint's tensors to blocks, whose matrices stay views of the file until they are packed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from radixserve.engine.models.weights import Shapes, Weights
from radixserve.kernels.blocks import Attention, GatedMLP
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
    zeros: tuple[str, ...] = ()  # biases that the architecture lacks, though their neighbours have one

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def at(self, module: str) -> "Tensors":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def take(self, name: str, *shape: int) -> Tensor:
        return self.take_all({name: shape})[0]

    def take_all(self, shapes: Shapes) -> list[Tensor]:
        tensors = self.weights.read({self.prefix + name: shape for name, shape in shapes.items()})
        self.taken.update({name: tensor.nbytes for name, tensor in tensors.items()})
        return list(tensors.values())

    def discard(self, name: str, *shape: int) -> None:
        """Pass over a tensor that published checkpoints hold, and that transformers doesn't use either."""
        if name in self:
            self.weights.read({self.prefix + name: shape})

    def projection(
        self, modules: Sequence[str], sizes: Sequence[int], inputs: int, gate: Activation | None = None
    ) -> Projection:
        """A part of each size, from a module each or all from one. Biases are taken if there are any."""

        def take(kind: str, *rest: int) -> list[Tensor]:
            if len(modules) == 1:
                return list(self.take(f"{modules[0]}.{kind}", sum(sizes), *rest).split(list(sizes)))
            return [
                torch.zeros(size) if f"{m}.{kind}" in self.zeros else self.take(f"{m}.{kind}", size, *rest)
                for m, size in zip(modules, sizes, strict=True)
            ]

        has_bias = gate in (None, *PLAIN_ACTIVATIONS) and any(f"{module}.bias" in self for module in modules)
        return Projection(tuple(take("weight", inputs)), torch.cat(take("bias")) if has_bias else None, gate)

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
