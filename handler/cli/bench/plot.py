"""The results as a picture. Needs the `plot` extra."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, groupby
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from radixserve.handler.cli.bench.metrics import Latency, Summary
from radixserve.handler.cli.bench.report import format_latency, format_throughput

# Okabe and Ito's colours, which stay distinct to colour-blind readers.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
_TITLES = (
    "Output tokens per second\nhigher is better",
    "Time to first token, ms\nmedian / p99, lower is better",
    "Inter-token latency, ms\nmedian / p99, lower is better",
)


@dataclass(frozen=True)
class Bar:
    name: str
    color: str
    length: float
    caption: str
    pale_length: float = 0.0


def draw_bars(axes: Axes, bars: Sequence[Bar], show_names: bool = True) -> None:
    """Horizontal bars that carry their own figures, so that every panel can have its own scale."""
    for row, bar in enumerate(bars):
        axes.barh(row, bar.pale_length, height=0.7, color=bar.color, alpha=0.3)
        axes.barh(row, bar.length, height=0.7, color=bar.color)
        end = max(bar.length, bar.pale_length)
        axes.annotate(
            bar.caption, (end, row), xytext=(4, 0), textcoords="offset points", va="center", fontsize=9
        )
    axes.set_xlim(0, 1.75 * max(max(bar.length, bar.pale_length) for bar in bars) or 1)
    axes.set_ylim(len(bars) - 0.3, -0.7)
    axes.set_xticks([])
    axes.set_yticks(range(len(bars)), [bar.name if show_names else "" for bar in bars], parse_math=False)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_color("0.7")


def write_plot(path: Path, summaries: Sequence[Summary]) -> None:
    """A row of panels for each workload: throughput, time to first token and inter-token latency."""
    groups = [list(group) for _, group in groupby(summaries, key=lambda summary: summary.workload)]
    height = 0.7 + len(groups) * (0.35 + 0.32 * len(groups[0]))
    figure = Figure(figsize=(11, height), layout="constrained")
    grid = figure.subplots(len(groups), len(_TITLES), squeeze=False)
    for axes, title in zip(grid[0], _TITLES, strict=True):
        axes.set_title(title, loc="left", fontsize=10)
    for (throughput, first_token, inter_token), group in zip(grid, groups, strict=True):
        colored = list(zip(group, cycle(COLORS)))
        draw_bars(throughput, [_throughput_bar(summary, color) for summary, color in colored])
        draw_bars(
            first_token, [_latency_bar(each.time_to_first_token, color) for each, color in colored], False
        )
        draw_bars(
            inter_token, [_latency_bar(each.inter_token_latency, color) for each, color in colored], False
        )
        throughput.set_ylabel(
            group[0].workload,
            rotation=0,
            ha="right",
            va="center",
            weight="bold",
            labelpad=12,
            parse_math=False,
        )
    figure.align_ylabels()
    figure.savefig(path, dpi=130)


def _throughput_bar(summary: Summary, color: str) -> Bar:
    caption = format_throughput(summary)
    if ratio := summary.ratio:
        caption += (
            f"  ({max(ratio, 1 / ratio):.2f}\N{MULTIPLICATION SIGN} {'slower' if ratio >= 1 else 'faster'})"
        )
    return Bar(summary.server, color, summary.tokens_per_second or 0, caption)


def _latency_bar(latency: Latency | None, color: str) -> Bar:
    median, p99 = (latency.median, latency.p99) if latency else (0, 0)
    return Bar("", color, median, format_latency(latency), pale_length=p99)
