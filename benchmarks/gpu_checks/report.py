"""What the sections found, as JSON and as a table."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

_REHEARSAL = "A rehearsal on tiny shapes in Triton's interpreter. It says nothing about a GPU."


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""
    needs_gpu: bool = True  # its value means nothing in the interpreter

    @property
    def target(self) -> str:
        bounds = (("at least", self.at_least), ("at most", self.at_most))
        return ", ".join(f"{words} {bound:.3g}" for words, bound in bounds if bound is not None)

    @property
    def is_met(self) -> bool:
        lowest = -math.inf if self.at_least is None else self.at_least
        return lowest <= self.value <= (math.inf if self.at_most is None else self.at_most)


@dataclass
class Outcome:
    """A section that fails keeps the figures that it had found."""

    figures: list[Figure] = field(default_factory=list)
    error: str | None = None
    seconds: float = 0.0


class Report:
    def __init__(self, path: Path, tiny: bool, sections: Iterable[str]) -> None:
        self._path = path
        self._tiny = tiny
        self.environment: dict[str, str] = {}
        self.outcomes = {name: Outcome(error="not reached") for name in sections}

    @property
    def passed(self) -> bool:
        return all(
            not outcome.error and all(self._verdict(figure) != "MISSED" for figure in outcome.figures)
            for outcome in self.outcomes.values()
        )

    def values(self) -> dict[str, float]:
        return {figure.name: figure.value for each in self.outcomes.values() for figure in each.figures}

    def save(self) -> None:
        sections = {
            name: {
                "error": outcome.error,
                "seconds": round(outcome.seconds, 1),
                "figures": [self._entry(figure) for figure in outcome.figures],
            }
            for name, outcome in self.outcomes.items()
        }
        content = {"tiny": self._tiny, "passed": self.passed, "environment": self.environment}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self._path.with_suffix(".partial")
        unfinished.write_text(json.dumps({**content, "sections": sections}, indent=1) + "\n")
        unfinished.replace(self._path)
        self._path.with_suffix(".md").write_text(self.to_markdown(), encoding="utf-8")

    def to_markdown(self) -> str:
        rows = [["Figure", "Value", "Target", "Verdict", "Note"], ["---"] * 5]
        for name, outcome in self.outcomes.items():
            for figure in outcome.figures:
                entry = self._entry(figure)
                value = "" if self._withholds(figure) else f"{_rounded(figure.value)} {figure.unit}".strip()
                rows.append([figure.name, value, figure.target, entry["verdict"], entry["note"]])
            if outcome.error:
                rows.append([name, "", "", "FAILED", outcome.error])
        heading = ", ".join(f"{name} {value}" for name, value in self.environment.items())
        table = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows]
        return "\n".join([*([_REHEARSAL] if self._tiny else []), heading, "", *table, ""])

    def _withholds(self, figure: Figure) -> bool:
        return self._tiny and figure.needs_gpu

    def _verdict(self, figure: Figure) -> str:
        if self._withholds(figure):
            return "needs a GPU"
        return ("met" if figure.target else "") if figure.is_met else "MISSED"

    def _entry(self, figure: Figure) -> dict[str, Any]:
        entry = asdict(figure) | {"verdict": self._verdict(figure)}
        if self._withholds(figure):
            return entry | {"value": None, "note": ""}
        return entry if math.isfinite(figure.value) else entry | {"value": None}  # JSON has no NaN


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
