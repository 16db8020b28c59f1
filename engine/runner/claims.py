"""What the engines on this machine have promised themselves of its memory.

A pool's pages are committed only when they are first written, so until then the system counts them as free,
and would offer them to the next engine too. Each pool therefore has a claim: a file that its process keeps
locked. However the process ends, the lock goes with it, and the claim lapses.
"""

import fcntl
import gc
import json
import logging
import os
import uuid
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

FOLDER_VARIABLE = "RADIXSERVE_CLAIMS_DIR"

logger = logging.getLogger(__name__)


class Claim(NamedTuple):
    """All the pools of one process."""

    num_bytes: int
    unfilled_bytes: int
    shares_our_limits: bool  # it is in this process's control group


class _Record(NamedTuple):
    pid: int
    cgroup: str
    num_bytes: int
    resident_bytes: int  # of its process, before any page was written


@contextmanager
def taking_turns() -> Iterator[None]:
    """Size a pool and claim it in this block, so that engines that start together see each other."""
    with ExitStack() as cleanup:
        with suppress(OSError):  # `claim` will say why
            descriptor = os.open(_folder(), os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def claim(owner: object, num_bytes: int) -> None:
    """The claim lasts as long as `owner` does."""
    record = _Record(os.getpid(), _cgroup(), num_bytes, _resident_bytes(os.getpid()))
    try:
        draft = _folder() / uuid.uuid4().hex
        file = draft.open("x")
        weakref.finalize(owner, file.close)
        fcntl.flock(file, fcntl.LOCK_EX)
        print(json.dumps(record), file=file, flush=True)
        draft.rename(draft.with_suffix(".claim"))
    except OSError as error:
        advice = f"set {FOLDER_VARIABLE} to a folder of your own"
        logger.warning("Other models can't see the size of this KV cache (%s): %s", error, advice)


def read_claims() -> list[Claim]:
    """What a process has grown by since its first claim is taken to be pages that it has filled."""
    if any(record.pid == os.getpid() for record in _live_records()):
        gc.collect()  # an engine that was dropped keeps its claim until it is collected
    by_process = defaultdict(list)
    for record in _live_records():
        by_process[record.pid, record.cgroup].append(record)
    claims = []
    for (pid, cgroup), records in by_process.items():
        num_bytes = sum(record.num_bytes for record in records)
        growth = max(0, _resident_bytes(pid) - min(record.resident_bytes for record in records))
        claims.append(Claim(num_bytes, max(0, num_bytes - growth), cgroup == _cgroup()))
    return claims


def _live_records() -> Iterator[_Record]:
    with suppress(OSError):
        for path in _folder().glob("*.claim"):
            with suppress(OSError, ValueError, TypeError), path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    yield _Record(*json.load(file))
                else:
                    path.unlink()


def _folder() -> Path:
    """Not under TMPDIR, since each `radixserve serve` has its own."""
    folder = Path(os.environ.get(FOLDER_VARIABLE) or f"/tmp/radixserve-claims-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder


def _cgroup() -> str:
    with suppress(OSError):
        return Path("/proc/self/cgroup").read_text()
    return ""


def _resident_bytes(pid: int) -> int:
    """Less the pages of files, which the system counts as available anyway. Only Linux tells."""
    with suppress(OSError):
        _, resident, of_files, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
        return (resident - of_files) * os.sysconf("SC_PAGE_SIZE")
    return 0
