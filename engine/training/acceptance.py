"""Measures a saved head in the engine itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from radixserve.engine.core.engine import Engine
from radixserve.engine.types.data import TokenData
from radixserve.engine.types.params import SamplingParams

REPLY_TOKENS = 128


@dataclass(frozen=True)
class Acceptance:
    num_prompts: int
    max_nodes: int
    step_tokens: Sequence[int]  # how many tokens each step of each reply gave

    @property
    def tokens_per_step(self) -> float:
        return sum(self.step_tokens) / len(self.step_tokens)

    @property
    def hit_rate(self) -> float:
        """The share of steps in which some of the draft was accepted."""
        return sum(count > 1 for count in self.step_tokens) / len(self.step_tokens)


def measure_acceptance(
    engine: Engine, prompts: Sequence[Sequence[int]], go_on: Callable[[], bool]
) -> Acceptance | None:
    """Greedy replies, for as long as `go_on` allows. None if that is too short for a single draft."""
    params = SamplingParams(temperature=0, max_tokens=REPLY_TOKENS)
    for number, prompt in enumerate(prompts):
        engine.add(engine.prepare(str(number), [TokenData(prompt)], params))
    steps: dict[str, list[int]] = {}
    while engine.has_work and go_on():
        for output in engine.step():
            if output.error:
                raise RuntimeError(f"the trained head failed in the engine: {output.error}")
            steps.setdefault(output.request_id, []).extend(len(delta.token_ids) for delta in output.choices)
    drafted = [count for counts in steps.values() for count in counts[1:]]  # a first token has no draft
    return Acceptance(len(steps), engine.settings.speculative.max_nodes or 0, drafted) if drafted else None
