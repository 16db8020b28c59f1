"""What the benchmarks of the bare engine share."""

import time
import uuid
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from comparison.results import describe_hardware

from radixserve.engine import SamplingParams
from radixserve.engine.data import Data
from radixserve.engine.engine import Engine
from radixserve.engine.outputs import Usage
from radixserve.engine.settings import parse_settings

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Job = tuple[Sequence[Data], SamplingParams]


class Timed(NamedTuple):
    seconds: float
    steps: int
    usages: list[Usage]

    @property
    def tokens(self) -> int:
        return sum(usage.completion_tokens for usage in self.usages)


def start_engine(model: str, **settings: Any) -> Engine:
    return Engine(parse_settings({"model": model, **settings}))


def time_jobs(engine: Engine, jobs: Sequence[Job], clients: int = 1, cache_salt: str | None = None) -> Timed:
    """Keep `clients` requests in the engine. Unless a salt is given, nothing from earlier runs is reused."""
    cache_salt = cache_salt or uuid.uuid4().hex
    unsent, usages, num_live = iter(jobs), [], 0
    first_step, started = engine.stats()["totals"]["steps"], time.perf_counter()
    while len(usages) < len(jobs):
        for prompt, params in islice(unsent, clients - num_live):
            engine.add(engine.prepare(uuid.uuid4().hex, prompt, params, cache_salt))
            num_live += 1
        for output in engine.step():
            if output.error:
                raise RuntimeError(output.error)
            if output.usage:
                usages.append(output.usage)
                num_live -= 1
    seconds = time.perf_counter() - started
    return Timed(seconds, engine.stats()["totals"]["steps"] - first_step, usages)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, ready for the docs."""
    print(f"\n{title} ({describe_hardware()})\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
