"""Mixed load through real TorchServe, with worker kills. Fails on a wrong answer, a hang or a leak."""

import argparse
import json
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from comparison.hardware import describe_hardware
from measuring import SMALL_MODEL
from soaking.jobs import solve_jobs
from soaking.run import Load, Observations, soak
from soaking.verdict import judge, summarize

from radixserve.engine.models.checkpoint import locate
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import parse_settings
from radixserve.handler.cli.bench.errors import BenchError

# A pool for about two dozen requests, and drafts in every step even where they don't pay.
SETTINGS = {
    "kv_cache_tokens": "2048",
    "max_model_len": "512",
    "speculative.method": "ngram",
    "speculative.adaptive": "false",
    "speculative.max_nodes": "3",
}


def parse_options(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--model", default=SMALL_MODEL, help="a Hugging Face id or a folder")
    parser.add_argument("--minutes", type=float, default=30, help="of load, not counting recoveries")
    parser.add_argument("--clients", type=int, default=256, help="each sends a request when its last ends")
    parser.add_argument("--kills", type=int, default=3, help="all in the first 40%% of the run")
    parser.add_argument("--scalings", type=int, default=1, help="to two workers and back, before the kills")
    parser.add_argument("--prompts", type=int, default=200, help="how many different requests there are")
    parser.add_argument("--seed", type=int, default=0, help="of the requests and of each client's behaviour")
    parser.add_argument("--hang-seconds", type=float, default=600, help="the silence that counts as a hang")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a server setting")
    parser.add_argument(
        "--output", type=Path, default=Path("build/soak"), help="for soak.json and server.log"
    )
    options = parser.parse_args(arguments)
    if not (0 < options.minutes < 10**6 and min(options.clients, options.prompts, options.hang_seconds) > 0):
        parser.error("--minutes, --clients, --prompts and --hang-seconds must be positive")
    if min(options.kills, options.scalings) < 0 or not all("=" in each for each in options.set):
        parser.error("--kills and --scalings can't be negative, and --set takes KEY=VALUE")
    options.settings = SETTINGS | dict(each.split("=", 1) for each in options.set)
    options.load = Load(
        60 * options.minutes,
        options.clients,
        options.kills,
        options.scalings,
        options.seed,
        options.hang_seconds,
    )
    return options


def observe(options: argparse.Namespace) -> Observations:
    parse_settings({**options.settings, "model": options.model})  # a misspelt one shouldn't cost a minute
    model = locate(options.model).absolute()
    print(f"Computing {options.prompts} reference answers", flush=True)
    jobs = solve_jobs(str(model), options.settings, options.prompts, options.seed)
    print(f"Soaking for {options.minutes:g} minutes; the server's log is in {options.output}", flush=True)
    return soak(model, options.settings, jobs, options.load, options.output)


def report(options: argparse.Namespace, seen: Observations) -> int:
    """Returns the exit status."""
    verdict = judge(seen, speculates=options.settings["speculative.method"] != "none")
    setup = {"model": options.model, "hardware": describe_hardware(), "settings": options.settings}
    (options.output / "soak.json").write_text(json.dumps(setup | asdict(options.load) | verdict, indent=1))
    print(summarize(verdict))
    return 1 if verdict["failures"] else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    try:
        chosen = parse_options()
        sys.exit(report(chosen, observe(chosen)))
    except (BenchError, StartupError) as error:
        sys.exit(f"soak.py: {error}")
    except KeyboardInterrupt:
        sys.exit("soak.py: interrupted")
