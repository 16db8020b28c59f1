"""Reads a batch file. A line that is wrong keeps its place, with the reason."""

import hashlib
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from radixserve.handler.api.core.json_text import JsonObject, decode_json
from radixserve.handler.cli.batch.errors import BatchError

MAX_FILE_BYTES = 2**30
MAX_LINES = 1_000_000
MAX_LINE_BYTES = 32 * 2**20  # as a request's body

_URL = re.compile(r"/?(?:v1/)?(\w+(?:/\w+){0,3})/?", re.ASCII)
# In the order in which they reach a prompt, after what decides whether two prompts can share anything.
_PROMPT_FIELDS = (
    *("model", "cache_salt", "tools", "system", "instructions"),
    *("messages", "input", "prompt"),
)
_EXAMPLE = '{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'


class _Request(msgspec.Struct):
    custom_id: str | int
    url: str
    body: JsonObject
    method: str = "POST"


@dataclass(slots=True)
class Line:
    number: int
    custom_id: str | int | None = None
    problem: str | None = None
    path: str = ""
    body: bytes = b""
    digest: str = ""  # by which a later run knows its result
    prompt: bytes = b""  # sorted by this, requests that share a prefix are neighbours


def read_lines(path: Path) -> list[Line]:
    lines, first_uses = [], dict[str | int, int]()
    for number, text in enumerate(_read_text(path), start=1):
        if number > MAX_LINES:
            raise BatchError(f"{path} has more than {MAX_LINES:,} lines: split it")
        if not (text := text.lstrip("\ufeff").strip()):  # files that were joined have a BOM each
            continue
        lines.append(line := Line(number))
        try:
            request = _parse(line, text)
            if (first := first_uses.setdefault(request.custom_id, number)) != number:
                raise ValueError(f"line {first} already has this custom_id")
        except ValueError as error:
            line.problem, line.digest = str(error), ""
    if not lines:
        raise BatchError(f"{path} has no requests")
    return lines


def _read_text(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BatchError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise BatchError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes: split it")
    try:  # bytes that are not UTF-8 are let through, so that they fail only their own line
        yield from io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "surrogateescape")
    except UnicodeDecodeError as error:
        raise BatchError(f"{path} is not valid {error.encoding}: save it as UTF-8") from None


def _parse(line: Line, text: str) -> _Request:
    """Fills in `line` as far as it can. Raises ValueError."""
    try:
        if len(text.encode()) > MAX_LINE_BYTES:
            raise ValueError(f"it is longer than {MAX_LINE_BYTES:,} bytes")
        fields = decode_json(text, JsonObject)
        if type(fields.get("custom_id")) in (str, int):
            line.custom_id = fields["custom_id"]
        request = msgspec.convert(fields, _Request)
    except UnicodeEncodeError:
        raise ValueError("it is not valid UTF-8: save the file as UTF-8") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"{error}. Each line is one request, such as {_EXAMPLE}") from None
    if request.method.upper() != "POST":
        raise ValueError("method must be POST")
    if not (url := _URL.fullmatch(request.url)):
        raise ValueError(f"url must be a path such as /v1/chat/completions, not {request.url[:100]!r}")
    if request.body.get("stream"):
        raise ValueError("a batch can't stream: remove stream from its body")
    line.path, line.body = url[1], msgspec.json.encode(request.body)
    in_order = sorted(request.body.items())  # deeper in, as in a schema, the order changes the reply
    identity = msgspec.json.encode([request.custom_id, line.path, in_order])
    line.digest = hashlib.sha256(identity).hexdigest()[:32]
    line.prompt = msgspec.json.encode([request.body.get(name) for name in _PROMPT_FIELDS], order="sorted")
    return request
