"""K-FAC (Martens and Grosse, 2015), which gets further than Adam in the few hundred steps of a CPU run.

A layer's step is its gradient times the inverse covariances of its inputs and of its outputs' gradients,
scaled so that the layer's outputs move by about the learning rate.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from radixserve.kernels.cpu.compiler import CPU_FEATURES

_MOMENTUM = 0.9
_INPUT_DAMPING, _OUTPUT_DAMPING = 0.1, 0.3
_REFRESH_STEPS = 16


def mixed_precision(device: torch.device) -> torch.autocast:
    """Products in bfloat16: several times as fast where the processor has it, and else far slower."""
    return torch.autocast(device.type, torch.bfloat16, device.type != "cpu" or "avx512bf16" in CPU_FEATURES)


class Dense(nn.Module):
    """A linear layer that can note what passes through it. A bias is the weight's last column."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False, scale: float = 1.0) -> None:
        super().__init__()
        self.has_bias = bias
        self.weight = nn.Parameter(pad(torch.randn(outputs, inputs) * scale * inputs**-0.5, (0, int(bias))))
        self.seen: tuple[list[Tensor], list[Tensor]] | None = None  # inputs, and outputs' gradients

    def forward(self, x: Tensor) -> Tensor:
        x = pad(x, (0, 1), value=1.0) if self.has_bias else x
        y = linear(x, self.weight)
        if self.seen:
            self.seen[0].append(x.detach())
            y.register_hook(self.seen[1].append)
        return y

    def assign(self, weight: Tensor) -> None:
        self.weight.data[:, : weight.shape[1]] = weight

    def export(self, name: str) -> dict[str, Tensor]:
        if not self.has_bias:
            return {f"{name}.weight": self.weight.data}
        return {f"{name}.weight": self.weight.data[:, :-1], f"{name}.bias": self.weight.data[:, -1]}


class _LayerState:
    def __init__(self, layer: Dense) -> None:
        self.layer = layer
        self.momentum = torch.zeros_like(layer.weight)
        self.covariances: list[Tensor] = []
        self.inverses: list[Tensor] = []

    def refresh(self, inputs: list[Tensor], gradients: list[Tensor]) -> None:
        latest = [_covariance(torch.cat(rows).float()) for rows in (inputs, gradients)]
        latest[1] /= latest[1].diagonal().mean().clamp(min=1e-30)
        self.covariances = [
            old.lerp(new, 0.3) for old, new in zip(self.covariances or latest, latest, strict=True)
        ]
        self.inverses = list(map(damped_inverse, self.covariances, (_INPUT_DAMPING, _OUTPUT_DAMPING)))


class Kfac:
    """Call `prepare` before each forward pass. What it knows is soon learnt again, so it is never saved."""

    def __init__(self, layers: Sequence[Dense]) -> None:
        self._states = [_LayerState(layer) for layer in layers]
        self._num_steps = 0

    def prepare(self) -> None:
        is_due = self._num_steps % _REFRESH_STEPS == 0 or self._num_steps in (1, 2, 4, 8)
        for state in self._states:
            state.layer.weight.grad = None
            state.layer.seen = ([], []) if is_due else None

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        self._num_steps += 1
        for state in self._states:
            layer = state.layer
            if layer.seen:
                state.refresh(*layer.seen)
                layer.seen = None
            assert layer.weight.grad is not None
            state.momentum.lerp_(layer.weight.grad, 1 - _MOMENTUM)
            gradient = layer.weight.grad.lerp_(state.momentum, _MOMENTUM)  # Nesterov's
            from_inputs, from_outputs = state.inverses
            with mixed_precision(gradient.device):
                direction = (from_outputs @ (gradient @ from_inputs)).float()
            size = (direction.flatten() @ gradient.flatten() / len(gradient)).clamp(min=1e-30).sqrt()
            layer.weight.addcmul_(direction, -learning_rate / size)


def damped_inverse(covariance: Tensor, damping: float) -> Tensor:
    """Damped in proportion to each dimension's own scale, as a model's are wildly uneven."""
    variances = covariance.diagonal()
    ridge = damping * (variances + 0.1 * variances.median() + 1e-4 * variances.mean() + 1e-12)
    return torch.cholesky_inverse(torch.linalg.cholesky(covariance + ridge.diag()))


def _covariance(rows: Tensor) -> Tensor:
    """A text's first token has states thousands of times the others', so no row may count for too much."""
    norms = rows.norm(dim=1, keepdim=True).clamp(min=1e-30)
    rows = rows * (4 * norms.quantile(0.75) / norms).clamp(max=1)
    return rows.T @ rows / len(rows)
