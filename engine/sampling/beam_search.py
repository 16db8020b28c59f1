"""Which beams go on and which have ended, by transformers' rules."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Literal, NamedTuple

_BANNED = 1e8  # a higher cost is that of a token that was ruled out
Candidates = tuple[Sequence[float], Sequence[int]]  # a beam's likeliest next tokens: logprobs, and ids


@dataclass(frozen=True)
class BeamSettings:
    width: int
    length_penalty: float
    # Once `width` beams have ended: stop at once, or when the best running one would lose if it ended now, or
    # only when it can't win at any length.
    early_stopping: bool | Literal["never"]


class Beam(NamedTuple):
    score: float
    token_ids: tuple[int, ...]


class BeamSearch:
    def __init__(self, settings: BeamSettings, ending_ids: Set[int], max_tokens: int) -> None:
        self._settings, self._ending_ids, self._max_tokens = settings, ending_ids, max_tokens
        self.running = [Beam(0.0, ())]
        self.ended: list[Beam] = []  # the best first

    def advance(self, candidates: Sequence[Candidates]) -> list[int]:
        """Extend the running beams by a token, and give each new one's parent. Nothing is left at the end."""
        width, length = self._settings.width, len(self.running[0].token_ids) + 1
        ranked = sorted(
            (-(beam.score + logprob), parent, token_id)
            for parent, (beam, own) in enumerate(zip(self.running, candidates, strict=True))
            for logprob, token_id in zip(*own, strict=True)
        )
        parents: list[int] = []
        running: list[Beam] = []
        for rank, (cost, parent, token_id) in enumerate(ranked):
            if len(running) == width or (rank and cost > _BANNED):
                break
            ends = token_id in self._ending_ids or length >= self._max_tokens
            if not ends:
                parents.append(parent)
                running.append(Beam(-cost, (*self.running[parent].token_ids, token_id)))
            elif rank < width:
                score = -cost / length**self._settings.length_penalty
                self.ended.append(Beam(score, (*self.running[parent].token_ids, token_id)))
        self.ended = sorted(self.ended, key=lambda beam: -beam.score)[:width]
        self.running = running if running and self._may_improve(running[0].score, length) else []
        return parents[: len(self.running)]

    def _may_improve(self, best_logprob: float, length: int) -> bool:
        settings = self._settings
        if len(self.ended) < settings.width:
            return True
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = self._max_tokens
        best_score: float = best_logprob / length**settings.length_penalty
        return settings.early_stopping is not True and best_score > self.ended[-1].score
