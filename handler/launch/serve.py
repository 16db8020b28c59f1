"""Runs TorchServe in the foreground until a signal stops it."""

import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from radixserve.engine.types.errors import StartupError
from radixserve.handler.api.server.keys import read_keys
from radixserve.handler.client import Client, ClientError
from radixserve.handler.gateway.server import GatewayServer, listen
from radixserve.handler.gateway.settings import GatewaySettings
from radixserve.handler.launch.archive import MODEL_VERSION, write_archive
from radixserve.handler.launch.drain import drain
from radixserve.handler.launch.front_end import HOST, NUM_PORTS, FrontEnd, write_log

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


class _Model:
    """How the launcher itself reaches one model."""

    def __init__(self, name: str, settings: Mapping[str, Any], port: int) -> None:
        self.base_url = f"http://{HOST}:{port}/predictions/{name}/{MODEL_VERSION}/v1"
        self._keys_file = settings.get("api_keys_file")
        self.stable_key = self._any_stable_key()

    def clients(self, front_end: FrontEnd) -> list[Client]:
        """Each worker reads the stable keys anew, so it may know today's or those of the start."""
        if not self.stable_key:
            return [Client(self.base_url, front_end.inference_key())]
        with suppress(StartupError):
            return [Client(self.base_url, key) for key in (self._any_stable_key(), self.stable_key)]
        return [Client(self.base_url, self.stable_key)]

    def _any_stable_key(self) -> str | None:
        return next(iter(read_keys(self._keys_file, os.environ)), None)


def listen_beside(port: int, gateway_host: str | None, gateway_port: int | None) -> socket.socket | None:
    """The socket for a gateway before the TorchServe on `port`, if one is wanted."""
    if gateway_port is None:
        if gateway_host is not None:
            raise StartupError("--gateway-host needs --gateway PORT")
        return None
    if port <= gateway_port < port + NUM_PORTS:
        raise StartupError(
            f"--gateway: TorchServe takes ports {port} to {port + NUM_PORTS - 1}; choose another"
        )
    return listen(gateway_host or HOST, gateway_port)


def run_server(
    settings_by_name: Mapping[str, Mapping[str, Any]],
    port: int,
    *,
    auth: bool,
    on_ready: Callable[[list[str], str | None], None],
    drain_seconds: float,
    gateway_listener: socket.socket | None,
    hub_ids: Mapping[str, str],
) -> None:
    """Serve until SIGINT, SIGTERM or SIGHUP. `on_ready` gets the base URLs and a key that may be shown."""
    models = {name: _Model(name, settings, port) for name, settings in settings_by_name.items()}
    has_stable_keys = any(model.stable_key for model in models.values())
    if auth and has_stable_keys and (keyless := [name for name in models if not models[name].stable_key]):
        raise StartupError(
            f"API keys turn TorchServe's token auth off, which would leave {keyless[0]} open to all: "
            "give it an api_keys_file too, or add --no-auth"
        )
    signals = _Signals()
    with tempfile.TemporaryDirectory(prefix="radixserve-", ignore_cleanup_errors=True) as folder:
        archives = [write_archive(name, each, {}, Path(folder)) for name, each in settings_by_name.items()]
        front_end = FrontEnd(archives, port, auth=auth and not has_stable_keys)
        try:
            gateway = _start_gateway(gateway_listener, front_end, port, hub_ids) if gateway_listener else None
            if not _wait_until_ready(front_end, models.values(), signals):
                return
            front_end.note_descendants()
            front_end.release_log()
            if has_stable_keys:
                write_log(
                    "Your API keys are checked, so TorchServe's token auth is off. Its management and gRPC "
                    f"ports ({port + 1}, {port + 3}, {port + 4}) ask for no key, and stay on {HOST}.\n"
                )
            base_urls = [gateway.base_url] if gateway else [model.base_url for model in models.values()]
            on_ready(base_urls, KEY_PLACEHOLDER if has_stable_keys else front_end.inference_key())
            while not (number := signals.wait(_SERVING_POLL_SECONDS)):
                if not front_end.is_running():
                    raise StartupError("TorchServe has exited; its log is above")
            if number == signal.SIGTERM and drain_seconds > 0:
                clients = [model.clients(front_end) for model in models.values()]
                is_gateway_idle = gateway.is_idle if gateway else lambda: True
                finish = partial(drain, front_end.answering_workers(), clients, port, is_gateway_idle)
                _drain(front_end, finish, drain_seconds, signals)
        finally:
            front_end.stop()


def _start_gateway(
    listener: socket.socket, front_end: FrontEnd, port: int, hub_ids: Mapping[str, str]
) -> GatewayServer:
    settings = GatewaySettings(
        f"http://{HOST}:{port}", f"http://{HOST}:{port + 1}", front_end.key_file, hub_ids
    )
    gateway = GatewayServer(listener, settings)
    gateway.start()
    return gateway


def _wait_until_ready(front_end: FrontEnd, models: Iterable[_Model], signals: _Signals) -> bool:
    """False if a signal came first."""
    finished = threading.Event()

    def probe() -> None:
        # TorchServe holds this request until the worker has loaded the model.
        while not finished.wait(_POLL_SECONDS):
            with suppress(ClientError):
                for model in models:
                    model.clients(front_end)[0].get("models")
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


def _drain(
    front_end: FrontEnd, finish: Callable[[threading.Event], None], seconds: float, signals: _Signals
) -> None:
    """In a thread, because a stuck worker would hold a call to /stats past the deadline."""
    write_log(f"Finishing the open requests, for up to {seconds:g} s. A second signal stops at once.\n")
    given_up = threading.Event()
    draining = threading.Thread(target=finish, args=[given_up], daemon=True)
    draining.start()
    deadline = time.monotonic() + seconds
    while draining.is_alive() and front_end.is_running():
        if signals.wait(_POLL_SECONDS) or time.monotonic() > deadline:
            write_log("Stopping now, which cuts any request that is still open.\n")
            break
    given_up.set()
