"""Starts a local Ray, or joins a running cluster."""

import atexit
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import patch

from radixserve.engine.types.errors import StartupError

# Ray keeps sockets 77 characters below the temporary folder, and a socket's path can have 107.
_MAX_TEMPORARY_PATH = 30

LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on loopback
    "RAY_prestart_worker_first_driver": "0",  # or an idle worker is started for each core
    "RAY_worker_niceness": "0",  # or the replicas give way to every other process
}


def connect(address: str | None) -> None:
    """Call it before anything imports Ray, which reads its environment once."""
    if find_spec("ray") is None:
        raise StartupError("replicas need Ray: install radixserve with its `ray` extra")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")  # the replicas' lines go into TorchServe's log
    if address is None:
        os.environ.update(LOCAL_ENVIRONMENT)
    import ray

    if ray.is_initialized():
        return
    try:
        if address is None:
            _start_local()
        else:
            ray.init(address, logging_level=logging.ERROR)
    except Exception as error:  # Ray's errors share no base class
        reason = str(error).strip().partition("\n")[0]
        action = f"setting ray_address: can't join {address}" if address else "can't start a local Ray"
        raise StartupError(f"{action}: {reason}") from error


@contextmanager
def on_loopback_alone() -> Iterator[None]:
    """For starting a Ray node that reaches no other host.

    Even with the dashboard and usage reports off, Ray would run the dashboard's process, which asks the
    metadata addresses of three clouds where it is.
    """
    from ray._private import ray_constants
    from ray._private.node import Node

    ray_constants.ENABLE_RAY_CLUSTER = False  # in case Ray was imported before the variable was set
    with patch.object(Node, "start_api_server"):
        yield


def _start_local() -> None:
    import ray

    # Whoever reaches Ray can run code. Without a token of its own, Ray would write one to the home folder.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    fits = len(tempfile.gettempdir()) <= _MAX_TEMPORARY_PATH
    folder = tempfile.mkdtemp(prefix="ray-", dir=None if fits else "/tmp")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    inner = f"{folder}/r"  # Ray opens its folder to everybody, so that goes inside a private one
    with on_loopback_alone():
        ray.init("local", include_dashboard=False, logging_level=logging.ERROR, _temp_dir=inner)
    atexit.register(ray.shutdown)  # before the folder goes
