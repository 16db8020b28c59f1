"""What the benchmarks of the bare engine share."""

import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from comparison.hardware import describe_hardware

from radixserve.engine import SamplingParams
from radixserve.engine.core.engine import Engine
from radixserve.engine.core.interface import STEP_SECONDS, AnyEngine
from radixserve.engine.types.data import Data
from radixserve.engine.types.outputs import Usage
from radixserve.engine.types.settings import parse_settings

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Job = tuple[Sequence[Data], SamplingParams]


@dataclass
class Timed:
    seconds: float = 0.0
    steps: int = 0
    usages: list[Usage] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(usage.completion_tokens for usage in self.usages)


def start_engine(model: str, **settings: Any) -> Engine:
    return Engine(parse_settings({"model": model, **settings}))


def time_jobs(
    engine: AnyEngine, jobs: Sequence[Job], clients: int = 1, cache_salt: str | None = None
) -> Timed:
    """Keep `clients` requests in the engine. Unless a salt is given, nothing from earlier runs is reused."""
    *_, timed = _steps(engine, jobs, clients, cache_salt)
    return timed


def time_in_turns(contenders: Sequence[tuple[Engine, Sequence[Job]]], clients: int) -> list[Timed]:
    """Run several engines a step at a time, so that a change in the machine's speed hits all alike."""
    runs = {index: _steps(engine, jobs, clients, None) for index, (engine, jobs) in enumerate(contenders)}
    results = [Timed() for _ in contenders]
    while runs:
        index = min(runs, key=lambda each: results[each].seconds)
        if timed := next(runs[index], None):
            results[index] = timed
        else:
            del runs[index]
    return results


def _steps(engine: AnyEngine, jobs: Sequence[Job], clients: int, cache_salt: str | None) -> Iterator[Timed]:
    cache_salt = cache_salt or uuid.uuid4().hex
    unsent, timed, num_live = iter(jobs), Timed(), 0
    while len(timed.usages) < len(jobs):
        started = time.perf_counter()
        for prompt, params in islice(unsent, clients - num_live):
            engine.add(engine.prepare(uuid.uuid4().hex, prompt, params, cache_salt))
            num_live += 1
        for output in engine.step(STEP_SECONDS):
            if output.error:
                raise RuntimeError(output.error)
            if output.usage:
                timed.usages.append(output.usage)
                num_live -= 1
        timed.seconds += time.perf_counter() - started
        timed.steps += 1
        yield timed


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, ready for the docs."""
    print(f"\n{title} ({describe_hardware()})\n")
    for row in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
