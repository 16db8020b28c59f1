"""Requests of random token ids, and running them through an engine."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from uuid import uuid4

from radixserve.engine.core.engine import Engine
from radixserve.engine.core.interface import STEP_SECONDS
from radixserve.engine.types.data import TokenData
from radixserve.engine.types.outputs import RequestStreamOutput
from radixserve.engine.types.params import SamplingParams

from .models import build_engine
from .rig import Rig

GREEDY = SamplingParams(temperature=0, ignore_eos=True)
# Qwen2.5's generation config, which most of its users never change.
SAMPLED = SamplingParams(temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05, ignore_eos=True)


class Job(NamedTuple):
    prompt: list[int]
    num_new_tokens: int


def random_job(vocab_size: int, num_prompt_tokens: int, num_new_tokens: int) -> Job:
    """The prompt is fresh every time, so that no cache has it."""
    return Job(random.choices(range(vocab_size), k=num_prompt_tokens), num_new_tokens)


def offline_jobs(rig: Rig, vocab_size: int) -> list[Job]:
    """The lengths are the same every time."""
    length, bounds = random.Random(0).randint, rig.sizes.request_tokens
    return [random_job(vocab_size, length(*bounds), length(*bounds)) for _ in range(rig.sizes.num_requests)]


def warm_up_jobs(rig: Rig, vocab_size: int) -> list[Job]:
    """One request: whatever else a larger batch has to prepare is timed."""
    return [random_job(vocab_size, rig.sizes.request_tokens[0], 1 if rig.tiny else 8)]


def warm_engine(rig: Rig, model: str, params: SamplingParams = GREEDY, **settings: Any) -> Engine:
    engine = build_engine(rig, model, **settings)
    run(rig, engine, warm_up_jobs(rig, engine.vocab_size), params)
    return engine


def submit(engine: Engine, jobs: Sequence[Job], params: SamplingParams = GREEDY) -> None:
    for job in jobs:
        params = replace(params, max_tokens=job.num_new_tokens)
        engine.add(engine.prepare(uuid4().hex, [TokenData(job.prompt)], params))


def step(engine: Engine) -> list[RequestStreamOutput]:
    outputs = engine.step(STEP_SECONDS)
    if errors := [output.error for output in outputs if output.error]:
        raise RuntimeError(f"a request failed: {errors[0]}")
    return outputs


def run(rig: Rig, engine: Engine, jobs: Sequence[Job], params: SamplingParams = GREEDY) -> float:
    """Seconds from the first request's arrival to the last one's end."""
    started, num_generated = rig.clock(), 0
    submit(engine, jobs, params)
    while engine.has_work:
        num_generated += sum(output.usage.completion_tokens for output in step(engine) if output.usage)
    seconds = rig.clock() - started
    if num_generated != count_new_tokens(jobs):
        raise RuntimeError(f"{num_generated} tokens were generated, of {count_new_tokens(jobs)}")
    return seconds


def count_new_tokens(jobs: Sequence[Job]) -> int:
    return sum(job.num_new_tokens for job in jobs)
