"""The speed of one stream."""

import statistics
from collections.abc import Iterator

from radixserve.engine.core.engine import Engine
from radixserve.engine.types.outputs import Usage
from radixserve.engine.types.settings import SpeculativeSettings

from .attention import READ_BANDWIDTH
from .models import model_config
from .plan import EXPERTS, LARGE
from .report import Figure
from .rig import Rig
from .workload import Job, random_job, step, submit, warm_engine

_SHARES_OF_THE_LIMIT = {LARGE: 85, EXPERTS: 70}
_SPEEDUPS = {"int4": 2.3, "fp8": 1.6}


def one_stream(rig: Rig, model: str) -> Iterator[Figure]:
    engine, config = warm_engine(rig, model), model_config(rig, model)
    rate = _median_rate(rig, engine)
    yield Figure(f"One stream {model}", rate, "tokens/s", note="after the first token")
    # A token reads one row of the embedding table, its own experts, and all of every other matrix.
    unread = config.vocab_size * config.hidden_size
    if model == EXPERTS:
        num_idle = config.num_hidden_layers * (config.num_experts - config.num_experts_per_tok)
        unread += num_idle * 3 * config.hidden_size * config.moe_intermediate_size
    limit = rig.earlier(READ_BANDWIDTH) * 1e9 / (engine.stats()["weight_bytes"] - unread * rig.dtype.itemsize)
    note, target = f"reading the weights allows {limit:.0f} tokens/s", _SHARES_OF_THE_LIMIT[model]
    yield Figure(f"One stream {model}, of the limit", 100 * rate / limit, "%", at_least=target, note=note)


def quantized(rig: Rig, quantization: str) -> Iterator[Figure]:
    rate = _median_rate(rig, warm_engine(rig, LARGE, quantization=quantization))
    name, speedup = (
        f"One stream {LARGE}, {quantization} over 16 bits",
        rate / rig.earlier(f"One stream {LARGE}"),
    )
    yield Figure(name, speedup, "x", at_least=_SPEEDUPS[quantization], note=f"{rate:.0f} tokens/s")


def speculation(rig: Rig) -> Iterator[Figure]:
    """Random weights can't be guessed, so a request is repeated, and n-grams of its first reply draft it."""
    engine = warm_engine(rig, LARGE, deterministic=True, speculative=SpeculativeSettings("ngram"))
    job = random_job(engine.vocab_size, *rig.sizes.stream_tokens)
    (first_reply, first), *repeats = [_reply(engine, job) for _ in range(1 + rig.sizes.rounds)]
    yield Figure("Drafted replies that differ", sum(reply != first_reply for reply, _ in repeats), at_most=0)
    last = repeats[-1][1]
    note = f"{last.accepted_draft_tokens} of {last.completion_tokens} tokens were drafts"
    speedup = first.decode_seconds / last.decode_seconds
    yield Figure(f"One stream {LARGE}, a repeat over its first reply", speedup, "x", at_least=1, note=note)


def _median_rate(rig: Rig, engine: Engine) -> float:
    jobs = [random_job(engine.vocab_size, *rig.sizes.stream_tokens) for _ in range(rig.sizes.rounds)]
    usages = [_reply(engine, job)[1] for job in jobs]
    return statistics.median((usage.completion_tokens - 1) / usage.decode_seconds for usage in usages)


def _reply(engine: Engine, job: Job) -> tuple[list[int], Usage]:
    submit(engine, [job])
    outputs = []
    while engine.has_work:
        outputs += step(engine)
    usage = next(output.usage for output in outputs if output.usage)
    return [token for output in outputs for choice in output.choices for token in choice.token_ids], usage
