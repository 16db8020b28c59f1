"""Runs sections in another process, which is replaced after a fault: CUDA doesn't recover from one."""

import gc
import multiprocessing
import os
import sys
import time
import traceback
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

from .interpreter import speed_up_interpreter
from .plan import SECTIONS
from .report import Figure, Outcome

_CHECKOUT = Path(__file__).resolve().parents[2]


class Worker:
    def __init__(self, tiny: bool, scratch: Path) -> None:
        self._arguments = (tiny, scratch)
        self._running: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self, seconds: float) -> dict[str, str]:
        """Return a description of the device and the libraries."""
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, *self._arguments))
        process.start()
        theirs.close()
        self._running = process, ours
        environment: dict[str, str] = self._receive(time.monotonic() + seconds)
        return environment

    def stop(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            process.kill()
            process.join()
            connection.close()

    def run(self, name: str, known: dict[str, float], seconds: float) -> Outcome:
        outcome, started, is_reusable = Outcome(), time.monotonic(), False
        try:
            if not self._running:
                self.start(seconds)
            assert self._running
            self._running[1].send((name, known))
            while isinstance(message := self._receive(started + seconds), Figure):
                outcome.figures.append(message)
            is_reusable = message
        except OSError as error:
            outcome.error = str(error)
        if not is_reusable:
            self.stop()
        outcome.seconds = time.monotonic() - started
        return outcome

    def _receive(self, deadline: float) -> Any:
        assert self._running
        process, connection = self._running
        if not connection.poll(max(0, deadline - time.monotonic())):
            raise TimeoutError("ran out of time")
        try:
            message = connection.recv()
        except EOFError:
            process.join(5)
            raise ChildProcessError(f"its process ended with code {process.exitcode}") from None
        if isinstance(message, str):
            raise ChildProcessError(message)
        return message


def _serve(connection: Connection, tiny: bool, scratch: Path) -> None:
    """Sends the environment; then for each section its figures and whether to go on; or a fault's text."""
    os.environ.update(TRITON_INTERPRET=str(int(tiny)), HF_HUB_OFFLINE="1")
    sys.stdout = sys.stderr  # the table is the only output
    _import_from_checkout()
    try:
        import torch

        from .rig import Rig

        if not tiny and not torch.cuda.is_available():
            return connection.send("torch sees no GPU; --tiny rehearses without one")
        if tiny:
            speed_up_interpreter()
        rig = Rig(tiny, scratch)
        connection.send(rig.describe())
        while True:
            name, rig.known = connection.recv()
            section = SECTIONS[name]
            module, function = section.function.split(".")
            measure = getattr(import_module(f".{module}", __package__), function)
            gc.freeze()  # as a server does, since walking the libraries stalls a step for 0.3 s
            for figure in measure(rig, *section.arguments):
                connection.send(figure)
            connection.send(rig.clean_up() and (tiny or not section.disturbs_timing))
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        connection.send(f"{type(error).__name__}: {first_line}")


def _import_from_checkout() -> None:
    """Make `radixserve.engine` and `radixserve.kernels` mean the folders here, installed or not."""
    spec = ModuleSpec("radixserve", None, is_package=True)
    spec.submodule_search_locations = [str(_CHECKOUT)]
    sys.modules["radixserve"] = module_from_spec(spec)
