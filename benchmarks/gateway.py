"""What the gateway costs, and what a bystander's stream sees of an overload behind it."""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import aiohttp
import psutil
from comparison.contenders import HttpContender, start_server
from comparison.processes import find_free_ports
from front_door import VOCAB_SIZE, save_free_model
from measuring import SMALL_MODEL, print_table

from radixserve.handler.cli.bench.client import Server
from radixserve.handler.cli.bench.runner import time_workload
from radixserve.handler.cli.bench.workloads import STANDARD_WORKLOADS, Pace, Vocabulary

LARGE_BODY = json.dumps(
    {"prompt": [5], "max_tokens": 200, "ignore_eos": True, "user": "x" * 30_000_000}
).encode()
# Each token comes with 20 alternatives of a thousand letters, so the stream has 100 MB.
LARGE_STREAM = {"prompt": [5], "max_tokens": 5000, "ignore_eos": True, "stream": True, "logprobs": 20}
BYSTANDER = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True, "stream": True}
STUCK_SECONDS = 40

Load = Callable[[aiohttp.ClientSession], Awaitable[str]]


@contextmanager
def serving(model: str | Path, vocabulary: Vocabulary) -> Iterator[tuple[HttpContender, Server]]:
    """The server through its gateway, and the same model at TorchServe's own address."""
    port = find_free_ports(6)
    command = [Path(sys.executable).with_name("radixserve"), "serve", f"bench={model}", "--no-auth"]
    gateway = Server("gateway", f"http://127.0.0.1:{port + 5}/v1", model="bench", vocabulary=vocabulary)
    with (
        tempfile.TemporaryDirectory() as logs,
        start_server(gateway, [*command, f"--port={port}", f"--gateway={port + 5}"], Path(logs)) as ours,
    ):
        ours.processes.thaw()
        yield ours, replace(gateway, label="direct", url=f"http://127.0.0.1:{port}/predictions/bench/1.0/v1")


def measure_cost(model: str, workloads: Sequence[str], rounds: int) -> None:
    """The ratio of speeds drifts with the machine, so the gateway's own processor time is given too."""
    rows = []
    with serving(model, Vocabulary()) as (ours, direct):
        launcher = psutil.Process(ours.processes.root.pid)  # the gateway is one of its threads
        for name in workloads:
            workload, turns = STANDARD_WORKLOADS[name], rounds
            if workload.clients == 1:  # take turns after each request, so that less drift comes between them
                workload, turns = replace(workload, num_requests=1), rounds * workload.num_requests
            ratios, loads = [], []
            for round_number in range(turns):
                speeds = {}
                for server in (ours.server, direct)[:: 1 if round_number % 2 else -1]:
                    launcher.cpu_percent()
                    run = time_workload(server, workload, Pace(), round_number)
                    if not run.tokens_per_second:
                        raise ours.processes.failure(f"the run failed: {run}")
                    speeds[server.label] = run.tokens_per_second
                    if server is not direct:
                        loads.append(launcher.cpu_percent())
                print(name, {label: round(speed, 1) for label, speed in speeds.items()}, flush=True)
                ratios.append(speeds["gateway"] / speeds["direct"])
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            rows.append(
                (name, f"{statistics.median(ratios):.3f}", spread, f"{statistics.median(loads):.1f}%")
            )
    header = ["Workload", "Median", "Rounds", "The gateway's use of one core"]
    print_table("Speed through the gateway, over TorchServe's own address", header, rows)


async def send_large_body(session: aiohttp.ClientSession) -> str:
    async def pieces() -> AsyncIterator[
        bytes
    ]:  # a copy of the whole for each client would stall this process
        for start in range(0, len(LARGE_BODY), 2**16):
            yield LARGE_BODY[start : start + 2**16]
            await asyncio.sleep(0)

    headers = {"Content-Length": str(len(LARGE_BODY))}
    async with session.post("completions", data=pieces(), headers=headers) as response:
        await response.read()
        return str(response.status)


async def stop_reading(session: aiohttp.ClientSession) -> str:
    async with session.post("completions", json=LARGE_STREAM) as response:
        await asyncio.sleep(STUCK_SECONDS)
        async for _ in response.content.iter_any():
            pass
        return str(response.status)


async def watch_overload(url: str, load: Load, count: int) -> tuple[str, str]:
    """How the load's requests ended, and the longest that a stream beside them was silent."""
    longest_silence, heard_at = 0.0, time.monotonic()

    async def stand_by() -> None:
        nonlocal longest_silence, heard_at
        while True:
            async with session.post("completions", json=BYSTANDER, raise_for_status=True) as response:
                async for line in response.content:
                    assert b'"error"' not in line, line
                    longest_silence = max(longest_silence, time.monotonic() - heard_at)
                    heard_at = time.monotonic()

    async with aiohttp.ClientSession(f"{url}/", connector=aiohttp.TCPConnector(limit=0)) as session:
        bystander = asyncio.create_task(stand_by())
        await asyncio.sleep(0.5)
        endings = await asyncio.gather(*(load(session) for _ in range(count)), return_exceptions=True)
        if bystander.done():
            bystander.result()
        bystander.cancel()
    counts = Counter(ending if isinstance(ending, str) else "dropped" for ending in endings)
    return str(dict(counts)), f"{max(longest_silence, time.monotonic() - heard_at):.2f} s"


def measure_overloads() -> None:
    loads = [(send_large_body, 20), (send_large_body, 200), (stop_reading, 12), (stop_reading, 120)]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        save_free_model(Path(folder), word="w" * 1000, max_position_embeddings=8192)
        with serving(folder, Vocabulary(VOCAB_SIZE)) as (ours, _):
            for load, count in loads:
                try:
                    rows.append(
                        (load.__name__, count, *asyncio.run(watch_overload(ours.server.url, load, count)))
                    )
                except (aiohttp.ClientError, AssertionError) as error:
                    raise ours.processes.failure(
                        f"{count} x {load.__name__} cut the bystander: {error}"
                    ) from None
    print_table("Overloads", ["Load", "Clients", "Their endings", "The bystander's longest silence"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["cost", "overloads"], default=["cost", "overloads"])
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--workloads", nargs="+", choices=STANDARD_WORKLOADS, default=["single", "batch"])
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    if "cost" in options.parts:
        measure_cost(options.model, options.workloads, options.rounds)
    if "overloads" in options.parts:
        measure_overloads()


if __name__ == "__main__":
    main()
