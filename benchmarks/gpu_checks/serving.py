"""The whole engine's speed on many requests."""

from collections.abc import Iterable, Iterator

from torch.profiler import DeviceType, ProfilerActivity, profile

from .report import Figure
from .rig import Rig
from .workload import SAMPLED, count_new_tokens, offline_jobs, run, warm_engine


def offline_time(model: str) -> str:
    """The name of the figure that other sections compare with."""
    return f"Offline {model}, time"


def offline(rig: Rig, model: str) -> Iterator[Figure]:
    engine = warm_engine(rig, model)
    jobs = offline_jobs(rig, engine.vocab_size)
    seconds, stats, graphs = run(rig, engine, jobs), engine.stats(), engine.runner.forward.graphs
    note = f"{len(jobs)} requests, {stats['preemptions']} preemptions, {len(graphs or ())} graphs"
    yield Figure(offline_time(model), seconds, "s", note=note)
    yield Figure(f"Offline {model}, output", count_new_tokens(jobs) / seconds, "tokens/s")


def sampling(rig: Rig, model: str) -> Iterator[Figure]:
    usual_seconds, engine = rig.earlier(offline_time(model)), warm_engine(rig, model, SAMPLED)
    share = 100 * usual_seconds / run(rig, engine, offline_jobs(rig, engine.vocab_size), SAMPLED)
    yield Figure(f"Offline {model}, sampled and penalised, of the greedy rate", share, "%", at_least=90)


def fp8_kv(rig: Rig, model: str) -> Iterator[Figure]:
    usual_seconds, engine = rig.earlier(offline_time(model)), warm_engine(rig, model, kv_dtype="fp8")
    speedup = usual_seconds / run(rig, engine, offline_jobs(rig, engine.vocab_size))
    yield Figure(f"Offline {model}, FP8 KV over 16 bits", speedup, "x")


def deterministic(rig: Rig, model: str) -> Iterator[Figure]:
    usual_seconds, engine = rig.earlier(offline_time(model)), warm_engine(rig, model, deterministic=True)
    seconds = run(rig, engine, offline_jobs(rig, engine.vocab_size))
    cost = 100 * (seconds / usual_seconds - 1)
    yield Figure(f"Offline {model}, time added by deterministic", cost, "%", at_most=20)


def busy(rig: Rig, model: str) -> Iterator[Figure]:
    """Profiling slows the host, so the device's time in this run is set against the unprofiled run."""
    usual_seconds, engine = rig.earlier(offline_time(model)), warm_engine(rig, model)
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
