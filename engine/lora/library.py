"""The adapters in `lora.path`, by name. Safe to use from several threads."""

import logging
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from radixserve.engine.lora.peft import AdapterContent, AdapterError, read_adapter
from radixserve.engine.models.checkpoint import ADAPTER_CONFIG, adapter_files
from radixserve.engine.types.errors import RequestError, StartupError
from radixserve.engine.types.settings import LoraSettings

logger = logging.getLogger(__name__)

OWN_ADAPTER = ""  # the name of one that is served as the model
_ABOVE_IMAGE_KEYS = 260  # bits


class AdapterUse(NamedTuple):
    """How one request uses an adapter."""

    name: str
    digest: bytes
    start: int | None  # the first position that it changes, or None if the prompt doesn't invoke it

    @classmethod
    def of(
        cls, name: str, digest: bytes, invocation: Sequence[int], prompt_ids: Sequence[int]
    ) -> "AdapterUse":
        """An activated LoRA starts where its invocation last does."""
        if not invocation:
            return cls(name, digest, 0)
        if len(prompt_ids) < len(invocation):
            return cls(name, digest, None)
        matches = (
            (sliding_window_view(np.array(prompt_ids), len(invocation)) == invocation).all(1).nonzero()[0]
        )
        return cls(name, digest, int(matches[-1]) if len(matches) else None)

    def mark(self, keys: list[int], first: int) -> None:
        """Put the digest into the cache key at its start. `keys` are those from position `first` on.

        The radix tree and the block hashes then part there from the base model and from any other content.
        """
        if self.start is not None and 0 <= self.start - first < len(keys):
            keys[self.start - first] += (1 + int.from_bytes(self.digest)) << _ABOVE_IMAGE_KEYS


class _Known(NamedTuple):
    stamp: object  # of the files when they were read
    digest: bytes
    invocation: tuple[int, ...]
    refusal: str = ""


class AdapterLibrary:
    """`shapes` are those of the matrices that can be adapted, and `own` is an adapter served as the model."""

    def __init__(
        self, settings: LoraSettings, own: Path | None, shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self._folder = Path(settings.path).expanduser() if settings.path else None
        self._own, self._shapes, self._max_rank = own, shapes, settings.max_rank
        self._known: dict[str, _Known] = {}
        self._reading = threading.Lock()  # so that a crowd reads a new adapter once
        self.default = OWN_ADAPTER if own else None
        if self._folder and not self._folder.is_dir():
            raise StartupError(f"setting lora.path: there is no folder {self._folder}")
        if self._folder and (self._folder / ADAPTER_CONFIG).exists():
            raise StartupError(f"setting lora.path: {self._folder} is one adapter: give the folder above it")
        if own and (refusal := self._identify(OWN_ADAPTER).refusal):
            raise StartupError(f"the adapter in {own} can't be served: {refusal}")

    def __contains__(self, name: str) -> bool:
        """A name is only ever that of a subfolder, and never a path."""
        is_plain = name.isprintable() and "/" not in name and not name.startswith(".")
        with suppress(OSError):  # the name is too long
            return bool(
                self._folder and name and is_plain and (self._folder / name / ADAPTER_CONFIG).is_file()
            )
        return False

    def names(self) -> list[str]:
        with suppress(OSError):
            return (
                sorted(path.name for path in self._folder.iterdir() if path.name in self)
                if self._folder
                else []
            )
        return []

    def is_read(self, name: str) -> bool:
        """Whether `use` is quick."""
        return name in self._known and self._known[name].stamp == self._stamp(name)

    def use(self, name: str | None, prompt_ids: Sequence[int]) -> AdapterUse | None:
        if name is not None and name not in self:
            raise RequestError("adapter", f"there is none named {name!r:.100}")
        if (name := name or self.default) is None:
            return None
        if (known := self._identify(name)).refusal:
            raise RequestError("adapter", f"{name!r} can't be served: {known.refusal}")
        return AdapterUse.of(name, known.digest, known.invocation, prompt_ids)

    def read(self, name: str) -> AdapterContent:
        return read_adapter(self._path(name), self._shapes, self._max_rank)

    def _identify(self, name: str) -> _Known:
        if self.is_read(name):
            return self._known[name]
        with self._reading:
            if not self.is_read(name):
                stamp = self._stamp(name)
                try:
                    content = self.read(name)
                    self._known[name] = _Known(stamp, content.digest, content.invocation)
                except AdapterError as error:
                    logger.warning("The adapter %r is refused: %r", name, str(error))
                    self._known[name] = _Known(stamp, b"", (), str(error))
            return self._known[name]

    def _path(self, name: str) -> Path:
        path = self._own if name == OWN_ADAPTER else self._folder and self._folder / name
        assert path is not None
        return path

    def _stamp(self, name: str) -> object:
        """The time of a change can't be set back, as that of a modification is by `cp -p`."""
        with suppress(OSError):
            return [
                (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns)
                for s in map(Path.stat, adapter_files(self._path(name)))
            ]
        return None
