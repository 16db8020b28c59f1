"""Groups whose rank 0 is the test's own process. Run as a module, this is one of the followers."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from radixserve.engine.distributed.tensor_parallel.follower import Follower, follow
from radixserve.engine.distributed.tensor_parallel.group import end_group
from radixserve.engine.types.errors import EngineFailure, StartupError
from radixserve.engine.types.settings import parse_settings
from tests.engine.helpers import gpu_style_platform, make_engine, triton_platform
from tests.handler.servers import ROOT, free_ports

PLATFORMS = {
    "triton": triton_platform,
    "graphs": lambda: replace(gpu_style_platform(), kv_dtype="float32", capture=lambda forward: forward),
}


class Followers:
    """They join one group after another, because a process takes seconds to start."""

    def __init__(self, count):
        command = [sys.executable, "-m", __name__]
        self.processes = [
            subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            for _ in range(count)
        ]

    @contextmanager
    def engine(
        self, size, model, platform=None, *, endings=None, theirs=(), triton=False, graphs=False, **settings
    ):
        """`theirs` changes the followers' settings. They must all end as `endings` says, or else cleanly."""
        settings = {"tensor_parallel": size, "kv_dtype": "float32", "kv_cache_tokens": 1024, **settings}
        kind = "triton" if triton else "graphs" if graphs else None
        port, processes = free_ports(), self.processes[: size - 1]
        for rank, process in enumerate(processes, 1):
            values = {"model": model, "device": "cpu", **settings, **dict(theirs)}
            order = json.dumps([torchrun_variables(rank, size, port), values, kind], default=str)
            print(order, file=process.stdin, flush=True)
        try:
            with mock.patch.dict(os.environ, torchrun_variables(0, size, port)):
                yield make_engine(model, PLATFORMS[kind]() if kind else platform, **settings)
        finally:
            end_group()
            ended = [process.stdout.readline().strip() for process in processes]
            assert ended == (endings or ["stopped"] * len(processes))

    def close(self):
        for process in self.processes:
            process.kill()
            process.communicate()


def torchrun_variables(rank, size, port):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return {
        name: str(value) for name, value in {**ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}.items()
    }


if __name__ == "__main__":
    for line in sys.stdin:
        variables, values, kind = json.loads(line)
        os.environ.update(variables)
        settings = parse_settings(values)
        try:
            Follower(settings, PLATFORMS[kind]()).run() if kind else follow(settings)
            print("stopped", flush=True)
        except (EngineFailure, StartupError) as error:
            print(type(error).__name__, flush=True)
