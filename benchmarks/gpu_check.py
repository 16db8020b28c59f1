"""Check and time the whole GPU path, offline and from a bare checkout; see docs/gpu-kernels.md.

Writes JSON and a Markdown table after each section. Exits with 1 if one fails or misses a target.
"""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from gpu_checks.plan import PART_SECONDS, PARTS, SECTIONS
from gpu_checks.report import Report
from gpu_checks.worker import Worker

BUILD = Path(__file__).resolve().parents[1] / "build"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tiny", action="store_true", help="rehearse in Triton's interpreter, which reports no speeds")
    add("--parts", nargs="+", choices=PARTS, metavar="NAME", help=f"of {', '.join(PARTS)}; default: all")
    add("--sections", nargs="+", choices=SECTIONS, metavar="NAME", help=f"of {', '.join(SECTIONS)}")
    add("--seconds", type=float, help=f"the limit on the whole run; default: {PART_SECONDS} for each part")
    add("--output", type=Path, default=BUILD / "gpu_check.json", help="the .md goes beside it")
    options = parser.parse_args()
    if options.output.suffix != ".json":
        parser.error("--output must end in .json")
    options.parts = options.parts or ([] if options.sections else list(PARTS))
    if options.seconds is None:
        options.seconds = PART_SECONDS * max(1, len(options.parts))
    if not 0 < options.seconds <= 86400:
        parser.error("--seconds must be more than 0 and at most 86400")
    return options


def check(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + options.seconds
    chosen = set(options.sections or ()).union(*(PARTS[part] for part in options.parts))
    chosen |= {needed for name in chosen for needed in SECTIONS[name].needs}
    report = Report(options.output, options.tiny, [name for name in SECTIONS if name in chosen])
    report.save()  # an output that can't be written shows now, and not after minutes of timing
    with tempfile.TemporaryDirectory() as scratch, Worker(options.tiny, Path(scratch)) as worker:
        report.environment = worker.start(options.seconds)
        for name in report.outcomes:
            if (seconds_left := deadline - time.monotonic()) <= 0:
                break
            # No section may use up the time of all the others.
            outcome = worker.run(
                name, report.values(), min(seconds_left, options.seconds / min(3, len(chosen)))
            )
            report.outcomes[name] = outcome
            report.save()
            print(f"{name}: {outcome.error or 'done'} ({outcome.seconds:.0f} s)", file=sys.stderr)
    print(report.to_markdown())
    print(f"Written to {options.output}, with the table beside it.", file=sys.stderr)
    return 0 if report.passed else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the worker ends too
    try:
        sys.exit(check(parse_options()))
    except OSError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
