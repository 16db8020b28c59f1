"""From replies to the figures of one run, and from runs to medians and ratios."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

import msgspec
import numpy as np

from radixserve.handler.cli.bench.replies import TimedReply


class Latency(msgspec.Struct, frozen=True):
    """In seconds."""

    median: float
    p99: float


class Figures(msgspec.Struct, kw_only=True):
    """A figure is None where it doesn't apply, and all are None after a failure."""

    workload: str
    server: str
    errors: dict[str, int] = {}  # how many requests failed for each reason
    seconds: float | None = None
    tokens_per_second: float | None = None
    time_to_first_token: Latency | None = None
    inter_token_latency: Latency | None = None
    cache_hit_rate: float | None = None
    reusable_hit_rate: float | None = None  # of the tokens that a conversation's earlier turns had


class Run(Figures, kw_only=True):
    round: int
    requests: int
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    chunk_gap: Latency | None = None
    client_cpu_seconds: float | None = None


class Summary(Figures, kw_only=True):
    """Each figure's median over the rounds that had no failure."""

    rounds: int
    failed_rounds: int
    ratio: float | None = None  # the first server's throughput over this one's


def measure(
    workload: str, server: str, round_number: int, replies: Sequence[TimedReply], embeds: bool = False
) -> Run:
    """The throughput is of output tokens, or if the workload `embeds`, of the prompts'."""
    run = Run(workload=workload, server=server, round=round_number, requests=len(replies))
    run.errors = dict(Counter(reply.error for reply in replies if reply.error))
    if run.errors:
        return run  # dropping a request lightens the load, so the other replies' times mean nothing either
    run.seconds = max(reply.ended_at for reply in replies) - min(reply.sent_at for reply in replies)
    run.prompt_tokens = sum(reply.prompt_tokens for reply in replies)
    run.output_tokens = sum(reply.output_tokens for reply in replies)
    run.tokens_per_second = (run.prompt_tokens if embeds else run.output_tokens) / run.seconds
    run.time_to_first_token = _latency((first_token_at(reply) - reply.sent_at, 1) for reply in replies)
    gaps = [
        (later - earlier, max(1, reply.output_tokens / len(reply.chunk_times)))
        for reply in replies
        if reply.output_tokens > 1
        for earlier, later in pairwise(reply.chunk_times)
    ]
    run.chunk_gap = _latency((gap, 1) for gap, _ in gaps)
    run.inter_token_latency = _latency((gap / tokens, tokens) for gap, tokens in gaps)
    if run.prompt_tokens and any(reply.cached_tokens is not None for reply in replies):
        run.cache_hit_rate = sum(reply.cached_tokens or 0 for reply in replies) / run.prompt_tokens
        if reusable := sum(reply.reusable_tokens for reply in replies):
            hits = sum(min(reply.cached_tokens or 0, reply.reusable_tokens) for reply in replies)
            run.reusable_hit_rate = hits / reusable
    return run


def first_token_at(reply: TimedReply) -> float:
    """A reply may have no text at all, as when its one token is part of a character."""
    return reply.chunk_times[0] if reply.chunk_times else reply.ended_at


def summarize(runs: Sequence[Run]) -> list[Summary]:
    """One summary for each workload and server, in the order in which they first ran."""
    groups: dict[str, dict[str, list[Run]]] = {}
    for run in runs:
        groups.setdefault(run.workload, {}).setdefault(run.server, []).append(run)
    summaries = []
    for by_server in groups.values():
        first, *others = by_server.values()
        summaries.append(_summarize_rounds(first, ratio=None))
        summaries.extend(_summarize_rounds(other, _median_ratio(first, other)) for other in others)
    return summaries


def _summarize_rounds(runs: Sequence[Run], ratio: float | None) -> Summary:
    return Summary(
        workload=runs[0].workload,
        server=runs[0].server,
        errors=dict(sum((Counter(run.errors) for run in runs), Counter[str]())),
        rounds=len(runs),
        failed_rounds=sum(bool(run.errors) for run in runs),
        ratio=ratio,
        seconds=_median(run.seconds for run in runs),
        tokens_per_second=_median(run.tokens_per_second for run in runs),
        time_to_first_token=_median_latency(run.time_to_first_token for run in runs),
        inter_token_latency=_median_latency(run.inter_token_latency for run in runs),
        cache_hit_rate=_median(run.cache_hit_rate for run in runs),
        reusable_hit_rate=_median(run.reusable_hit_rate for run in runs),
    )


def _median_ratio(first: Sequence[Run], other: Sequence[Run]) -> float | None:
    """Ratios are taken within a round, because the machine's speed drifts between rounds."""
    speeds = {run.round: run.tokens_per_second for run in first}
    return _median(
        speed / run.tokens_per_second
        for run in other
        if run.tokens_per_second and (speed := speeds.get(run.round))
    )


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _median_latency(latencies: Iterable[Latency | None]) -> Latency | None:
    known = [latency for latency in latencies if latency]
    if not known:
        return None
    return Latency(
        statistics.median(each.median for each in known), statistics.median(each.p99 for each in known)
    )


def _latency(weighted_samples: Iterable[tuple[float, float]]) -> Latency | None:
    if not (samples := list(weighted_samples)):
        return None
    values, weights = zip(*samples, strict=True)
    median, p99 = np.percentile(values, [50, 99], weights=weights, method="inverted_cdf")
    return Latency(float(median), float(p99))
