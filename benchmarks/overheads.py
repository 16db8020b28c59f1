"""Python's share of a step, how scheduling scales, and what jump-forward saves."""

import random
import statistics
import time
from typing import Any
from unittest.mock import patch

from measuring import SMALL_MODEL, print_table, start_engine, time_jobs

from radixserve.engine import Grammar, SamplingParams
from radixserve.engine.cache.kinds import CacheManager
from radixserve.engine.cache.kv_cache import KVCache
from radixserve.engine.core.interface import STEP_SECONDS
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.scheduler.sequence import Sequence
from radixserve.engine.types.data import TokenData
from radixserve.kernels.cpu.threads import ThreadPool

PERSON = {
    "type": "object",
    "properties": {
        "first_name": {"type": "string", "maxLength": 20},
        "last_name": {"type": "string", "maxLength": 20},
        "year_of_birth": {"type": "integer"},
        "country_of_birth": {"type": "string", "maxLength": 20},
        "won_a_nobel_prize": {"type": "boolean"},
    },
    "required": ["first_name", "last_name", "year_of_birth", "country_of_birth", "won_a_nobel_prize"],
    "additionalProperties": False,
}


def python_share(quantization: str) -> str:
    """The time of a one-token step that is spent outside the compiled kernels."""
    engine = start_engine(SMALL_MODEL, device="cpu", quantization=quantization)
    params = SamplingParams(temperature=0, ignore_eos=True)
    engine.add(engine.prepare("stream", [TokenData(range(1000, 1128))], params))
    engine.step()
    in_kernels, run = [0.0], ThreadPool._run

    def timed_run(*arguments: Any) -> None:
        started = time.perf_counter()
        run(*arguments)
        in_kernels[0] += time.perf_counter() - started

    first, started = engine.stats()["totals"]["steps"], time.perf_counter()
    with patch.object(ThreadPool, "_run", timed_run):
        for _ in range(64):
            engine.step(STEP_SECONDS)
    total, num_steps = time.perf_counter() - started, engine.stats()["totals"]["steps"] - first
    return f"{1 - in_kernels[0] / total:.1%} of {total / num_steps * 1000:.1f} ms"


def scheduling_microseconds(num_cached: int, num_waiting: int) -> float:
    """16 running requests with a common system prompt, in a pool that is full of finished ones."""
    scheduler: Scheduler[Sequence] = Scheduler(KVCache([CacheManager(5 * num_cached + 200, 16)]), 512, 16)

    def add() -> None:
        scheduler.add(Sequence([*range(40), *random.choices(range(32000), k=56)], max_length=112))

    def step() -> int:
        scheduled = scheduler.schedule()
        scheduler.advance(scheduled)
        samplers = [sampler for chunk in scheduled.chunks for sampler in chunk.samplers]
        for sequence in samplers:
            sequence.token_ids.append(0)
            scheduler.record_tokens(sequence)
        finished = [sequence for sequence in samplers if sequence.length == sequence.max_length]
        for sequence in finished:
            scheduler.finish(sequence)
            add()
        return len(finished)

    for _ in range(16 + num_waiting):
        add()
    num_finished = 0
    while num_finished < 1.1 * num_cached:
        num_finished += step()
    timings = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(320):
            step()
        timings.append((time.perf_counter() - started) / 320 * 1e6)
    return statistics.median(timings)


def jump_forward_steps() -> str:
    engine = start_engine(SMALL_MODEL)
    params = SamplingParams(temperature=0, max_tokens=200, grammar=Grammar("json_schema", PERSON))
    questions = [f"Describe {name} in JSON." for name in ("Marie Curie", "Alan Turing", "Niels Bohr")]
    prompts = [engine.tokenizer.render_chat([{"role": "user", "content": text}]) for text in questions]
    timed = time_jobs(engine, [(prompt, params) for prompt in prompts])
    return f"{timed.tokens} tokens in {timed.steps} steps"


def main() -> None:
    rows = [
        [f"Python's share of a one-token step, `quantization={each}`", python_share(each)]
        for each in ("none", "int8")
    ]
    for cached, waiting in ((1000, 1000), (10_000, 1000), (1000, 10_000)):
        cost = f"{scheduling_microseconds(cached, waiting):.0f} µs"
        rows.append([f"Scheduling a step with {cached:,} cached sequences and {waiting:,} waiting", cost])
    rows.append(["Three replies to a five-field JSON schema, with jump-forward", jump_forward_steps()])
    print_table(SMALL_MODEL, ["What", "Measured"], rows)


if __name__ == "__main__":
    main()
