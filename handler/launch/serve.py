"""Runs TorchServe in the foreground until a signal stops it."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from radixserve.engine.types.errors import StartupError
from radixserve.handler.api.server.keys import read_keys
from radixserve.handler.client import Client, ClientError
from radixserve.handler.launch.archive import MODEL_VERSION, write_archive
from radixserve.handler.launch.drain import drain
from radixserve.handler.launch.front_end import HOST, FrontEnd, write_log

DRAIN_SECONDS = 25.0  # under the 30 that Kubernetes allows by default
KEY_PLACEHOLDER = "YOUR_KEY"

_POLL_SECONDS = 0.1
_SERVING_POLL_SECONDS = 1.0


class _Signals:
    """The stop signals, in order. Unlike an Event, the queue is safe to fill from a signal handler."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[int] = SimpleQueue()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                signal.signal(number, lambda received, _: self._queue.put(received))

    def wait(self, seconds: float) -> int | None:
        with suppress(Empty):
            return self._queue.get(timeout=seconds)
        return None


def run_server(
    name: str,
    settings: Mapping[str, Any],
    port: int,
    *,
    auth: bool,
    on_ready: Callable[[str, str | None], None],
    drain_seconds: float = DRAIN_SECONDS,
) -> None:
    """Serve until SIGINT, SIGTERM or SIGHUP. `on_ready` gets the base URL and a key that may be shown."""
    stable_key = _any_stable_key(settings)
    signals = _Signals()
    base_url = f"http://{HOST}:{port}/predictions/{name}/{MODEL_VERSION}/v1"
    with tempfile.TemporaryDirectory(prefix="radixserve-", ignore_cleanup_errors=True) as folder:
        archive = write_archive(name, settings, {}, Path(folder))
        front_end = FrontEnd(archive, port, auth=auth and not stable_key)

        def connect() -> Client:
            if not stable_key:
                return Client(base_url, front_end.inference_key())
            with suppress(StartupError):  # each worker reads the keys anew
                return Client(base_url, _any_stable_key(settings))
            return Client(base_url, stable_key)

        try:
            if not _wait_until_ready(front_end, connect, signals):
                return
            front_end.note_descendants()
            front_end.release_log()
            if stable_key:
                write_log(
                    "Your API keys are checked, so TorchServe's token auth is off. Its management and gRPC "
                    f"ports ({port + 1}, {port + 3}, {port + 4}) ask for no key, and stay on {HOST}.\n"
                )
            on_ready(base_url, KEY_PLACEHOLDER if stable_key else front_end.inference_key())
            while not (number := signals.wait(_SERVING_POLL_SECONDS)):
                if not front_end.is_running():
                    raise StartupError("TorchServe has exited; its log is above")
            if number == signal.SIGTERM and drain_seconds > 0:
                clients = [connect(), *([Client(base_url, stable_key)] if stable_key else [])]
                _drain(front_end, clients, port, drain_seconds, signals)
        finally:
            front_end.stop()


def _any_stable_key(settings: Mapping[str, Any]) -> str | None:
    return next(iter(read_keys(settings.get("api_keys_file"), os.environ)), None)


def _wait_until_ready(front_end: FrontEnd, connect: Callable[[], Client], signals: _Signals) -> bool:
    """False if a signal came first."""
    finished = threading.Event()

    def probe() -> None:
        # TorchServe holds this request until the worker has loaded the model.
        while not finished.wait(_POLL_SECONDS):
            with suppress(ClientError):
                connect().get("models")
                finished.set()

    threading.Thread(target=probe, daemon=True).start()
    try:
        while not finished.wait(_POLL_SECONDS):
            has_failed = front_end.startup_failure or not front_end.is_running()
            has_failed = has_failed or front_end.has_lost_a_worker()
            if signals.wait(0.5 if has_failed else 0):  # the pause is for the last lines of the log
                return False
            if has_failed:
                if not front_end.startup_failure:
                    front_end.release_log()
                raise StartupError(
                    front_end.startup_failure or "TorchServe failed to start; its log is above"
                )
        return True
    finally:
        finished.set()


def _drain(front_end: FrontEnd, clients: list[Client], port: int, seconds: float, signals: _Signals) -> None:
    """In a thread, because a stuck worker would hold a call to /stats past the deadline."""
    write_log(f"Finishing the open requests, for up to {seconds:g} s. A second signal stops at once.\n")
    given_up = threading.Event()
    arguments = (front_end.answering_workers(), clients, port, given_up)
    draining = threading.Thread(target=drain, args=arguments, daemon=True)
    draining.start()
    deadline = time.monotonic() + seconds
    while draining.is_alive() and front_end.is_running():
        if signals.wait(_POLL_SECONDS) or time.monotonic() > deadline:
            write_log("Stopping now, which cuts any request that is still open.\n")
            break
    given_up.set()
