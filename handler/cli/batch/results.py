"""The results file, which is also the record of what a run that was killed had done."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from radixserve.handler.cli.batch.errors import BatchError
from radixserve.handler.cli.batch.lines import Line

FORMAT_VERSION = 1
_RESULT_START = b'{"id":"batch_req_'


class Response(msgspec.Struct):
    status_code: int
    request_id: str | None
    body: msgspec.Raw


class Failure(msgspec.Struct):
    code: str
    message: str


class _Origin(msgspec.Struct):
    format: int
    digest: str = ""


class _Result(msgspec.Struct):
    """OpenAI's fields, and one of ours."""

    id: str
    custom_id: str | int | None
    response: Response | None
    error: Failure | None
    radixserve: _Origin


class Results:
    """Each result is appended as it comes. Only where they lie is kept in memory."""

    def __init__(self, path: Path, lines: Sequence[Line], files: ExitStack) -> None:
        self._path = path
        self._files = files
        self._file = self._open(path)
        self._spans: dict[int, tuple[int, int]] = {}  # the start and the size, by the request's line number
        self._keep_successes(lines)

    def __contains__(self, line: Line) -> bool:
        return line.number in self._spans

    def add(self, line: Line, response: Response | None, failure: Failure | None) -> None:
        origin = _Origin(FORMAT_VERSION, line.digest)
        result = _Result(f"batch_req_{os.urandom(12).hex()}", line.custom_id, response, failure, origin)
        start = self._file.seek(0, os.SEEK_END)
        size = self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()
        self._spans[line.number] = start, size

    def put_in_order(self) -> None:
        """Replace the file, all at once, by one that has the results that count, in the requests' order."""
        draft_path = self._path.with_name(f".{self._path.name}.partial")
        draft, spans = self._open(draft_path), {}
        draft.truncate(0)
        draft.seek(0)
        for number, (start, size) in sorted(self._spans.items()):
            self._file.seek(start)
            spans[number] = draft.tell(), draft.write(self._file.read(size).rstrip() + b"\n")
        draft.flush()
        os.fsync(draft.fileno())
        shutil.copymode(self._path, draft_path)
        draft_path.replace(self._path)
        self._file, self._spans = draft, spans

    def _open(self, path: Path) -> BinaryIO:
        file = self._files.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchError(f"another run is writing {self._path}") from None
        return file

    def _keep_successes(self, lines: Sequence[Line]) -> None:
        """What failed, or was being written when a run was killed, is tried again."""
        numbers = {line.digest: line.number for line in lines if line.digest}
        end = self._file.seek(0)
        for position, text in enumerate(self._file, start=1):
            start, end = end, end + len(text)
            if (result := self._parse(position, text)) is None or result.error:
                continue
            if result.radixserve.digest not in numbers:
                raise BatchError(
                    f"{self._path}, line {position}: request {result.custom_id!r} has changed or is gone. "
                    "Delete that line, or write to another file"
                )
            self._spans[numbers[result.radixserve.digest]] = start, len(text)
        self.put_in_order()

    def _parse(self, position: int, text: bytes) -> _Result | None:
        place = f"{self._path}, line {position}"
        try:
            result = msgspec.json.decode(text, type=_Result)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            is_torn = not text.endswith(b"\n") and _RESULT_START.startswith(text[: len(_RESULT_START)])
            if is_torn or text.isspace():
                return None
            raise BatchError(
                f"{place}: this is not a result of `radixserve batch`; write to another file"
            ) from None
        if result.radixserve.format != FORMAT_VERSION:
            formats = f"format {result.radixserve.format}, and this radixserve reads format {FORMAT_VERSION}"
            raise BatchError(f"{place}: the result has {formats}; upgrade, or write to another file")
        return result


@contextmanager
def open_results(path: Path, lines: Sequence[Line]) -> Iterator[Results]:
    try:
        if path.exists() and not path.is_file():
            raise BatchError(f"{path} must be a plain file, which a later run can resume from")
        with ExitStack() as files:
            yield Results(Path(os.path.realpath(path)), lines, files)
    except OSError as error:
        raise BatchError(f"cannot write {path}: {error.strerror}") from None
