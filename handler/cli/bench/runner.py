"""Timing workloads on servers, in alternation."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from radixserve.handler.cli.bench import client
from radixserve.handler.cli.bench.client import Exchange, Server
from radixserve.handler.cli.bench.errors import BenchError
from radixserve.handler.cli.bench.metrics import Run, measure
from radixserve.handler.cli.bench.workloads import EmbeddingWorkload, Pace, Workload

_SECONDS_BETWEEN_REDRAWS = 0.5


def check_server(server: Server, workload: Workload) -> Server:
    """Fill in the model's name and try one request, so that a mistake shows before minutes of timing."""
    if server.model is None:
        server = replace(server, model=client.find_model(server))
    reply = client.send_one(server, workload.warm_up(server.vocabulary))
    if reply.error:
        raise BenchError(f"a trial request to {server.url} failed: {reply.error}")
    return server


def time_workload(
    server: Server,
    workload: Workload,
    pace: Pace,
    round_number: int,
    on_reply: Callable[[], None] = lambda: None,
) -> Run:
    """One warm-up request, then one timed run."""
    exchanges = [Exchange(server, request) for request in workload.requests(server.vocabulary)]
    if (warm_up := client.send_one(server, workload.warm_up(server.vocabulary))).error:
        return measure(workload.name, server.label, round_number, [warm_up])
    cpu_before = time.process_time()
    if pace.rate is None:
        client.send_from_clients(server, exchanges, pace.concurrency or workload.clients, on_reply)
    else:
        # Seeded by the round, so that every server meets the same arrival times.
        client.send_at_rate(server, exchanges, pace.rate, round_number, on_reply)
    cpu_seconds = time.process_time() - cpu_before
    replies = [exchange.reply() for exchange in exchanges]
    run = measure(workload.name, server.label, round_number, replies, isinstance(workload, EmbeddingWorkload))
    run.client_cpu_seconds = cpu_seconds
    return run


def alternate(
    servers: Sequence[Server], workloads: Sequence[Workload], pace: Pace, rounds: int, console: Console
) -> Iterator[Run]:
    """Run each workload on each server in turn, `rounds` times, under a progress bar."""
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # No refresh thread: the bar is redrawn only as requests end, to leave the cores to the server.
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task(
            "", total=rounds * len(servers) * sum(each.num_requests for each in workloads)
        )
        drawn_at, completed = 0.0, 0

        def on_reply() -> None:
            nonlocal drawn_at
            progress.advance(task)
            if time.monotonic() - drawn_at > _SECONDS_BETWEEN_REDRAWS:
                progress.refresh()
                drawn_at = time.monotonic()

        for workload, round_number, server in product(workloads, range(1, rounds + 1), servers):
            description = f"{workload.name} on {server.label}, round {round_number} of {rounds}"
            progress.update(task, description=description, completed=completed, refresh=True)
            yield time_workload(server, workload, pace, round_number, on_reply)
            completed += workload.num_requests
