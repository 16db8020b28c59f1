"""Lets the open requests of a server finish before it stops."""

import itertools
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from radixserve.handler.client import Client, ClientError
from radixserve.handler.launch.processes import is_alive, signal_each

_POLL_SECONDS = 0.1
_QUIET_POLLS = 2
# The JVM holds what a slow client's socket can't take yet, so a pause of its own looks like the reply's end.
_QUIET_POLLS_AFTER_A_BACKLOG = 20
_ESTABLISHED = "01"
_LOOPBACK = "0100007F"  # as /proc spells 127.0.0.1, alone or at the end of an IPv6 address


def drain(
    workers: Sequence[psutil.Process],
    clients_by_model: Sequence[Sequence[Client]],
    port: int,
    is_gateway_idle: Callable[[], bool],
    given_up: threading.Event,
) -> None:
    """Return when every reply has reached its client. Each model needs a client whose key works."""
    signal_each(workers, signal.SIGUSR1)
    for clients in clients_by_model:
        for client in itertools.cycle(clients):
            if not any(map(is_alive, workers)) or _has_no_requests(client) or given_up.wait(_POLL_SECONDS):
                break
    while not (is_gateway_idle() or given_up.wait(_POLL_SECONDS)):
        pass
    polls_left = _QUIET_POLLS
    while polls_left and not given_up.wait(_POLL_SECONDS):
        polls_left = _QUIET_POLLS_AFTER_A_BACKLOG if _unsent_bytes(port) else polls_left - 1


def _has_no_requests(client: Client) -> bool:
    with suppress(ClientError):
        stats = client.get("stats")
        return not stats["draining"] or stats["open_requests"] == 0  # not draining: the worker was replaced
    return False


def _unsent_bytes(port: int) -> int:
    """What the connections to `port` have yet to deliver. Only Linux tells."""
    total = 0
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(OSError):
            for row in Path(table).read_text().splitlines()[1:]:
                _, local_address, _, state, queues, *_ = row.split()
                if state == _ESTABLISHED and local_address.endswith(f"{_LOOPBACK}:{port:04X}"):
                    total += int(queues.partition(":")[0], 16)
    return total
