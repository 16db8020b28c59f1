"""The adapters that are on the device. They load in the background, and the least recently used leave."""

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from radixserve.engine.lora.library import AdapterLibrary, AdapterUse
from radixserve.engine.lora.peft import AdapterError
from radixserve.engine.models.adapted import Updates
from radixserve.engine.types.outputs import ADAPTER_FAILURE

_MAX_LOADS = 2  # under way, or waiting for a slot
_Key = tuple[str, bytes]  # a name, and the digest that its files are expected to have


class Device(Protocol):
    """`AdaptedMatrices`, on one rank or on all."""

    num_slots: int

    def pack(self, updates: Updates) -> Any: ...

    def install(self, slot: int, packed: Any) -> None: ...


@dataclass(eq=False)
class _Loaded:
    digest: bytes
    invocation: tuple[int, ...]
    packed: Any
    slot: int = -1


class _Load(NamedTuple):
    start_time: float
    result: Future[_Loaded]


@dataclass(eq=False)
class AdapterLease:
    """A request's hold on its adapter, which all its choices share.

    Once it has had a slot it keeps the content, so a reply ends with the weights that it began with.
    """

    pool: "AdapterPool"
    use: AdapterUse
    prompt_ids: Sequence[int]
    has_begun: bool  # on another replica
    loaded: _Loaded | None = None
    failure: str | None = None
    start_time: float = field(default_factory=time.monotonic)

    def slots(self, start: int, stop: int) -> list[int]:
        """For each position, with -1 where the base model runs."""
        if self.loaded is None or self.use.start is None:
            return [-1] * (stop - start)
        num_before = min(max(self.use.start - start, 0), stop - start)
        return [-1] * num_before + [self.loaded.slot] * (stop - start - num_before)


class AdapterPool:
    """Use it from the engine's thread. In each step the scheduler asks in the order of its queue."""

    def __init__(self, library: AdapterLibrary, device: Device) -> None:
        self._library, self._device = library, device
        self._resident: dict[bytes, _Loaded] = {}  # the least recently used first
        self._loads: dict[_Key, _Load] = {}
        self._loader = ThreadPoolExecutor(1, "radixserve-lora")
        self.num_loads = 0
        self.begin_step(())

    def __len__(self) -> int:
        return len(self._resident)

    def begin_step(self, running: Iterable[AdapterLease | None]) -> None:
        self._in_use = {lease.use.digest for lease in running if lease and lease.loaded}
        self._asked_for: set[_Key] = set()
        self._surprises: dict[_Key, _Load] = {}  # loads that failed, or found other content
        self._draining: bytes | None = None

    def acquire(self, lease: AdapterLease) -> bool:
        """Whether its adapter has a slot for this step. If not, asking sets off what it needs."""
        digest = lease.use.digest
        # One adapter drains, or a steady load on those in the pool would keep a new one out for ever.
        if lease.failure or digest == self._draining:
            return False
        loaded = self._resident.get(digest) or lease.loaded or self._load(lease)
        if loaded is None or not (digest in self._resident or self._install(loaded)):
            return False
        lease.loaded = self._resident[digest] = self._resident.pop(digest)
        self._in_use.add(digest)
        return True

    def _load(self, lease: AdapterLease) -> _Loaded | None:
        key = lease.use.name, lease.use.digest
        if key not in self._surprises:
            if not (load := self._start_load(key)) or not load.result.done():
                return None
            if load.result.exception() is None and (loaded := load.result.result()).digest == key[1]:
                return loaded
            self._surprises[key] = self._loads.pop(key)
        load = self._surprises[key]
        if load.start_time < lease.start_time:  # the files may have changed back since
            return None
        try:
            loaded = load.result.result()
        except AdapterError as error:
            lease.failure = f"{ADAPTER_FAILURE}: {error}"
            return None
        # It was replaced while the request waited, whose cache keys then change with it.
        lease.use = AdapterUse.of(key[0], loaded.digest, loaded.invocation, lease.prompt_ids)
        if loaded.digest not in self._resident and len(self._loads) < _MAX_LOADS:
            self._loads.setdefault((key[0], loaded.digest), load)
        if lease.has_begun:
            lease.failure = f"{ADAPTER_FAILURE}: it was replaced while the reply moved to another replica"
        return None

    def _start_load(self, key: _Key) -> _Load | None:
        """None if there is no room, which goes to the first in the queue."""
        if key not in self._asked_for and len(self._asked_for) == _MAX_LOADS:
            return None
        self._asked_for.add(key)
        if key not in self._loads:
            if len(self._loads) == _MAX_LOADS:
                unwanted = [
                    k for k, load in self._loads.items() if load.result.done() and k not in self._asked_for
                ]
                if not unwanted:
                    return None
                del self._loads[unwanted[0]]
            self._loads[key] = _Load(time.monotonic(), self._loader.submit(self._read, key[0]))
        return self._loads[key]

    def _read(self, name: str) -> _Loaded:
        content = self._library.read(name)
        return _Loaded(content.digest, content.invocation, self._device.pack(content.updates))

    def _install(self, loaded: _Loaded) -> bool:
        if len(self._resident) == self._device.num_slots:
            if (idle := next((key for key in self._resident if key not in self._in_use), None)) is None:
                self._draining = self._draining or next(iter(self._resident))
                return False
            del self._resident[idle]
        self._loads = {key: load for key, load in self._loads.items() if key[1] != loaded.digest}
        loaded.slot = min(
            set(range(self._device.num_slots)) - {each.slot for each in self._resident.values()}
        )
        self._device.install(loaded.slot, loaded.packed)
        self._resident[loaded.digest] = loaded
        self.num_loads += 1
        return True
