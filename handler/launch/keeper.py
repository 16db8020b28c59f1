"""The parent of TorchServe's JVM, which sees to it that nothing outlives `radixserve serve`.

Run as `python -m radixserve.handler.launch.keeper FOLDER TORCHSERVE_ARGUMENT...`. When its standard input
closes, as it does even if the other end is killed, it ends every process below it and deletes FOLDER.
"""

import ctypes
import math
import os
import select
import shutil
import signal
import sys
import time
from contextlib import suppress

import psutil

from radixserve.handler.launch.processes import is_alive, signal_each, with_descendants

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 3
_PR_SET_CHILD_SUBREAPER = 36


class _Keeper:
    def __init__(self) -> None:
        self._self = psutil.Process()
        self._jvm: psutil.Process | None = None
        self._workers: list[psutil.Process] = []

    def run(self) -> None:
        from ts.model_server import start

        if sys.platform == "linux":  # orphans, even in sessions of their own, then become our children
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        start()
        self._jvm = jvm = next(iter(self._self.children()), None)
        while jvm and is_alive(jvm) and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            if not (self._workers and all(map(is_alive, self._workers))):
                with suppress(psutil.Error):
                    self._workers = list(filter(is_alive, jvm.children()))
                    self._kill_orphans()
            _collect_zombies()

    def end_everything(self) -> None:
        # The JVM has nothing to save, and while it shuts down it would restart the worker.
        signal_each([self._jvm] if self._jvm else [], signal.SIGKILL)
        signal_each(self._survivors(), signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while survivors := self._survivors():
            if time.monotonic() > deadline:
                signal_each(survivors, signal.SIGKILL)
            time.sleep(0.05)
        _collect_zombies()

    def _survivors(self) -> set[psutil.Process]:
        return with_descendants([self._self, *self._workers]) - {self._self}

    def _kill_orphans(self) -> None:
        """The ranks and replicas of a dead worker hold the memory that the next worker needs."""
        worker_birth = min((worker.create_time() for worker in self._workers), default=math.inf)
        adopted = [child for child in self._self.children() if child != self._jvm]
        orphans = [child for child in adopted if child.create_time() < worker_birth]
        signal_each(with_descendants(orphans), signal.SIGKILL)


def _collect_zombies() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _main() -> None:
    folder = sys.argv.pop(1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # stay to clean up; the JVM would inherit SIG_IGN
    keeper = _Keeper()
    try:
        keeper.run()
    finally:
        keeper.end_everything()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main()
