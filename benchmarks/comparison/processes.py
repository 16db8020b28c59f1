"""A server's processes, which are frozen whenever another server is being timed."""

import os
import random
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from radixserve.handler.cli.bench.errors import BenchError


class ProcessTree:
    def __init__(self, command: Sequence[str | Path], log_path: Path, piped: bool = False) -> None:
        """With `piped`, standard input and output are pipes; otherwise all output goes to the log."""
        log_path.parent.mkdir(parents=True, exist_ok=True)
        self.log_path = log_path
        self.started_at = time.perf_counter()
        with log_path.open("wb") as log:
            self.root = subprocess.Popen(
                command,
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else log,
                stderr=log,
                text=True,
                # Offline also stops the transformers command from looking for its own updates.
                env={**os.environ, "HF_HUB_OFFLINE": "1"},
            )
        self._known = {psutil.Process(self.root.pid)}

    def members(self) -> list[psutil.Process]:
        """Every live process of the tree, and any seen earlier that has since lost its parent."""
        for process in list(self._known):
            with suppress(psutil.NoSuchProcess):
                self._known.update(process.children(recursive=True))
        return [process for process in self._known if process.is_running()]

    def failure(self, what: str) -> BenchError:
        tail = "\n".join(self.log_path.read_text(errors="replace").splitlines()[-15:])
        return BenchError(f"{what}. The end of {self.log_path}:\n{tail}")

    def freeze(self) -> None:
        """Even an idle server polls, compiles or collects garbage, on the cores of the one being timed."""
        time.sleep(0.3)  # let it finish with its last request first
        for process in self.members():
            with suppress(psutil.NoSuchProcess):
                process.suspend()

    def thaw(self) -> None:
        for process in self.members():
            with suppress(psutil.NoSuchProcess):
                process.resume()

    @contextmanager
    def running(self) -> Iterator[None]:
        self.thaw()
        yield
        self.freeze()

    def stop(self) -> None:
        self.thaw()
        self.root.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.root.communicate(timeout=30)
        for process in self.members():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.root.wait()


def find_free_ports(count: int) -> int:
    """The first of `count` consecutive free ports, below those that clients are given."""
    for first in random.sample(range(20000, 30000), 100):
        with ExitStack() as sockets, suppress(OSError):
            for port in range(first, first + count):
                sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise BenchError("found no free ports on loopback")
