"""The JSON file of results. Each entry says where it was measured, since entries are replaced one by one."""

import platform
import statistics
import subprocess
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import msgspec

from radixserve.handler.cli.bench.errors import BenchError
from radixserve.handler.cli.bench.metrics import Run, Summary, summarize

from .hardware import describe_hardware

_PACKAGES = ("radixserve", "torch", "transformers", "numba", "torchserve")


class Environment(msgspec.Struct):
    date: str
    commit: str
    hardware: str
    versions: dict[str, str]
    settings: list[str]  # ours
    transformers_dtype: str | None = None


class Pairing(msgspec.Struct):
    """Ours and others, in alternation."""

    environment: Environment
    runs: list[Run]
    summary: list[Summary]  # ours, then the others' with their ratios
    limits: list[float] = []  # for each round, the seconds that the workload would take at the ceilings

    @classmethod
    def of(cls, environment: Environment, runs: list[Run], limits: list[float]) -> "Pairing":
        return cls(environment, runs, summarize(runs), limits)

    @property
    def best_other(self) -> Summary:
        return min(self.summary[1:], key=lambda other: other.ratio or 0)

    @property
    def share_of_limit(self) -> float | None:
        ours = [run for run in self.runs if run.server == self.summary[0].server]
        shares = [limit / run.seconds for limit, run in zip(self.limits, ours, strict=False) if run.seconds]
        return statistics.median(shares) if shares else None


class Startup(msgspec.Struct):
    """Seconds from start to first token, round by round."""

    environment: Environment
    ours: list[float]
    transformers: list[float]


class Memory(msgspec.Struct):
    """The worker's, in bytes."""

    resident: int
    peak: int
    weights: int
    kv_in_use: int


class MemoryUse(msgspec.Struct):
    environment: Environment
    after_loading: Memory
    after_workload: Memory


class Results(msgspec.Struct):
    """The dictionaries are keyed by the row's name."""

    model: str
    peer: dict[str, Pairing] = {}
    transformers: dict[str, Pairing] = {}
    engine: dict[str, Pairing] = {}
    memory: dict[str, MemoryUse] = {}
    startup: Startup | None = None

    def environments(self) -> list[Environment]:
        entries: list[Pairing | MemoryUse | Startup | None] = [
            *self.peer.values(),
            *self.transformers.values(),
            *self.engine.values(),
            *self.memory.values(),
            self.startup,
        ]
        return [entry.environment for entry in entries if entry]


def load_results(path: Path, model: str) -> Results:
    if not path.exists():
        return Results(model)
    try:
        results = msgspec.json.decode(path.read_bytes(), type=Results)
    except msgspec.DecodeError as error:
        raise BenchError(f"{path} is not a file of results ({error}): choose another --output") from None
    if results.model != model:
        raise BenchError(f"{path} holds results for {results.model}, not {model}: choose another --output")
    return results


def save_results(path: Path, results: Results) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".partial")
    unfinished.write_bytes(msgspec.json.format(msgspec.json.encode(results), indent=1) + b"\n")
    unfinished.replace(path)


def describe_environment(settings: list[str], other_versions: dict[str, str]) -> Environment:
    git = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    versions = {"Python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}
    return Environment(
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        commit=subprocess.run(git, capture_output=True, text=True).stdout.strip() or "unknown",
        hardware=describe_hardware(),
        versions=versions | other_versions,
        settings=settings,
    )
