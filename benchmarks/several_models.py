"""Serves models together, fills their KV caches, and compares the peak of their memory with `doctor`'s sum.

With no model named, it takes three whose KV is large and whose tokens are nearly free, so that caches of the
default size fill quickly. `--cores` measures how the models share the processor instead.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from comparison.processes import ProcessTree, find_free_ports
from front_door import VOCAB_SIZE, save_free_model
from measuring import print_table

from radixserve.handler.cli.bench.client import Server, get
from radixserve.handler.cli.bench.runner import time_workload
from radixserve.handler.cli.bench.workloads import Pace, RandomWorkload, Vocabulary

GIB = 2**30
COMMAND = Path(sys.executable).with_name("radixserve")
PROMPT_TOKENS = 32
LEAST_AVAILABLE_BYTES = GIB


class PeakWatch:
    """Samples the processes' resident memory, in which a file that several of them map counts once."""

    def __init__(self, processes: ProcessTree) -> None:
        self.peak_bytes = 0
        self.least_available_bytes = psutil.virtual_memory().available
        self._processes = processes
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._is_over.set()
        self._thread.join()
        self._sample()

    def _watch(self) -> None:
        while not self._is_over.wait(0.5):
            self._sample()
            if self.least_available_bytes < LEAST_AVAILABLE_BYTES:
                print("The machine is running out of memory, so the server is being stopped.", flush=True)
                self._processes.root.kill()
                return

    def _sample(self) -> None:
        anonymous = 0
        files: Counter[str] = Counter()
        for process in self._processes.members():
            with suppress(psutil.Error):
                for region in process.memory_maps():
                    anonymous += region.anonymous
                    files[region.path] = max(files[region.path], region.rss - region.anonymous)
        self.peak_bytes = max(self.peak_bytes, anonymous + files.total())
        self.least_available_bytes = min(self.least_available_bytes, psutil.virtual_memory().available)


def ask_doctor(arguments: Sequence[str]) -> float:
    """Its sum, in GiB."""
    report = subprocess.run([COMMAND, "doctor", *arguments], capture_output=True, text=True).stdout
    print(report, flush=True)
    if not (total := re.search(r"^ok +Total +([\d.,]+) (.)iB", report, re.MULTILINE)):
        sys.exit("The models don't fit.")
    return float(total[1].replace(",", "")) / (1 if total[2] == "G" else 1024)


def run(server: Server, workload: RandomWorkload) -> float:
    result = time_workload(server, workload, Pace(), 0)
    if not result.tokens_per_second:
        raise RuntimeError(f"{server.label}: {result.errors}")
    return result.tokens_per_second


def fill(server: Server) -> tuple[str, str, str]:
    while True:
        kv = msgspec.json.decode(get(server, "/stats"))["kv"]
        if kv["free_pages"] <= kv["total_pages"] // 100:
            size = f"{kv['total_pages'] * kv['page_bytes'] / GIB:.2f} GiB"
            return server.label, size, f"{1 - kv['free_pages'] / kv['total_pages']:.0%}"
        run(server, RandomWorkload("fill", 32, max(32, kv["free_pages"] // 2), PROMPT_TOKENS, 1))


def measure_memory(servers: Sequence[Server], watch: PeakWatch, estimate: float) -> None:
    with ThreadPoolExecutor(len(servers)) as pool:
        print_table("KV caches", ["Model", "Size", "Filled"], list(pool.map(fill, servers)))
    watch.stop()
    peak, least = watch.peak_bytes / GIB, watch.least_available_bytes / GIB
    row = f"{estimate:.2f} GiB", f"{peak:.2f} GiB", f"{estimate / peak - 1:+.1%}", f"{least:.2f} GiB"
    print_table("Memory", ["doctor", "Peak", "Error", "Least available"], [row])


def measure_cores(first: Server, second: Server, rounds: int) -> None:
    """The first model decodes, while the second is idle, decodes or reads prompts."""
    decoding, reading = (
        RandomWorkload("decodes", 1, 1, 16, 256),
        RandomWorkload("reads prompts", 1, 8, 256, 1),
    )
    shares: dict[str, list[tuple[float, float]]] = {decoding.name: [], reading.name: []}
    for _ in range(rounds):
        alone = run(first, decoding)
        for workload in (decoding, reading):
            neighbour_alone = run(second, workload)
            with ThreadPoolExecutor(2) as pool:
                own, neighbours = pool.map(run, (first, second), (decoding, workload))
            shares[workload.name].append((own / alone, neighbours / neighbour_alone))
    rows = [
        (name, *(f"{statistics.median(each):.2f}" for each in zip(*pairs, strict=True)))
        for name, pairs in shares.items()
    ]
    print_table("Speed over the same work alone", ["The second model", "The first", "The second"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--set", action="append", default=[], dest="settings")
    parser.add_argument("--cores", action="store_true", help="needs two models")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models, vocabulary = options.models, Vocabulary()
        if not models:
            save_free_model(Path(folder), num_hidden_layers=16, num_attention_heads=16, head_dim=256)
            models, vocabulary = [folder] * 3, Vocabulary(VOCAB_SIZE)
        port = find_free_ports(5)
        arguments = [f"m{index}={model}" for index, model in enumerate(models)]
        arguments += [f"--port={port}", *(f"--set={setting}" for setting in options.settings)]
        servers = [
            Server(f"m{index}", f"http://127.0.0.1:{port}/predictions/m{index}/1.0/v1", vocabulary=vocabulary)
            for index in range(len(models))
        ]
        estimate = 0.0 if options.cores else ask_doctor(arguments)
        processes = ProcessTree([COMMAND, "serve", "--no-auth", *arguments], Path(folder, "serve.log"))
        try:
            watch = None if options.cores else PeakWatch(processes)
            while "OPENAI_BASE_URL" not in processes.log_path.read_text():
                if processes.root.poll() is not None:
                    raise processes.failure("the server stopped")
                time.sleep(0.2)
            if watch:
                measure_memory(servers, watch, estimate)
            else:
                measure_cores(servers[0], servers[1], options.rounds)
        finally:
            processes.stop()


if __name__ == "__main__":
    main()
