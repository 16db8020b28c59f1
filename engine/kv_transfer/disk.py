"""Pages on disk, in a folder that several servers may share."""

import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from radixserve.engine.cache.events import KVEventLog
from radixserve.engine.kv_transfer import disk_format
from radixserve.engine.kv_transfer.tier import BaseTier, BlockKey
from radixserve.engine.runner.page_mover import Page
from radixserve.engine.runner.precision import FOLDER_MARKER

logger = logging.getLogger(__name__)

# The folder is counted again after this share of the limit has been written, and trimmed to leave as much.
_SLACK = 1 / 16
_PARTIAL_SUFFIX = ".partial"
_ABANDONED_SECONDS = 600


class _File(NamedTuple):
    modified: int
    size: int
    path: Path


class DiskTier(BaseTier):
    """The files are the only index, so a crash or another server can't leave it wrong."""

    name = "disk"

    def __init__(
        self, path: Path, capacity_bytes: int, model: bytes, page_bytes: Sequence[int], events: KVEventLog
    ) -> None:
        super().__init__(capacity_bytes, events)
        self.counts["damaged"] = 0
        self._root = path.expanduser() / f"v{disk_format.FORMAT_VERSION}"
        self._folder = self._root / model.hex()[:32]
        self._model = model
        self._page_bytes = page_bytes
        self._known: set[BlockKey] = set()  # as the event log has them
        self._uncounted_bytes = 0
        try:
            self._open_folder()
        except OSError as error:
            self._turn_off(error)

    def refresh(self, keys: Sequence[BlockKey]) -> None:
        """Mark a prefix as just used, its start most of all: without that the rest is of no use."""

        def touch() -> None:
            now = time.time_ns()
            for index, key in enumerate(keys):
                with contextlib.suppress(OSError):
                    os.utime(self._path(key), ns=(now - index, now - index))

        if self.enabled:
            self._writer.submit(touch)

    def _open_folder(self) -> None:
        self._root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self._root, self._folder):
            _make_private(folder)
        if not any(self._folder.glob("*.kv")):
            (self._folder / FOLDER_MARKER).touch(mode=0o600)
        self._recount(incoming_bytes=0)

    def _path(self, key: BlockKey) -> Path:
        return self._folder / disk_format.file_name(key)

    def _has(self, key: BlockKey) -> bool:
        return os.path.exists(self._path(key))  # noqa: PTH110 - Path.exists raises on a folder we can't read

    def _store(self, key: BlockKey, page: Page) -> None:
        header = disk_format.header(self._model, key, page)
        size = len(header) + page.nbytes
        try:
            if not self._folder.exists():  # deleting it is how an operator clears the cache
                self._open_folder()
            if (
                self.num_bytes + size > self.capacity_bytes
                or self._uncounted_bytes > self.capacity_bytes * _SLACK
            ):
                self._recount(size)
            if self.num_bytes + size <= self.capacity_bytes:
                self._write(self._path(key), header, page)
                self.num_bytes += size
                self._uncounted_bytes += size
                self._known.add(key)
                self._announce("stored", [key])
        except FileNotFoundError:
            self.counts["dropped"] += 1  # it is being deleted right now
        except OSError as error:
            self._turn_off(error)

    def _write(self, path: Path, header: bytes, page: Page) -> None:
        """No fsync: what a power cut leaves incomplete fails its checksum."""
        descriptor, partial = tempfile.mkstemp(_PARTIAL_SUFFIX, dir=self._folder)  # private to the user
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(header)
                file.write(page.data)
            Path(partial).replace(path)
        except OSError:
            Path(partial).unlink(missing_ok=True)
            raise

    def _load(self, key: BlockKey) -> Page | None:
        path = self._path(key)
        try:
            return disk_format.decode(path.read_bytes(), self._model, key, self._page_bytes[key.pool])
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            logger.warning("Ignoring the disk cache's entry %s: %s", path, error)
            self.counts["damaged"] += 1
            with contextlib.suppress(OSError):
                path.unlink()
        self._announce("removed", [key])
        return None

    def _recount(self, incoming_bytes: int) -> None:
        """Count every model's and every server's files, and delete the oldest if the limit is near."""
        files = sorted(self._scan(), reverse=True)
        total = sum(file.size for file in files)
        if total + incoming_bytes > self.capacity_bytes:
            while files and total + incoming_bytes > self.capacity_bytes * (1 - _SLACK):
                oldest = files.pop()
                oldest.path.unlink(missing_ok=True)
                total -= oldest.size
                self.counts["evictions"] += 1
        self.num_bytes, self._uncounted_bytes = total, 0
        ours = (disk_format.parse_name(file.path.name) for file in files if file.path.parent == self._folder)
        present = {key for key in ours if key}
        self._announce("removed", list(self._known - present))
        self._announce("stored", list(present - self._known))
        self._known = present

    def _scan(self) -> list[_File]:
        files = []
        for path in self._root.glob("*/*"):
            with contextlib.suppress(FileNotFoundError):  # another server was quicker
                status = path.stat()
                if disk_format.parse_name(path.name):
                    files.append(_File(status.st_mtime_ns, status.st_size, path))
                elif path.suffix == _PARTIAL_SUFFIX and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
        return files

    def _turn_off(self, error: OSError) -> None:
        logger.warning("The disk cache in %s is turned off: %s", self._root.parent, error)
        self.enabled = False
        self._announce("removed", list(self._known))


def _make_private(folder: Path) -> None:
    """KV gives its prompt away, and whoever can write it decides the reply."""
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    if status.st_mode & 0o077:
        folder.chmod(0o700)
