"""Compare radixserve with other CPU servers, in alternation. Linux only; see docs/bench.md.

Writes JSON, a Markdown table and a plot. Results merge into the JSON, so rows can be run one at a time.
"""

import argparse
import signal
import sys
from pathlib import Path

from comparison.chart import write_chart
from comparison.results import load_results, save_results
from comparison.rows import PEERS, ROWS
from comparison.sections import SECTIONS, Comparison
from comparison.tables import find_failures, to_markdown
from comparison.workspace import Workspace

from radixserve.handler.cli.bench.errors import BenchError

BUILD = Path(__file__).resolve().parents[1] / "build" / "compare"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face id or a folder")
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=f"of {', '.join(ROWS)}")
    add(
        "--sections", nargs="*", choices=SECTIONS, default=SECTIONS, help="with none, only redraw the results"
    )
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    add("--rounds", type=int, default=3)
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a further setting for radixserve")
    add("--transformers-dtype", choices=("float32", "bfloat16"), help="default: its faster one on this CPU")
    add("--output", type=Path, help="the JSON file; the .md and .png go beside it")
    add("--peers-venv", type=Path, default=BUILD / "peers")
    add("--transformers-venv", type=Path, default=BUILD / "transformers")
    add(
        "--gguf-dir",
        type=Path,
        default=BUILD / "gguf",
        help="holds MODELNAME-FORMAT.gguf",
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not all("=" in setting for setting in options.set):
        parser.error("--set takes KEY=VALUE")
    if options.output and options.output.suffix != ".json":
        parser.error("--output must end in .json")
    return options


def compare(options: argparse.Namespace) -> int:
    output = options.output or BUILD / f"{Path(options.model).name}.json"
    results = load_results(output, options.model)

    def publish() -> None:
        save_results(output, results)
        output.with_suffix(".md").write_text(to_markdown(results), encoding="utf-8")
        if results.peer:
            write_chart(output.with_suffix(".png"), results)

    workspace = Workspace(
        options.model, options.peers_venv, options.transformers_venv, options.gguf_dir, BUILD / "logs"
    )
    comparison = Comparison(
        workspace, results, options.peers, options.rounds, options.set, options.transformers_dtype, publish
    )
    publish()  # an output that can't be written shows now, and not after minutes of timing
    for name in dict.fromkeys(options.rows):
        comparison.measure_row(ROWS[name], options.sections)
    if "startup" in options.sections:
        comparison.measure_startup()
    print(to_markdown(results))
    print(f"Written to {output}, with the table and plot beside it.", file=sys.stderr)
    return 1 if find_failures(results) else 0


if __name__ == "__main__":
    # Unwind as Ctrl-C does: a frozen server would otherwise stay behind for ever.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        sys.exit(compare(parse_options()))
    except (BenchError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
