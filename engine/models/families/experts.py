"""Read a layer's experts, which a checkpoint holds one by one or stacked."""

from radixserve.engine.models.families.base import Family
from radixserve.engine.models.tensors import Tensors
from radixserve.engine.types.errors import StartupError
from radixserve.kernels.blocks import GatedMLP
from radixserve.kernels.experts import Experts, Routing
from radixserve.kernels.interface import Projection


def read_experts(
    tensors: Tensors,
    family: Family,
    width: int,
    *,
    router: str = "gate.weight",
    bias: str | None = None,
    modules: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj"),
) -> Experts:
    """The default names are transformers' own. Its models hold experts stacked, and may save them so."""
    routing, size = family.routing, family.config.hidden_size
    assert routing is not None
    _check(routing)
    count = routing.num_experts
    if stacked[0] in tensors:
        gate_up = tensors.take(stacked[0], count, 2 * width, size)
        down = tensors.take(stacked[1], count, size, width)
        matrices = list(zip(*gate_up.chunk(2, 1), down, strict=True))
    else:
        shapes = dict(zip(modules, [(width, size), (width, size), (size, width)], strict=True))
        names = {
            f"experts.{index}.{name}.weight": shape
            for index in range(count)
            for name, shape in shapes.items()
        }
        flat = tensors.take_all(names)
        matrices = list(zip(flat[::3], flat[1::3], flat[2::3], strict=True))
    mlps = [
        GatedMLP(Projection((gate, up), gate=family.activation), Projection((down,)))
        for gate, up, down in matrices
    ]
    return Experts(
        routing, tensors.take(router, count, size), tuple(mlps), tensors.take(bias, count) if bias else None
    )


def _check(routing: Routing) -> None:
    """The kernels trust that there are `top_k` experts to choose from."""
    count, groups, top_groups = routing.num_experts, routing.num_groups, routing.top_groups
    if not 1 <= top_groups <= groups or count % groups or (top_groups < groups and count < 2 * groups):
        raise StartupError(
            f"unsupported model: its config keeps {top_groups} of {groups} groups of its {count} experts"
        )
    available = count // groups * top_groups
    if not 1 <= routing.top_k <= available:
        raise StartupError(
            f"unsupported model: its config has a token choose {routing.top_k} of {available} experts"
        )
