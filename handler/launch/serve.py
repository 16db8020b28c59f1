"""Runs TorchServe in the foreground until a signal stops it."""

import signal
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from radixserve.engine.errors import StartupError
from radixserve.handler.client import Client, ClientError
from radixserve.handler.launch.archive import MODEL_VERSION, write_archive
from radixserve.handler.launch.front_end import HOST, FrontEnd

_STARTUP_POLL_SECONDS = 0.1
_SERVING_POLL_SECONDS = 1.0


def run_server(
    name: str,
    settings: Mapping[str, Any],
    port: int,
    *,
    auth: bool,
    on_ready: Callable[[str, str | None], None],
) -> None:
    """Serve until SIGINT, SIGTERM or SIGHUP. `on_ready` gets the base URL and the key."""
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            signal.signal(number, lambda *_: stopping.set())
    base_url = f"http://{HOST}:{port}/predictions/{name}/{MODEL_VERSION}/v1"
    with tempfile.TemporaryDirectory(prefix="radixserve-", ignore_cleanup_errors=True) as folder:
        front_end = FrontEnd(write_archive(name, settings, {}, Path(folder)), port, auth=auth)
        try:
            if _wait_until_ready(front_end, base_url, stopping):
                front_end.release_log()
                on_ready(base_url, front_end.inference_key())
            while not stopping.wait(_SERVING_POLL_SECONDS):
                if not front_end.is_running():
                    raise StartupError("TorchServe has exited; its log is above")
        finally:
            front_end.stop()


def _wait_until_ready(front_end: FrontEnd, base_url: str, stopping: threading.Event) -> bool:
    """False if a signal came first."""
    ready = threading.Event()

    def probe() -> None:
        # TorchServe holds this request until the worker has loaded the model.
        while not (ready.is_set() or stopping.wait(_STARTUP_POLL_SECONDS)):
            with suppress(ClientError):
                Client(base_url, front_end.inference_key()).get("models")
                ready.set()

    threading.Thread(target=probe, daemon=True).start()
    while not (ready.wait(_STARTUP_POLL_SECONDS) or stopping.is_set()):
        if front_end.startup_failure or not front_end.is_running() or front_end.has_lost_a_worker():
            time.sleep(0.5)  # for the last lines of the log, or for a Ctrl-C that reached the worker first
            if not stopping.is_set():
                stopping.set()
                if not front_end.startup_failure:
                    front_end.release_log()
                raise StartupError(
                    front_end.startup_failure or "TorchServe failed to start; its log is above"
                )
    return not stopping.is_set()
