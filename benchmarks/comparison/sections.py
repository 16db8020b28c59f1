"""The measurements that compare.py can take."""

import json
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from radixserve.engine.runner.platform import choose_platform
from radixserve.handler.cli.bench.client import get
from radixserve.handler.cli.bench.errors import BenchError
from radixserve.handler.cli.bench.report import format_number
from radixserve.handler.cli.model_size import ModelSize

from . import contenders
from .contenders import BareEngine, HttpContender
from .limits import cpu_settings, limit_seconds
from .results import Environment, Memory, MemoryUse, Pairing, Results, Startup, describe_environment
from .rows import ROWS, Row
from .workspace import Workspace, find_versions

SECTIONS = ("peer", "transformers", "engine", "memory", "startup")


@dataclass(frozen=True)
class Comparison:
    workspace: Workspace
    results: Results
    peers: Sequence[str]
    rounds: int
    extra_settings: list[str]
    transformers_dtype: str | None  # None leaves it to the row
    on_result: Callable[[], None]

    def measure_row(self, row: Row, sections: Collection[str]) -> None:
        """Pair one fresh server of ours with each section's others in turn, so that few are loaded."""
        wanted = set(sections) - {"startup"} - ({"transformers"} if row.bits != 16 else set())
        if not wanted:
            return
        workspace, results, settings = self.workspace, self.results, [*row.settings, *self.extra_settings]
        _say(f"{row.name}: starting {contenders.OURS}")
        file = workspace.gguf(row.shared_file) if row.shared_file else None
        with contenders.start_ours(file or workspace.checkpoint, workspace.log_folder, settings) as ours:
            if "memory" in wanted:
                weights = _weight_bytes(file or workspace.checkpoint, settings)
                environment = describe_environment(settings, {})
                results.memory[row.name] = _measure_memory(ours, row, weights, environment)
                self.on_result()
            if "peer" in wanted:
                versions = find_versions(workspace.peers_python, ["llama-cpp-python", "openvino-genai"])
                peers = [
                    contenders.start_peer(workspace, peer, row)
                    for peer in (["llama"] if file else self.peers)
                ]
                limit = partial(limit_seconds, workspace.checkpoint, row, settings, file)
                results.peer[row.name] = self._pair(
                    row, ours, peers, describe_environment(settings, versions), limit
                )
                self.on_result()
            if "engine" in wanted:
                engine = contenders.start_bare_engine(workspace, settings, file)
                results.engine[row.name] = self._pair(row, ours, [engine], describe_environment(settings, {}))
                self.on_result()
            if "transformers" in wanted:
                dtype = self.transformers_dtype or row.transformers_dtype
                other = contenders.start_transformers(workspace, row, dtype)
                results.transformers[row.name] = self._pair(
                    row, ours, [other], self._transformers_environment(dtype)
                )
                self.on_result()

    def measure_startup(self) -> None:
        row = ROWS["16bit-single"]
        dtype = self.transformers_dtype or row.transformers_dtype
        startup = Startup(self._transformers_environment(dtype), ours=[], transformers=[])
        for round_number in range(self.rounds + 1):  # round 0 only warms the disk and compiler caches
            with contenders.start_ours(
                self.workspace.checkpoint, self.workspace.log_folder, self.extra_settings
            ) as ours:
                ours_seconds = ours.seconds_to_first_token
            with contenders.start_transformers(self.workspace, row, dtype) as other:
                other_seconds = other.seconds_to_first_token
            _say(f"startup, round {round_number}: {ours_seconds:.1f} s against {other_seconds:.1f} s")
            if round_number:
                startup.ours.append(ours_seconds)
                startup.transformers.append(other_seconds)
        self.results.startup = startup
        self.on_result()

    def _transformers_environment(self, dtype: str) -> Environment:
        versions = find_versions(self.workspace.transformers_python, ["transformers", "torch"])
        environment = describe_environment(self.extra_settings, versions)
        environment.transformers_dtype = dtype
        return environment

    def _pair(
        self,
        row: Row,
        ours: HttpContender,
        starts: Sequence[AbstractContextManager[HttpContender | BareEngine]],
        environment: Environment,
        measure_limit: Callable[[], float] | None = None,
    ) -> Pairing:
        runs, limits = [], []
        with ExitStack() as stack:
            others = list(map(stack.enter_context, starts))
            for round_number in range(1, self.rounds + 1):
                if measure_limit:
                    limits.append(measure_limit())
                for contender in ours, *others:
                    runs.append(run := contender.run(row.workload, round_number))
                    outcome = (
                        run.errors or f"{format_number(run.tokens_per_second)} tokens/s, {run.seconds:.2f} s"
                    )
                    _say(f"{row.name}, round {round_number} of {self.rounds}, {run.server}: {outcome}")
        return Pairing.of(environment, runs, limits)


def _weight_bytes(model: Path, assignments: list[str]) -> int:
    """As they are held, which may be less than the checkpoint's size that /stats gives."""
    size = ModelSize(cpu_settings(model, assignments))
    return size.weight_bytes(choose_platform(size.settings, size.config))


def _measure_memory(ours: HttpContender, row: Row, weights: int, environment: Environment) -> MemoryUse:
    after_loading = _read_memory(ours, weights)
    if errors := ours.run(row.workload, 1).errors:
        raise ours.processes.failure(f"{row.workload} failed: {errors}")
    return MemoryUse(environment, after_loading, _read_memory(ours, weights))


def _read_memory(ours: HttpContender, weights: int) -> Memory:
    with ours.processes.running():
        stats = json.loads(get(ours.server, "/stats"))
    workers = [
        each for each in ours.processes.members() if "model_service_worker" in " ".join(each.cmdline())
    ]
    if len(workers) != 1:
        raise BenchError(f"expected one TorchServe worker, and found {len(workers)}")
    # psutil doesn't report the peak on Linux.
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{workers[0].pid}/status").read_text().splitlines()
    )
    resident, peak = (int(status[name].split()[0]) * 1024 for name in ("VmRSS", "VmHWM"))
    kv = stats["kv"]
    return Memory(resident, peak, weights, (kv["total_pages"] - kv["free_pages"]) * kv["page_bytes"])


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
