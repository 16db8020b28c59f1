"""What the disk tier saves after a restart, and what it costs while serving."""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from measuring import SMALL_MODEL, Job, print_table, start_engine, time_jobs

from radixserve.engine import SamplingParams
from radixserve.engine.data import TokenData
from radixserve.handler.bench.workloads import STANDARD_WORKLOADS, RandomWorkload, Vocabulary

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
        engine.offloader.flush()
    return seconds[0], seconds[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path(), help="a place on the disk to measure")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        restarts = [first_token_seconds(options.model, Path(folder)) for _ in range(options.rounds)]
        engines = [start_engine(options.model), start_engine(options.model, offload={"disk_path": folder})]
        batch = STANDARD_WORKLOADS["batch"]
        batches = [
            tuple(time_jobs(engine, jobs_of(batch), batch.clients).seconds for engine in engines)
            for _ in range(options.rounds)
        ]
        engines[1].offloader.flush()

    rows = []
    for name, pairs in (
        ("First token after a 4,096-token prefix", restarts),
        ("The `batch` workload", batches),
    ):
        without, with_disk = (statistics.median(column) for column in zip(*pairs, strict=True))
        ratio = statistics.median(first / second for first, second in pairs)
        rows.append([name, f"{without:.2f} s", f"{with_disk:.2f} s", f"{ratio:.2f}"])
    print_table(options.model, ["", "Computed", "With the disk tier", "Speed ratio"], rows)


if __name__ == "__main__":
    main()
