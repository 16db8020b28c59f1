"""What a GPU would hold against the engine, found on the CPU: stale graph outputs, waits and memory."""

import sys
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from radixserve.kernels.cpu.threads import ThreadPool
from radixserve.kernels.transfer import Download

_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__", "__index__"}
_SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}


def poisoning_capture(backend):
    """Like CUDA's: recording runs nothing, a replay runs no Python, and spoils every other graph's result."""
    results = []

    def capture(forward):
        replay_alone = backend.capture(forward)

        def replay():
            for tensor in results:
                tensor.fill_(torch.nan if tensor.is_floating_point() else 2**30)
            results[:] = tree_leaves(result := replay_alone())
            return result

        return replay

    return capture


@dataclass
class DeviceLog:
    syncs: list = field(default_factory=list)  # what made the host wait for all queued work, and where
    # For each download that was read: whether the device had been given more work since it began.
    overlapped: list = field(default_factory=list)
    peak_bytes: int = 0  # of the tensors made while watching
    live_bytes: int = 0
    num_launches: int = 0


@contextmanager
def watch_device():
    """Every tensor counts as the device's. The CPU kernels stand for the device, and may read them."""
    log = DeviceLog()
    launch, begin, read = ThreadPool._run, Download.__init__, Download.read

    def count_launch(*arguments):
        log.num_launches += 1
        launch(*arguments)

    def note_begin(download, *tensors):
        download.num_launches = log.num_launches
        begin(download, *tensors)

    def note_read(download):
        log.overlapped.append(log.num_launches > getattr(download, "num_launches", -1))
        return read(download)

    with (
        mock.patch.object(ThreadPool, "_run", count_launch),
        mock.patch.multiple(Download, __init__=note_begin, read=note_read),
        _Functions(log),
        _Operations(log),
    ):
        yield log


def _note_sync(log, name):
    frame = sys._getframe()
    while frame.f_globals["__name__"].startswith(("torch", __name__)):
        frame = frame.f_back
    if not (module := frame.f_globals["__name__"]).startswith(
        ("radixserve.kernels.cpu", Download.__module__)
    ):
        log.syncs.append(f"{name} in {module}:{frame.f_lineno}")


class _Functions(TorchFunctionMode):
    """Reads and unpinned uploads, which on the CPU never reach the dispatcher."""

    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        uploads = name in ("tensor", "as_tensor") and "device" in (kwargs or {})
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            scatters_a_number = (
                args[2:] and not torch.is_tensor(args[2]) and any(map(torch.is_tensor, indices))
            )
            uploads = scatters_a_number or any(isinstance(index, list | range) for index in indices)
        if name in _READS or uploads:
            _note_sync(self.log, name)
        return func(*args, **(kwargs or {}))


class _Operations(TorchDispatchMode):
    def __init__(self, log):
        super().__init__()
        self.log = log

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        log, name = self.log, func.overloadpacket.__name__
        by_mask = name in ("index", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if by_mask or name in _SIZED_BY_VALUES or name == "equal":
            _note_sync(log, name)
        result = func(*args, **(kwargs or {}))
        given = {each.untyped_storage().data_ptr() for each in tree_leaves(args) if torch.is_tensor(each)}
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if (storage := tensor.untyped_storage()).data_ptr() not in given:
                log.live_bytes += storage.nbytes()
                log.peak_bytes = max(log.peak_bytes, log.live_bytes)
                weakref.finalize(storage, self._free, storage.nbytes())
        return result

    def _free(self, num_bytes):
        self.log.live_bytes -= num_bytes
