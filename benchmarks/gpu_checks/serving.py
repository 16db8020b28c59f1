"""The whole engine's speed."""

import statistics
from collections.abc import Iterable, Iterator

from torch.profiler import DeviceType, ProfilerActivity, profile

from radixserve.engine.core.engine import Engine

from .attention import READ_BANDWIDTH
from .models import build_engine, model_config
from .plan import LARGE
from .report import Figure
from .rig import Rig
from .workload import count_new_tokens, offline_jobs, random_job, run, step, submit, warm_up_jobs


def offline_time(model: str) -> str:
    """The name of the figure that other sections compare with."""
    return f"Offline {model}, time"


def one_stream(rig: Rig) -> Iterator[Figure]:
    engine, config = _warm_engine(rig, LARGE), model_config(rig, LARGE)
    rate = statistics.median(_decode_rate(rig, engine) for _ in range(rig.sizes.rounds))
    yield Figure(f"One stream {LARGE}", rate, "tokens/s", note="after the first token")
    # A token reads one row of the embedding table, and all of every other matrix.
    table_bytes = config.vocab_size * config.hidden_size * rig.dtype.itemsize
    limit = rig.earlier(READ_BANDWIDTH) * 1e9 / (engine.stats()["weight_bytes"] - table_bytes)
    note = f"reading the weights allows {limit:.0f} tokens/s"
    yield Figure(f"One stream {LARGE}, of the limit", 100 * rate / limit, "%", at_least=85, note=note)


def offline(rig: Rig, model: str) -> Iterator[Figure]:
    engine = _warm_engine(rig, model)
    jobs = offline_jobs(rig, engine.vocab_size)
    seconds, stats, graphs = run(rig, engine, jobs), engine.stats(), engine.runner.forward.graphs
    note = f"{len(jobs)} requests, {stats['preemptions']} preemptions, {len(graphs or ())} graphs"
    yield Figure(offline_time(model), seconds, "s", note=note)
    yield Figure(f"Offline {model}, output", count_new_tokens(jobs) / seconds, "tokens/s")


def deterministic(rig: Rig, model: str) -> Iterator[Figure]:
    usual_seconds, engine = rig.earlier(offline_time(model)), _warm_engine(rig, model, deterministic=True)
    seconds = run(rig, engine, offline_jobs(rig, engine.vocab_size))
    cost = 100 * (seconds / usual_seconds - 1)
    yield Figure(f"Offline {model}, time added by deterministic", cost, "%", at_most=20)


def busy(rig: Rig, model: str) -> Iterator[Figure]:
    """Profiling slows the host, so the device's time in this run is set against the unprofiled run."""
    usual_seconds, engine = rig.earlier(offline_time(model)), _warm_engine(rig, model)
    with profile(activities=[ProfilerActivity.CPU if rig.tiny else ProfilerActivity.CUDA]) as profiled:
        seconds = run(rig, engine, offline_jobs(rig, engine.vocab_size))
    # The raw events: building torch's own tables of this many would take minutes.
    events = profiled.profiler.kineto_results.events()
    device_type = DeviceType.CPU if rig.tiny else DeviceType.CUDA
    spans = [(event.start_ns(), event.end_ns()) for event in events if event.device_type() == device_type]
    if not spans:
        raise RuntimeError("the profiler saw no kernels")
    working = _covered_length(spans) / 1e9
    note = f"{len(spans):,} kernels and copies; {100 * working / seconds:.0f}% of the profiled run"
    yield Figure(f"Offline {model}, device busy", 100 * working / usual_seconds, "%", at_least=95, note=note)


def _covered_length(spans: Iterable[tuple[int, int]]) -> int:
    covered = reached = 0
    for start, end in sorted(spans):
        covered += max(0, end - max(start, reached))
        reached = max(reached, end)
    return covered


def _warm_engine(rig: Rig, model: str, deterministic: bool = False) -> Engine:
    engine = build_engine(rig, model, deterministic)
    run(rig, engine, warm_up_jobs(rig, engine.vocab_size))
    return engine


def _decode_rate(rig: Rig, engine: Engine) -> float:
    job = random_job(engine.vocab_size, *rig.sizes.stream_tokens)
    submit(engine, [job])
    usages = []
    while engine.has_work:
        usages += [output.usage for output in step(engine) if output.usage]
    return (usages[0].completion_tokens - 1) / usages[0].decode_seconds
