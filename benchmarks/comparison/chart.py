"""The results as a picture: a panel for each row."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from radixserve.handler.cli.bench.plot import COLORS, Bar, draw_bars
from radixserve.handler.cli.bench.report import format_throughput

from .contenders import OURS, TRANSFORMERS
from .results import Results
from .rows import LLAMA, OPENVINO
from .tables import in_row_order

_COLOR_OF = dict(zip((OURS, LLAMA, OPENVINO, TRANSFORMERS), COLORS, strict=False))


def write_chart(path: Path, results: Results) -> None:
    panels = list(in_row_order(results.peer))
    num_columns = min(2, len(panels))
    num_rows = math.ceil(len(panels) / num_columns)
    figure = Figure(figsize=(10, 0.6 + 1.8 * num_rows), layout="constrained")
    hardware = panels[0][1].environment.hardware
    figure.suptitle(
        f"{Path(results.model).name}: output tokens per second\n{hardware}", fontsize=11, parse_math=False
    )
    for index, (row, pairing) in enumerate(panels, start=1):
        summaries = list(pairing.summary)
        if row.name in results.transformers:
            summaries.append(results.transformers[row.name].summary[1])
        axes = figure.add_subplot(num_rows, num_columns, index)
        bars = [
            Bar(each.server, _COLOR_OF[each.server], each.tokens_per_second or 0, format_throughput(each))
            for each in summaries
        ]
        draw_bars(axes, bars)
        axes.set_ylim(bottom=3.7 if results.transformers else 2.7)  # bars are equally thick in every panel
        best = pairing.best_other
        outcome = "failed" if best.ratio is None else f"{best.ratio:.2f}\N{MULTIPLICATION SIGN} {best.server}"
        axes.set_title(f"{row.weights} {row.workload}: {outcome}", loc="left", fontsize=10, weight="bold")
    figure.savefig(path, dpi=130)
