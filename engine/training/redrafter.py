"""ReDrafter's recurrent head, in training."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from radixserve.engine.training.examples import DEPTH, Examples
from radixserve.engine.training.optimizer import Dense
from radixserve.engine.training.student import Export, Student, whiten
from radixserve.engine.training.teacher import Target

_NUM_BLOCKS = 2


class ReDrafterStudent(Student):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        size = self.size
        self.from_token = Dense(size, size)
        self.from_state = Dense(size, size, bias=True, scale=0.3)
        self.projection = Dense(2 * size, size, bias=True)
        self._blocks = [Dense(size, size, bias=True, scale=0.5) for _ in range(_NUM_BLOCKS)]
        self.layers = nn.ModuleList(self._blocks)
        self.to_state = Dense(size, size)

    def features(self, examples: Examples) -> list[Tensor]:
        contexts = examples.final[examples.roots]
        state, features = torch.zeros_like(contexts), []
        for depth in range(DEPTH):
            roots = examples.roots_at(depth)
            embeddings = self.target.embeddings[examples.next_ids[roots + depth]]
            state = silu(self.from_token(embeddings) + self.from_state(state[: len(roots)]))
            x = self.projection(torch.cat([contexts[: len(roots)], state], dim=1))
            for block in self._blocks:
                x = x + silu(block(x))
            features.append(x)
        return features

    def output(self, depth: int) -> Dense:
        return self.to_state

    def export(self, token_ids: Sequence[int]) -> Export:
        config = {
            "model_type": "recurrent_drafting_drafter",
            "vocab_size": self.vocab_size,
            "hidden_size": self.size,
            "exit_dim": self.size,
            "num_draft_layers": _NUM_BLOCKS,
            "rnn": True,
            "draft_token_ids": token_ids,
        }
        tensors = self.from_token.export("rnn_w") | self.from_state.export("rnn_u")
        tensors |= self.projection.export("input_proj")
        for index, block in enumerate(self._blocks):
            tensors |= block.export(f"lm_head.{index}.linear")
        return config, tensors | {f"lm_head.{_NUM_BLOCKS}.weight": self._output_rows(0)}

    def _initialize_layers(self, examples: Examples) -> None:
        embeddings = self.target.embeddings[examples.next_ids[examples.roots]]
        self.from_token.assign(self.from_token.weight @ whiten(embeddings))
        from_context = self.projection.weight[:, : self.size] @ whiten(examples.final[examples.roots])
        self.projection.assign(
            torch.cat([0.7 * from_context, 2 * torch.eye(self.size).to(from_context)], dim=1)
        )
