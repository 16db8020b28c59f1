"""Runs the load on a server of its own, kills its worker, and watches its memory."""

import json
import math
import secrets
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psutil
from comparison.contenders import start_server
from comparison.processes import ProcessTree, find_free_ports

from radixserve.handler.cli.bench.client import Server, get, send_one
from radixserve.handler.cli.bench.errors import BenchError
from radixserve.handler.cli.bench.workloads import Request, Vocabulary

from .clients import Client, Record
from .jobs import Job
from .other_clients import GrpcClient, Operator, StuckReader, manage
from .stubs import load_stubs

# Clients are dealt out in this order, so one tenant has most of them.
_TENANT_DECK = ("flood", "busy", "flood", "steady", "flood", "busy", "flood", "light")
_MONITOR = "monitor"
_CALM_PART = 0.6  # of the run, after the last kill: a kill would hide a leak
_MEMORY_SAMPLE_SECONDS = 5
_IDLE_SECONDS = 20  # that the server may take to notice the last disconnects


@dataclass(frozen=True)
class Load:
    seconds: float  # not counting recoveries
    num_clients: int
    num_kills: int
    num_scalings: int
    seed: int
    hang_seconds: float


class Kill(NamedTuple):
    """Of a worker, by a signal or by scaling down."""

    at: float
    recovered_at: float  # when a new request had its reply


@dataclass
class Observations:
    records: list[Record] = field(default_factory=list)
    kills: list[Kill] = field(default_factory=list)
    scalings: list[Kill] = field(default_factory=list)
    calm_seconds: float = 0.0
    resident_bytes: dict[str, list[int]] = field(default_factory=dict)  # through the calm stretch
    final_stats: dict[str, Any] = field(default_factory=dict)  # of the last worker
    logged_faults: list[str] = field(default_factory=list)


def soak(
    model: Path, settings: Mapping[str, str], jobs: Sequence[Job], load: Load, folder: Path
) -> Observations:
    """The server's log goes to `folder`."""
    keys = {tenant: secrets.token_hex() for tenant in (*_TENANT_DECK, _MONITOR)}
    port = find_free_ports(5)
    url = f"http://127.0.0.1:{port}/predictions/soak/1.0/v1"
    monitor = Server("server", url, "soak", keys[_MONITOR], {}, Vocabulary(as_text=True), load.hang_seconds)
    with TemporaryDirectory() as private:
        keys_file = Path(private, "keys")
        keys_file.write_text("".join(f"{tenant}:{key}\n" for tenant, key in keys.items()))
        options = [
            f"--set={name}={value}" for name, value in {**settings, "api_keys_file": keys_file}.items()
        ]
        command = [
            Path(sys.executable).with_name("radixserve"),
            "serve",
            model,
            "--name=soak",
            f"--port={port}",
        ]
        with start_server(monitor, [*command, *options], folder) as started:
            started.processes.thaw()
            servers = [replace(monitor, label=tenant, api_key=keys[tenant]) for tenant in _TENANT_DECK]
            seen = _observe(started.processes, monitor, servers, jobs, load)
    log = started.processes.log_path.read_text(errors="replace")
    seen.logged_faults = [line for line in log.splitlines() if " failed with " in line]
    return seen


def _observe(
    processes: ProcessTree, monitor: Server, servers: Sequence[Server], jobs: Sequence[Job], load: Load
) -> Observations:
    seen, stopping = Observations(), threading.Event()
    num_upsets = load.num_kills + load.num_scalings
    seen.calm_seconds = load.seconds * (_CALM_PART if num_upsets else 1)
    load_stubs()  # before any thread needs them
    kinds = [GrpcClient if number % 5 == 0 else Client for number in range(load.num_clients)]
    kinds += [StuckReader] * math.ceil(load.num_clients / 64) + [Operator]
    clients = [
        kind(servers[number % len(servers)], jobs, f"{load.seed} {number}", stopping)
        for number, kind in enumerate(kinds)
    ]
    try:
        for client in clients:
            client.start()
        for _ in range(load.num_scalings):
            seen.scalings.append(_scale_up_and_down(monitor, (load.seconds - seen.calm_seconds) / num_upsets))
        for _ in range(load.num_kills):
            time.sleep((load.seconds - seen.calm_seconds) / num_upsets)
            seen.kills.append(kill := _kill_worker(processes, monitor))
            print(f"Killed the worker, and had a reply {kill.recovered_at - kill.at:.1f} s later", flush=True)
        front_end, calm_from = _front_end(processes), time.monotonic()
        num_samples = max(3, round(seen.calm_seconds / _MEMORY_SAMPLE_SECONDS))
        for number in range(1, num_samples + 1):
            time.sleep(max(0, calm_from + seen.calm_seconds * number / num_samples - time.monotonic()))
            if not front_end.is_running():
                raise processes.failure("TorchServe has exited")
            for name, size in _resident_bytes(front_end).items():
                seen.resident_bytes.setdefault(name, []).append(size)
    finally:
        stopping.set()
    deadline = time.monotonic() + load.hang_seconds
    for client in clients:
        client.join(max(0, deadline - time.monotonic()))
        seen.records += map(replace, client.records)  # copies, as stopping the server ends those that hang
    seen.final_stats = _wait_until_idle(monitor)
    return seen


def _front_end(processes: ProcessTree) -> psutil.Process:
    for process in processes.members():
        with suppress(psutil.Error):
            if process.name() == "java":
                return process
    raise processes.failure("TorchServe has exited")


def _scale_up_and_down(monitor: Server, seconds: float) -> Kill:
    manage(monitor, "PUT", "?min_worker=2&synchronous=true")
    time.sleep(seconds)
    scaled_down_at = time.monotonic()
    manage(monitor, "PUT", "?min_worker=1&synchronous=true")
    return Kill(scaled_down_at, time.monotonic())


def _kill_worker(processes: ProcessTree, monitor: Server) -> Kill:
    killed_at = time.monotonic()
    if not (workers := _front_end(processes).children()):
        raise processes.failure("there is no worker to kill")
    for worker in workers:
        worker.kill()
    while error := send_one(monitor, Request(1, "Hello", ignore_eos=True)).error:
        if time.monotonic() - killed_at > monitor.timeout_seconds:
            raise processes.failure(f"the server didn't recover from a kill: {error}")
        time.sleep(0.1)
    return Kill(killed_at, time.monotonic())


def _resident_bytes(front_end: psutil.Process) -> dict[str, int]:
    """The worker's includes that of its ranks or replicas."""
    sizes = {"JVM": front_end.memory_info().rss, "worker": 0}
    for process in front_end.children(recursive=True):
        with suppress(psutil.Error):
            sizes["worker"] += process.memory_info().rss
    return sizes


def _wait_until_idle(monitor: Server) -> dict[str, Any]:
    deadline = time.monotonic() + _IDLE_SECONDS
    while True:
        try:
            stats: dict[str, Any] = json.loads(get(monitor, "/stats"))
        except BenchError as error:
            return {"error": str(error)}
        if not (stats["running"] or stats["waiting"]) or time.monotonic() > deadline:
            return stats
        time.sleep(0.2)
