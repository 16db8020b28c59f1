"""Runs a gateway. aiohttp is an extra, so it is imported only here, and only when a gateway is asked for."""

import logging
import os
import resource
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

from radixserve.engine.types.errors import StartupError
from radixserve.handler.gateway.settings import GatewaySettings

_UNSENT_BYTES = 128 * 1024
_KEEP_ALIVE_SECONDS = 75.0


def listen(host: str, port: int) -> socket.socket:
    if not find_spec("aiohttp"):
        raise StartupError("the gateway needs aiohttp: install radixserve with its `gateway` extra")
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, port), family=family)
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise StartupError(f"the gateway can't listen on {host!r}, port {port}: {reason}") from None
    # The system would otherwise take megabytes for each client, and a slow reader would look stuck.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return listener


class GatewayServer:
    def __init__(self, listener: socket.socket, settings: GatewaySettings) -> None:
        from aiohttp import web

        from radixserve.handler.gateway.routes import Gateway

        host, port = listener.getsockname()[:2]
        self.base_url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        self._gateway = Gateway(settings)
        self._run: Callable[..., None] = partial(
            web.run_app,
            self._gateway.app,
            sock=listener,
            backlog=settings.max_requests,
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            handler_cancellation=True,  # this passes a disconnect on
            access_log=None,  # the worker logs each request
            print=None,
        )
        logging.basicConfig(
            format="%(asctime)s %(levelname)s [gateway] %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z"
        )
        # It would log a malformed request's bytes, which may hold a key.
        logging.getLogger("aiohttp.server").addFilter(_is_about_our_own_fault)
        with suppress(ValueError, OSError):  # each request takes two descriptors
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def run(self, drain_seconds: float) -> None:
        """Until SIGINT or SIGTERM, after which open requests get `drain_seconds` to finish."""
        self._run(
            shutdown_timeout=max(drain_seconds / 2, 1e-3)
        )  # aiohttp waits twice, and takes 0 as for ever

    def start(self) -> None:
        """In a thread, until the process ends."""
        threading.Thread(target=partial(self._run, handle_signals=False), name="gateway", daemon=True).start()

    def is_idle(self) -> bool:
        return not self._gateway.open_requests


def _is_about_our_own_fault(record: logging.LogRecord) -> bool:
    from aiohttp.http import HttpProcessingError

    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
