"""The ranks' connection: commands go through gloo, and tensors through NCCL or gloo."""

import atexit
import itertools
import json
import os
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore  # where their types are declared

from radixserve.engine.distributed.tensor_parallel.commands import STOP, Command, decode, encode
from radixserve.engine.distributed.tensor_parallel.placement import Placement
from radixserve.engine.runner.graphs import Capture, Replay
from radixserve.engine.types.errors import EngineFailure, StartupError

# A rank that dies is noticed at once. These bound the wait for one that is stuck.
_STEP_TIMEOUT = timedelta(minutes=3)
_LOADING_TIMEOUT = timedelta(minutes=30)
_IDLE_TIMEOUT = timedelta(days=36_500)
_STOP_TIMEOUT = timedelta(seconds=5)

_MESSAGE_WORDS = 1024  # of the first message, which holds all but the longest commands

_group_numbers = itertools.count()


class Group:
    """Joins on construction. Talk to the other ranks only inside `collective`."""

    joined: ClassVar["Group | None"] = None  # torch.distributed allows a process one

    def __init__(self, placement: Placement, device: torch.device, deterministic: bool) -> None:
        if distributed.is_initialized():
            raise StartupError("setting tensor_parallel: this process is already in a process group")
        self.rank, self.size = placement.rank, placement.size
        self._sums_in_order = deterministic or device.type == "cpu"
        self._devices: distributed.ProcessGroup | None = None  # None stands for gloo
        self._posted: list[Command] = []
        self._ended: str | None = None
        self._lock = threading.RLock()
        Group.joined = self
        with self.collective():
            _stay_on_loopback(placement)
            distributed.init_process_group(
                "gloo", store=_store(placement), rank=self.rank, world_size=self.size, timeout=_STEP_TIMEOUT
            )
            if device.type == "cuda":
                self._devices = distributed.new_group(backend="nccl", timeout=_STEP_TIMEOUT)
                self.sum(torch.zeros(1, device=device))  # NCCL takes its memory before the KV cache is sized

    @contextmanager
    def collective(self) -> Iterator[None]:
        """A rank that leaves this block early is out of step with the others, so that ends the group."""
        with self._lock:
            if self._ended:
                raise EngineFailure(self._ended)
            try:
                yield
            except BaseException as error:
                reason = f"the tensor-parallel group broke at rank {self.rank}: {error!r}"
                # In torch 2.11, the sends that these frames hold would keep the connections open.
                traceback.clear_frames(error.__traceback__)
                self.disconnect(reason)
                if isinstance(error, Exception):
                    raise EngineFailure(reason) from error
                raise

    def post(self, *command: Any) -> None:
        """Have the followers do this before the next command that is sent."""
        self._posted.append(command)

    def command(self, *command: Any) -> None:
        words, self._posted = encode([*self._posted, command]), []
        padding = np.zeros(max(0, _MESSAGE_WORDS - 1 - len(words)), np.int32)
        message = torch.from_numpy(np.concatenate([[len(words)], words, padding], dtype=np.int32))
        for part in filter(len, message.tensor_split([_MESSAGE_WORDS])):
            _send(part, range(1, self.size), _STOP_TIMEOUT if command == (STOP,) else _STEP_TIMEOUT)

    def hear_commands(self) -> Iterator[Command]:
        message = _receive(torch.empty(_MESSAGE_WORDS, dtype=torch.int32), 0, _IDLE_TIMEOUT)
        if (num_more := (length := 1 + int(message[0])) - _MESSAGE_WORDS) > 0:
            message = torch.cat([message, _receive(message.new_empty(num_more), 0, _STEP_TIMEOUT)])
        return decode(message[1:length].numpy())

    def tell_followers(self, value: Any) -> None:
        _send_json(value, range(1, self.size), _STEP_TIMEOUT)

    def hear_leader(self) -> Any:
        return _receive_json(0, _IDLE_TIMEOUT)

    def capturing_together(self, capture: Capture) -> Capture:
        """NCCL needs all ranks to replay a graph, or none. So one that a rank can't record, none keeps."""

        def capture_together(forward: Replay) -> Replay:
            recorded = torch.zeros(1)
            try:
                replay = capture(forward)
                recorded += 1
            finally:
                distributed.all_reduce(recorded)
            if recorded < self.size:
                raise RuntimeError("another rank couldn't record it")
            return replay

        return capture_together

    def report(self, value: Any) -> None:
        """Tell rank 0, which may still be loading."""
        _send_json(value, range(1), _LOADING_TIMEOUT)

    def collect_reports(self) -> list[Any]:
        return [_receive_json(rank, _LOADING_TIMEOUT) for rank in range(1, self.size)]

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Fill a contiguous tensor with rank 0's values."""
        if tensor.numel():
            distributed.broadcast(tensor, 0, self._devices)
        return tensor

    def send(self, tensor: Tensor, rank: int) -> None:
        distributed.send(tensor.contiguous(), rank, self._devices)

    def receive(self, tensor: Tensor, rank: int) -> Tensor:
        distributed.recv(tensor, rank, self._devices)
        return tensor

    def sum(self, part: Tensor) -> Tensor:
        """Every rank gets the same total. `part` may be overwritten."""
        if not part.numel():
            return part
        if not self._sums_in_order:
            distributed.all_reduce(part, group=self._devices)
            return part
        # An all-reduce adds in an order that depends on a token's place in the batch.
        total, *others = parts = [torch.empty_like(part) for _ in range(self.size)]
        distributed.all_gather(parts, part, self._devices)
        for other in others:
            total += other
        return total

    def disconnect(self, reason: str = "the tensor-parallel group has ended") -> None:
        """Close the connections, which wakes any rank that is waiting for this one."""
        if self._ended:
            return
        self._ended, Group.joined = reason, None
        with suppress(RuntimeError):
            if self._devices is not None:
                self._devices.abort()  # an orderly shutdown would wait for the others
        self._devices = None
        with suppress(RuntimeError):
            if distributed.is_initialized():
                distributed.destroy_process_group()


