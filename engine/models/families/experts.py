"""Read a layer's experts, which a checkpoint holds one by one or stacked."""

from typing import Any

from radixserve.engine.models.families.base import Family
from radixserve.engine.models.tensors import Tensors
from radixserve.engine.models.weights import ShapeMismatch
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
    modules: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj"),
) -> Experts:
    """The default names are transformers' own. Its models hold experts stacked, and may save them so."""
    routing, size = check_routing(family), family.config.hidden_size
    count, num_parts = routing.num_experts, len(modules) - 1

    def take_stacked(name: str, outputs: int, inputs: int) -> Any:
        try:
            return tensors.matrix(name, count, outputs, inputs)
        except ShapeMismatch:
            if not family.may_transpose_experts:
                raise
            return tensors.matrix(name, count, outputs, inputs, transposed=True)

    if stacked[0] in tensors:
        gate_up, down = (
            take_stacked(stacked[0], num_parts * width, size),
            take_stacked(stacked[1], size, width),
        )
        matrices = list(zip(*gate_up.chunk(num_parts, 1), down, strict=True))
    else:
        shapes = dict(zip(modules, [(width, size)] * num_parts + [(size, width)], strict=True))
        names = {
            f"experts.{index}.{name}.weight": shape
            for index in range(count)
            for name, shape in shapes.items()
        }
        flat = tensors.matrices(names)
        matrices = [tuple(flat[first : first + len(modules)]) for first in range(0, len(flat), len(modules))]
    mlps = [GatedMLP(Projection(own[:-1], gate=family.activation), Projection(own[-1:])) for own in matrices]
    return Experts(
        routing, tensors.take(router, count, size), tuple(mlps), tensors.take(bias, count) if bias else None
    )


def sigmoid_routing(config: Any) -> Routing:
    """DeepSeek-V3's, which others have taken up with its config keys."""
    return Routing(
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        sigmoid=True,
        renormalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        num_groups=config.n_group,
        top_groups=config.topk_group,
    )


def check_routing(family: Family) -> Routing:
    """The kernels trust that there are `top_k` experts to choose from."""
    routing = family.routing
    assert routing is not None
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
    return routing
