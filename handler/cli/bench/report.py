"""The results as a table and as JSON."""

import math
from collections.abc import Sequence
from pathlib import Path

import msgspec
from rich import box
from rich.table import Table
from rich.text import Text

from radixserve.handler.cli.bench.client import Server
from radixserve.handler.cli.bench.metrics import Latency, Run, Summary
from radixserve.handler.cli.bench.workloads import Pace


def format_number(value: float | None) -> str:
    """Three significant digits or more, and never an exponent."""
    if value is None:
        return "-"
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:,.{min(decimals, 3)}f}"


def format_latency(latency: Latency | None) -> str:
    """The median and p99 in milliseconds."""
    if latency is None:
        return "-"
    return f"{format_number(latency.median * 1000)} / {format_number(latency.p99 * 1000)}"


def make_table(summaries: Sequence[Summary]) -> Table:
    first_server = summaries[0].server
    has_ratios = any(summary.server != first_server for summary in summaries)
    caption = "TTFT: time to first token. ITL: inter-token latency."
    if has_ratios:
        caption += f"\nRatio: the throughput of {first_server} over that of the row's server."
    for summary in summaries:
        if (rate := summary.reusable_hit_rate) is not None:
            caption += (
                f"\n{summary.workload} on {summary.server}: {rate:.1%} of the reusable tokens were hits."
            )
    table = Table(
        box=box.SIMPLE_HEAD,
        caption=Text(caption),
        caption_justify="left",
        padding=(0, 1, 0, 0),
        show_edge=False,
        pad_edge=False,
    )
    table.add_column("Workload", overflow="fold")
    table.add_column("Server", overflow="fold")
    headers = ["Tokens/s", "TTFT, ms\nmedian / p99", "ITL, ms\nmedian / p99", "Cache\nhits"]
    for header in [*headers, "Ratio"] if has_ratios else headers:
        table.add_column(header, justify="right", no_wrap=True)
    for summary in summaries:
        cells = [
            summary.workload if summary.server == first_server else "",
            summary.server,
            format_throughput(summary),
            format_latency(summary.time_to_first_token),
            format_latency(summary.inter_token_latency),
            "-" if summary.cache_hit_rate is None else f"{summary.cache_hit_rate:.0%}",
        ]
        if has_ratios:
            cells.append("" if summary.ratio is None else f"{summary.ratio:.2f}x")
        table.add_row(*map(Text, cells), style="red" if summary.failed_rounds else None)
    return table


def format_throughput(summary: Summary) -> str:
    if summary.tokens_per_second is None:
        return "failed"
    return format_number(summary.tokens_per_second) + ("*" if summary.failed_rounds else "")


def describe_failures(summary: Summary) -> str:
    """The commonest reasons why rounds are missing from a summary."""
    reasons = sorted(summary.errors.items(), key=lambda item: -item[1])[:3]
    return (
        f"{summary.workload} on {summary.server}: {summary.failed_rounds} of {summary.rounds} rounds failed "
        "and are left out. " + "; ".join(f"{count} x {reason}" for reason, count in reasons)
    )


def write_json(
    path: Path, servers: Sequence[Server], pace: Pace, summaries: Sequence[Summary], runs: Sequence[Run]
) -> None:
    report = {
        "servers": [{"label": server.label, "url": server.url, "model": server.model} for server in servers],
        "pace": pace,
        "summary": summaries,
        "runs": runs,
    }
    path.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