@atexit.register
def end_group() -> None:
    """On rank 0, end this process's group, if it has one: its followers return from `follow`."""
    if (group := Group.joined) and group.rank == 0:
        with suppress(EngineFailure), group.collective():
            group.command(STOP)
            group.disconnect()


def host_store(address: str, port: int) -> TCPStore:
    """Left to itself, a store listens on every interface, whatever address it is given."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    port = listener.getsockname()[1]
    return TCPStore(
        address, port, None, True, _STEP_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _store(placement: Placement) -> Store:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        if placement.rank == 0:
            return host_store(placement.address, placement.port)
        return TCPStore(placement.address, placement.port, timeout=_STEP_TIMEOUT)
    # torchrun's own store still holds the keys of earlier groups.
    prefix = f"radixserve/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_group_numbers)}"
    store = TCPStore(placement.address, placement.port, timeout=_STEP_TIMEOUT)
    return PrefixStore(prefix, store)


def _stay_on_loopback(placement: Placement) -> None:
    """gloo and NCCL would listen on the machine's public address, and they authenticate nobody."""
    if placement.local_size == placement.size or placement.address in ("127.0.0.1", "::1", "localhost"):
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = "lo" if sys.platform == "linux" else "lo0"


def _send(tensor: Tensor, ranks: range, timeout: timedelta) -> None:
    for sending in [distributed.isend(tensor, rank) for rank in ranks]:
        assert sending is not None
        sending.wait(timeout)


def _receive(tensor: Tensor, rank: int, timeout: timedelta) -> Tensor:
    receiving = distributed.irecv(tensor, rank)
    assert receiving is not None
    receiving.wait(timeout)
    return tensor


def _send_json(value: Any, ranks: range, timeout: timedelta) -> None:
    text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    for tensor in (torch.tensor([len(text)]), text):
        _send(tensor, ranks, timeout)


def _receive_json(rank: int, timeout: timedelta) -> Any:
    length = int(_receive(torch.empty(1, dtype=torch.int64), rank, timeout))
    return json.loads(_receive(torch.empty(length, dtype=torch.uint8), rank, timeout).numpy().tobytes())
