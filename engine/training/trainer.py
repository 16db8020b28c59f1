"""The training loop, and the state that a later run resumes from."""

import copy
import json
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from radixserve.engine.speculation.heads.checkpoint import FORMAT_KEY, FORMAT_VERSION
from radixserve.engine.training.eagle import EagleStudent
from radixserve.engine.training.examples import DEPTH, Examples, count_roots
from radixserve.engine.training.medusa import MedusaStudent
from radixserve.engine.training.optimizer import Dense, Kfac, mixed_precision
from radixserve.engine.training.redrafter import ReDrafterStudent
from radixserve.engine.training.replies import RecordedReply
from radixserve.engine.training.student import TEMPERATURE, Student
from radixserve.engine.training.teacher import Target
from radixserve.engine.types.errors import StartupError

STUDENTS: dict[str, Callable[[Target], Student]] = {
    "medusa": MedusaStudent,
    "redrafter": ReDrafterStudent,
    "eagle": EagleStudent,
}

_CPU_BATCH_ROOTS, _GPU_BATCH_ROOTS = 768, 4096
_SAMPLE_ROOTS = 8192  # that a student is initialized from
_LEARNING_RATE = 0.012
_WARM_UP_STEPS = 4
_DECAY_STEPS = 400  # the rate then falls as 1 / sqrt(steps), which needs no knowledge of when training ends
_STATE_LOSS_WEIGHT = 3.0
# The loss ranks a batch's own tokens, the commonest ones and a few others, not the whole vocabulary.
_COMMON_TOKENS, _OTHER_TOKENS = 1024, 512
_CPU_DRAFT_TOKENS, _GPU_DRAFT_TOKENS = 8192, 32000


def read_history(path: Path) -> dict[str, str]:
    """What a saved state says of itself, or nothing if there is none."""
    if not path.exists():
        return {}
    try:
        with safe_open(path, framework="pt") as file:
            return dict(file.metadata() or {})
    except (OSError, SafetensorError) as error:
        raise StartupError(f"can't read {path}: {error}. Delete it to train from the start") from error


class Trainer:
    """The head that is saved is a running average of the student, which stands in for a final decay."""

    def __init__(
        self, method: str, target: Target, replies: Sequence[RecordedReply], state_path: Path
    ) -> None:
        self._target, self._state_path = target, state_path
        self._device = target.head.device
        is_cpu = self._device.type == "cpu"
        self.num_steps = int(read_history(state_path).get("steps", 0))
        torch.manual_seed(self.num_steps)
        self._random = random.Random(self.num_steps)
        self._replies = [reply for reply in replies if count_roots(reply)]
        self._batches = self._draw(_CPU_BATCH_ROOTS if is_cpu else _GPU_BATCH_ROOTS)
        self._student = STUDENTS[method](target).to(self._device)
        sample = next(self._draw(_SAMPLE_ROOTS))
        self._ranking = self._rank_tokens(sample)[: _CPU_DRAFT_TOKENS if is_cpu else _GPU_DRAFT_TOKENS]
        if not state_path.exists():
            self._student.initialize(sample)
        self._average = copy.deepcopy(self._student, {id(target): target})
        self._both = torch.nn.ModuleDict({"student": self._student, "average": self._average})
        if state_path.exists():
            self._both.load_state_dict(load_file(state_path))
        self._optimizer = Kfac([each for each in self._student.modules() if isinstance(each, Dense)])
        self._first_step = self.num_steps

    def step(self) -> float:
        """Returns how often the student's first guess was the target's."""
        self._optimizer.prepare()
        with mixed_precision(self._device):
            loss, agreement = self._loss(next(self._batches))
        loss.backward()
        self.num_steps += 1
        warm_up = min(1.0, (self.num_steps - self._first_step) / _WARM_UP_STEPS)
        self._optimizer.step(_LEARNING_RATE * warm_up * (1 + self.num_steps / _DECAY_STEPS) ** -0.5)
        for average, latest in zip(self._average.parameters(), self._student.parameters(), strict=True):
            average.data.lerp_(latest.data, min(1.0, 6 / self.num_steps))
        return agreement

    def save_state(self, history: dict[str, str]) -> None:
        _save(self._both.state_dict(), self._state_path, history | {"steps": str(self.num_steps)})

    def save_head(self, folder: Path, model: str) -> None:
        config, tensors = self._average.export(sorted(self._ranking.tolist()))
        narrowed = {name: t.bfloat16() if t.is_floating_point() else t for name, t in tensors.items()}
        config |= {"base_model_name_or_path": model, "torch_dtype": "bfloat16", FORMAT_KEY: FORMAT_VERSION}
        _save(narrowed, folder / self._average.file_name, {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config) + "\n")

    def _draw(self, num_roots: int) -> Iterator[Examples]:
        while True:
            chosen: list[RecordedReply] = []
            for reply in self._random.sample(self._replies, len(self._replies)):
                chosen.append(reply)
                if sum(map(count_roots, chosen)) >= num_roots:
                    yield Examples.gather(chosen, self._target)
                    chosen = []
            if len(chosen) == len(self._replies):
                yield Examples.gather(chosen, self._target)

    def _loss(self, examples: Examples) -> tuple[Tensor, float]:
        rare = self._ranking[_COMMON_TOKENS:]
        others = rare[torch.randperm(len(rare), device=self._device)[:_OTHER_TOKENS]]
        head = self._target.head[
            torch.cat([self._ranking[:_COMMON_TOKENS], others, examples.next_ids]).unique()
        ]
        head = (head - head.mean(0)) / TEMPERATURE  # what all logits have in common would use up their bits
        rows = torch.cat([examples.roots_at(depth) + depth + 1 for depth in range(DEPTH)])
        distinct_rows, places = rows.unique(return_inverse=True)
        wanted = (examples.final[distinct_rows] @ head.T).float().softmax(1)[places]
        states = torch.cat(self._student(examples))
        logits = states @ head.T
        state_loss = mse_loss(states, examples.final[rows]) / self._student.state_scale**2
        first = slice(len(examples.roots))
        agreement = (logits[first].argmax(1) == wanted[first].argmax(1)).float().mean()
        return cross_entropy(logits, wanted) + _STATE_LOSS_WEIGHT * state_loss, float(agreement)

    def _rank_tokens(self, sample: Examples) -> Tensor:
        """By their share of the replies. The target's own odds order those that are seldom or never seen."""
        head = self._target.head
        token_ids = torch.cat([reply.token_ids[reply.num_prompt_tokens :] for reply in self._replies])
        shares = token_ids.bincount(minlength=len(head)).to(self._device) / len(token_ids)
        states = sample.final[sample.roots[:: -(-len(sample.roots) // 512)]]
        odds = (states @ head.T).div_(1.5).softmax(1).mean(0)
        return (shares + odds).argsort(descending=True)


def _save(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    partial = path.with_suffix(".partial")
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, partial, metadata)
    partial.replace(path)
