"""Medusa's heads, in training."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import silu

from radixserve.engine.training.examples import DEPTH, Examples
from radixserve.engine.training.optimizer import Dense
from radixserve.engine.training.student import Export, Student, whiten
from radixserve.engine.training.teacher import Target


class MedusaStudent(Student):
    file_name = "medusa_lm_head.safetensors"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._blocks = [Dense(self.size, self.size, bias=True) for _ in range(DEPTH)]
        self._outputs = [Dense(self.size, self.size) for _ in range(DEPTH)]
        self.layers = nn.ModuleList([*self._blocks, *self._outputs])

    def features(self, examples: Examples) -> list[Tensor]:
        states = [examples.final[examples.roots_at(depth)] for depth in range(DEPTH)]
        return [x + silu(block(x)) for x, block in zip(states, self._blocks, strict=True)]

    def output(self, depth: int) -> Dense:
        return self._outputs[depth]

    def export(self, token_ids: Sequence[int]) -> Export:
        tensors: dict[str, Tensor] = {}
        for head, block in enumerate(self._blocks):
            tensors |= block.export(f"{head}.0.linear") | {f"{head}.1.weight": self._output_rows(head)}
        return {"medusa_num_heads": DEPTH, "medusa_num_layers": 1, "draft_token_ids": token_ids}, tensors

    def _initialize_layers(self, examples: Examples) -> None:
        whitening = whiten(examples.final[examples.roots])
        for block in self._blocks:
            block.assign(block.weight[:, :-1] @ whitening)
