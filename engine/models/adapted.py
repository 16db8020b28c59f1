"""Which matrices LoRA adapters can change, and the room for their updates beside the packed layers.

A family cuts, joins and reorders a checkpoint's matrices. Run on stand-ins that hold only rows' numbers, it
shows where each row goes, so adapters need nothing of their own from a family or from tensor parallelism.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from radixserve.engine.models.families.base import Family
from radixserve.engine.models.tensors import Tensors
from radixserve.engine.models.weights import Checkpoint, Shapes, Weights
from radixserve.kernels.blocks import Layer
from radixserve.kernels.experts import MixtureOfExperts
from radixserve.kernels.formats.rows import MatrixRows
from radixserve.kernels.interface import Adapted, AdapterSlots, Backend, LowRank, Projection

# By the name of the matrix that each changes: down [rank, inputs], and up [outputs, rank], already scaled.
Updates = Mapping[str, tuple[Tensor, Tensor]]


class AdapterRoom(NamedTuple):
    num_slots: int
    max_rank: int


@dataclass(frozen=True, eq=False)
class _NamedRows(MatrixRows):
    name: str
    whole_shape: tuple[int, ...]


class _StandIns(Checkpoint):
    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def read(self, shapes: Shapes) -> dict[str, Tensor]:
        return self._weights.read(shapes)

    def read_matrices(self, shapes: Shapes, transposed: bool = False) -> dict[str, Any]:
        return {
            name: _NamedRows(torch.arange(shape[-2]).expand(shape[:-1]), range(shape[-1]), name, shape)
            for name, shape in shapes.items()
        }


def trace_layer(family: Family, weights: Weights, index: int, spec: Any) -> Layer:
    return family.layer(Tensors(_StandIns(weights)).at(f"model.layers.{index}"), index, spec)


def adaptable_shapes(family: Family, weights: Weights) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for index, spec in enumerate(family.layer_specs(1, torch.device("cpu"))):
        traced = trace_layer(family, weights, index, spec)
        _map_matrices(
            traced, traced, lambda _, own: shapes.update({p.name: p.whole_shape for p in own.parts})
        )
    return shapes


def _map_matrices(packed: Any, traced: Any, change: Callable[[Any, Projection], Any]) -> Any:
    """Of a layer in its two forms, but for its routed experts."""
    if isinstance(traced, Projection):
        return change(packed, traced)
    if isinstance(traced, Layer):
        return Layer(*(_map_matrices(*pair, change) for pair in zip(packed, traced, strict=True)))
    if isinstance(traced, MixtureOfExperts):
        return replace(packed, shared=_map_matrices(packed.shared, traced.shared, change))
    if not is_dataclass(type(traced)) or not isinstance(traced, type(packed)):
        return packed
    parts = {name: _map_matrices(getattr(packed, name), each, change) for name, each in vars(traced).items()}
    return (
        replace(packed, **parts)
        if any(each is not getattr(packed, name) for name, each in parts.items())
        else packed
    )


class _Target(NamedTuple):
    slots: AdapterSlots
    parts: tuple[_NamedRows, ...]
    names: list[str]
    modules: Tensor


class AdaptedMatrices:
    """All that one device holds."""

    def __init__(self, backend: Backend, room: AdapterRoom) -> None:
        self.num_slots = room.num_slots
        self._backend, self._room = backend, room
        self._targets: list[_Target] = []

    def adapt(self, packed: Layer, traced: Layer) -> Layer:
        layer: Layer = _map_matrices(packed, traced, self._add_slots)
        return layer

    def pack(self, updates: Updates) -> Any:
        """The slow part of loading an adapter, which any thread may do."""
        with torch.inference_mode():
            return [target.slots.pack(_gather(target, updates)) for target in self._targets]

    def install(self, slot: int, packed: Any) -> None:
        for target, own in zip(self._targets, packed, strict=True):
            target.slots.install(slot, own)

    def _add_slots(self, matrix: Any, traced: Projection) -> Adapted:
        names = list(dict.fromkeys(part.name for part in traced.parts))
        modules = torch.cat([torch.full([len(part)], names.index(part.name)) for part in traced.parts])
        slots = self._backend.adapter_slots(matrix, modules, *self._room)
        self._targets.append(_Target(slots, traced.parts, names, modules))
        return Adapted(matrix, slots)


def _gather(target: _Target, updates: Updates) -> LowRank | None:
    """A smaller rank, and a module that the adapter leaves alone, are filled up with zeros."""
    if not (ranks := [len(updates[name][0]) for name in target.names if name in updates]):
        return None
    inputs = target.parts[0].inputs
    down, up = (
        torch.zeros(len(target.names), max(ranks), len(inputs)),
        torch.zeros(len(target.modules), max(ranks)),
    )
    for part, own_up in zip(target.parts, up.split(list(map(len, target.parts))), strict=True):
        if part.name in updates:
            whole_down, whole_up = updates[part.name]
            down[target.names.index(part.name), : len(whole_down)] = whole_down[:, inputs.start : inputs.stop]
            own_up[:, : len(whole_down)] = whole_up[part.rows]
    return LowRank(down, up, target.modules)
