"""The results as Markdown, beside their targets."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import TypeVar

from radixserve.handler.cli.bench.metrics import Summary
from radixserve.handler.cli.bench.report import (
    describe_failures,
    format_latency,
    format_number,
    format_throughput,
)

from .results import Pairing, Results
from .rows import FRONT_DOOR_TARGET, LIMIT_TARGET, MEMORY_ALLOWANCE, PEERS, ROWS, STARTUP_TARGET, Row

Entry = TypeVar("Entry")


def to_markdown(results: Results) -> str:
    parts = [
        f"# {results.model}",
        "Speeds are output tokens per second, prefill included. A ratio is the median of the rounds' ratios. "
        "The targets are set for SmolLM2-135M on two cores.",
        _peer_table(results),
        _latency_table(results),
        _transformers_table(results),
        _engine_table(results),
        _startup_table(results),
        _memory_table(results),
        *(f"**Failure:** {describe_failures(summary)}" for summary in find_failures(results)),
        _setup(results),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def find_failures(results: Results) -> list[Summary]:
    pairings = [*results.peer.values(), *results.transformers.values(), *results.engine.values()]
    return [summary for pairing in pairings for summary in pairing.summary if summary.failed_rounds]


def in_row_order(entries: Mapping[str, Entry]) -> Iterator[tuple[Row, Entry]]:
    return ((row, entries[name]) for name, row in ROWS.items() if name in entries)


def _peer_table(results: Results) -> str:
    def line(row: Row, pairing: Pairing) -> list[str]:
        speeds = {summary.server: _speed(summary) for summary in pairing.summary}
        share = pairing.share_of_limit
        return [
            *_names(row),
            _speed(pairing.summary[0]),
            *(speeds.get(peer, "-") for peer in PEERS.values()),
            _ratio(pairing),
            "-" if share is None else f"{share:.0%}",
            f"{row.target}x",
            _verdict(pairing, row.target),
        ]

    return _table(
        "Against the peers",
        [
            "Weights",
            "Workload",
            "radixserve",
            *PEERS.values(),
            "Over the best",
            "Of the limit",
            "Target",
            "Met",
        ],
        starmap(line, in_row_order(results.peer)),
        note=f"A row at {LIMIT_TARGET:.0%} of its limit has met its target, whatever the ratio.",
    )


def _latency_table(results: Results) -> str:
    return _table(
        "Latency, in ms (median / p99)",
        ["Weights", "Workload", "Server", "Time to first token", "Inter-token latency", "Cache hits"],
        (
            [
                *_names(row),
                summary.server,
                format_latency(summary.time_to_first_token),
                format_latency(summary.inter_token_latency),
                "-" if summary.cache_hit_rate is None else f"{summary.cache_hit_rate:.0%}",
            ]
            for row, pairing in in_row_order(results.peer)
            for summary in pairing.summary
        ),
    )


def _transformers_table(results: Results) -> str:
    return _table(
        "Against `transformers serve --continuous-batching`",
        ["Weights", "Workload", "Its dtype", "radixserve", "transformers serve", "Ratio"],
        (
            [*_names(row), str(pairing.environment.transformers_dtype), *_speeds(pairing)]
            for row, pairing in in_row_order(results.transformers)
        ),
        note="It takes no token ids, so its prompts are random words that come to the same number of tokens.",
    )


def _engine_table(results: Results) -> str:
    return _table(
        "The cost of TorchServe",
        ["Weights", "Workload", "Through TorchServe", "Bare engine", "Ratio", "Target", "Met"],
        (
            [*_names(row), *_speeds(pairing), f"{FRONT_DOOR_TARGET}x", _verdict(pairing, FRONT_DOOR_TARGET)]
            for row, pairing in in_row_order(results.engine)
        ),
    )


def _startup_table(results: Results) -> str:
    if not (startup := results.startup):
        return ""
    ratio = statistics.median(
        ours / other for ours, other in zip(startup.ours, startup.transformers, strict=True)
    )
    seconds = [f"{statistics.median(times):.1f} s" for times in (startup.ours, startup.transformers)]
    return _table(
        "Start to first token, with warm caches",
        ["radixserve", "transformers serve", "Ratio", "Target", "Met"],
        [[*seconds, f"{ratio:.2f}x", f"at most {STARTUP_TARGET}x", _yes_or_no(ratio <= STARTUP_TARGET)]],
    )


def _memory_table(results: Results) -> str:
    lines = []
    for row, use in in_row_order(results.memory):
        memory = use.after_workload
        beyond = memory.peak - memory.weights - memory.kv_in_use
        sizes = memory.weights, memory.kv_in_use, use.after_loading.peak, memory.resident, memory.peak, beyond
        lines.append(
            [*_names(row), *(f"{size / 1e6:,.0f}" for size in sizes), _yes_or_no(beyond <= MEMORY_ALLOWANCE)]
        )
    return _table(
        "The worker's memory, in MB",
        [
            "Weights",
            "Workload",
            "Their size",
            "KV in use",
            "Loading peak",
            "Resident",
            "Peak",
            "Overhead",
            "Met",
        ],
        lines,
        note="Read after one run on a fresh server. "
        "Overhead is the peak less the weights and the KV pages in use; "
        f"the target is at most {MEMORY_ALLOWANCE / 1e6:.0f} MB.",
    )


def _setup(results: Results) -> str:
    environments = results.environments()
    row_settings = {setting for row in ROWS.values() for setting in row.settings}
    facts = {
        "Hardware": [each.hardware for each in environments],
        "Versions": [f"{name} {number}" for each in environments for name, number in each.versions.items()],
        "Commit": [each.commit for each in environments],
        "Date": sorted(each.date[:10] for each in environments),
        "Further settings": [
            f"`{setting}`"
            for each in environments
            for setting in each.settings
            if setting not in row_settings
        ],
    }
    lines = [f"- {name}: {'; '.join(dict.fromkeys(values))}" for name, values in facts.items() if values]
    return "## Set-up\n\n" + "\n".join(lines) if lines else ""


def _table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]], note: str = "") -> str:
    if not (body := list(rows)):
        return ""
    lines = [f"| {' | '.join(cells)} |" for cells in (headers, ["---"] * len(headers), *body)]
    return "\n".join([f"## {title}", "", *lines, "", note]).rstrip()


def _names(row: Row) -> list[str]:
    return [row.weights, f"`{row.workload}`"]


def _speeds(pairing: Pairing) -> list[str]:
    """Both sides' speeds, then the ratio."""
    return [*map(_speed, pairing.summary), _ratio(pairing)]


def _speed(summary: Summary) -> str:
    return format_throughput(summary) + (f" ({format_number(summary.seconds)} s)" if summary.seconds else "")


def _ratio(pairing: Pairing) -> str:
    ratio = pairing.best_other.ratio
    return "-" if ratio is None else f"**{ratio:.2f}x**"


def _verdict(pairing: Pairing, target: float) -> str:
    ratio = pairing.best_other.ratio
    if ratio is None or any(summary.failed_rounds for summary in pairing.summary):
        return "failed"
    return _yes_or_no(ratio >= target or (pairing.share_of_limit or 0) >= LIMIT_TARGET)


def _yes_or_no(met: bool) -> str:
    return "yes" if met else "no"
