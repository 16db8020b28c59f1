"""What the disk tier saves after a restart, and what it costs while serving."""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from measuring import SMALL_MODEL, Job, print_table, start_engine, time_jobs

from radixserve.engine import SamplingParams
from radixserve.engine.types.data import TokenData
from radixserve.handler.cli.bench.workloads import STANDARD_WORKLOADS, RandomWorkload, Vocabulary

LONG_PREFIX = RandomWorkload("long prefix", 1, 2, unique_tokens=16, output_tokens=1, prefix_tokens=4096)


def jobs_of(workload: RandomWorkload) -> list[Job]:
    params = SamplingParams(max_tokens=workload.output_tokens, temperature=0, ignore_eos=True)
    return [([TokenData(request.prompt)], params) for request in workload.requests(Vocabulary())]


def forget_file_contents(folder: Path) -> None:
    """So that the restore reads the disk, not the kernel's page cache."""
    os.sync()
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token_seconds(model: str, folder: Path) -> tuple[float, float]:
    """Two prompts with one prefix, each on an engine that has just started."""
    seconds = []
    for job in jobs_of(LONG_PREFIX):
        engine = start_engine(model, offload={"disk_path": folder})
        forget_file_contents(folder)
        seconds.append(time_jobs(engine, [job], cache_salt="shared").seconds)
        engine.connector.flush()
    return seconds[0], seconds[1]


def restart_pairs(model: str, folder: Path, rounds: int) -> list[tuple[float, float]]:
    return [first_token_seconds(model, folder) for _ in range(rounds)]


def batch_pairs(model: str, folder: Path, rounds: int) -> list[tuple[float, float]]:
    """Each round the other engine goes first, so that a drift in the machine's speed favours neither."""
    plain, writing = start_engine(model), start_engine(model, offload={"disk_path": folder})
    batch, pairs = STANDARD_WORKLOADS["batch"], []
    for index in range(rounds):
        order = (writing, plain) if index % 2 else (plain, writing)
        seconds = {engine: time_jobs(engine, jobs_of(batch), batch.clients).seconds for engine in order}
        pairs.append((seconds[plain], seconds[writing]))
    writing.connector.flush()
    return pairs


PARTS = {"restart": restart_pairs, "batch": batch_pairs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path(), help="a place on the disk to measure")
    options = parser.parse_args()

    rows = []
    for part in options.parts:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            pairs = PARTS[part](options.model, Path(folder), options.rounds)
        without, with_disk = (f"{statistics.median(column):.2f} s" for column in zip(*pairs, strict=True))
        ratios = [first / second for first, second in pairs]
        rows.append(
            [
                part,
                without,
                with_disk,
                f"{statistics.median(ratios):.2f}",
                f"{min(ratios):.2f} to {max(ratios):.2f}",
            ]
        )
    print_table(options.model, ["", "Without the tier", "With it", "Speed ratio", "Range"], rows)


if __name__ == "__main__":
    main()
