"""Starting each of the things that are compared. Each is handed over loaded and frozen."""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from radixserve.handler.cli.bench.client import Server, send_one
from radixserve.handler.cli.bench.metrics import Run, first_token_at
from radixserve.handler.cli.bench.runner import time_workload
from radixserve.handler.cli.bench.workloads import (
    STANDARD_WORKLOADS,
    Pace,
    RandomWorkload,
    Request,
    Vocabulary,
)

from .processes import ProcessTree, find_free_ports
from .rows import LLAMA, PEERS, Row
from .workspace import PEERS_FOLDER, Workspace

OURS, TRANSFORMERS, BARE_ENGINE = "radixserve", "transformers serve", "bare engine"
_START_TIMEOUT_SECONDS = 900
_LEAST_CONTEXT = 512  # for the passages whose accuracy is measured
Arguments = list[str | Path]


@dataclass(frozen=True)
class HttpContender:
    server: Server
    processes: ProcessTree
    seconds_to_first_token: float  # from the start of the process

    def run(self, workload: str, round_number: int) -> Run:
        with self.processes.running():
            return time_workload(self.server, STANDARD_WORKLOADS[workload], Pace(), round_number)


@dataclass(frozen=True)
class BareEngine:
    processes: ProcessTree

    def run(self, workload: str, round_number: int) -> Run:
        with self.processes.running():
            print(BARE_ENGINE, workload, round_number, file=self.processes.root.stdin, flush=True)
            return msgspec.json.decode(self.read_answer(), type=Run)

    def read_answer(self) -> str:
        assert self.processes.root.stdout
        if not (line := self.processes.root.stdout.readline()):
            raise self.processes.failure("the bare engine stopped")
        return line


def start_ours(
    checkpoint: Path, log_folder: Path, settings: Sequence[str], vocabulary: Vocabulary | None = None
) -> AbstractContextManager[HttpContender]:
    port = find_free_ports(5)
    command: Arguments = [Path(sys.executable).with_name("radixserve"), "serve", checkpoint]
    options = ["--name=bench", f"--port={port}", "--no-auth", *(f"--set={setting}" for setting in settings)]
    server = Server(
        OURS,
        f"http://127.0.0.1:{port}/predictions/bench/1.0/v1",
        model="bench",
        vocabulary=vocabulary or Vocabulary(),
    )
    return start_server(server, [*command, *options], log_folder)


def start_peer(workspace: Workspace, peer: str, row: Row) -> AbstractContextManager[HttpContender]:
    """With the fastest settings that we found for it."""
    workload, weight_format = STANDARD_WORKLOADS[row.workload], row.gguf_format
    if PEERS[peer] == LLAMA:
        context = max(
            workload.prefix_tokens + workload.unique_tokens + workload.output_tokens, _LEAST_CONTEXT
        )
        options = [f"--clients={workload.clients}", f"--context={context}", "--flash-attention"]
    else:
        options = [f"--cache-gigabytes={workspace.peer_cache_gigabytes()}"]
    return serve_peer(workspace, peer, weight_format, options)


def serve_peer(
    workspace: Workspace, peer: str, weight_format: str, options: Sequence[str]
) -> AbstractContextManager[HttpContender]:
    port = find_free_ports(1)
    script: Arguments = [workspace.peers_python, PEERS_FOLDER / "serve_peer.py"]
    command = [*script, workspace.gguf(weight_format), str(port), peer, *options]
    return start_server(Server(PEERS[peer], f"http://127.0.0.1:{port}/v1"), command, workspace.log_folder)


def start_transformers(workspace: Workspace, row: Row, dtype: str) -> AbstractContextManager[HttpContender]:
    port = find_free_ports(1)
    command: Arguments = [
        workspace.transformers_python,
        "-m",
        "transformers.cli.transformers",
        "serve",
        workspace.checkpoint,
    ]
    options: Arguments = [
        "--continuous-batching",
        "--device=cpu",
        f"--dtype={dtype}",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    # Left alone, it zeroes most of the machine's memory for its cache: that slows it and starves ours.
    options.append(f"--cb-num-blocks={_transformers_blocks(STANDARD_WORKLOADS[row.workload])}")
    server = Server(
        TRANSFORMERS,
        f"http://127.0.0.1:{port}/v1",
        model=str(workspace.checkpoint),
        # It takes neither token ids nor ignore_eos.
        vocabulary=Vocabulary(as_text=True),
        extra_body={"ignore_eos": None, "generation_config": '{"eos_token_id": -1}'},
    )
    return start_server(server, [*command, *options], workspace.log_folder)


@contextmanager
def start_bare_engine(
    workspace: Workspace, settings: Sequence[str], file: Path | None = None
) -> Iterator[BareEngine]:
    command: Arguments = [
        sys.executable,
        Path(__file__).with_name("bare_engine.py"),
        file or workspace.checkpoint,
        *settings,
    ]
    processes = ProcessTree(command, workspace.log_folder / "bare-engine.log", piped=True)
    try:
        engine = BareEngine(processes)
        engine.read_answer()
        processes.freeze()
        yield engine
    finally:
        processes.stop()


@contextmanager
def start_server(server: Server, command: Sequence[str | Path], log_folder: Path) -> Iterator[HttpContender]:
    processes = ProcessTree(command, log_folder / f"{server.label.replace(' ', '-')}.log")
    try:
        seconds = _wait_for_first_token(server, processes) - processes.started_at
        processes.freeze()
        yield HttpContender(server, processes, seconds)
    finally:
        processes.stop()


def _wait_for_first_token(server: Server, processes: ProcessTree) -> float:
    request = Request(1, server.vocabulary.draw(8), ignore_eos=True)
    while (reply := send_one(server, request)).error:
        if processes.root.poll() is not None:
            raise processes.failure(f"{server.label} stopped with status {processes.root.returncode}")
        refuses_request = reply.error.startswith(("HTTP 400", "HTTP 422"))  # waiting won't change that
        if refuses_request or time.perf_counter() - processes.started_at > _START_TIMEOUT_SECONDS:
            raise processes.failure(f"{server.label} gives no token: {reply.error}")
        time.sleep(0.1)
    return first_token_at(reply)


def _transformers_blocks(workload: RandomWorkload) -> int:
    """Blocks of 256 tokens for every client with nothing shared, and a margin that it keeps free."""
    tokens = workload.prefix_tokens + workload.unique_tokens + workload.output_tokens
    return max(40, math.ceil(1.3 * workload.clients * math.ceil(tokens / 256)))
