"""Reading a user's JSONL file of prompts."""

import io
import json
from pathlib import Path
from typing import Annotated, Any

import msgspec

from radixserve.handler.bench.errors import BenchError
from radixserve.handler.bench.workloads import Request

_Positive = Annotated[int, msgspec.Meta(ge=1)]


class _Line(msgspec.Struct):
    prompt: str | list[Annotated[int, msgspec.Meta(ge=0)]] | None = None
    messages: list[dict[str, Any]] | None = None
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None


def read_prompts(path: Path, max_tokens: int, ignore_eos: bool) -> tuple[list[Request], list[str]]:
    """Return the file's requests, and the keys in it that are not used, so that a typo can be seen."""
    requests = []
    unused_keys: set[str] = set()
    # Not splitlines(), which also splits at characters that JSON allows inside a string.
    for number, text in enumerate(io.StringIO(_read_text(path), newline=None), start=1):
        if not text.strip():
            continue
        try:
            fields = _parse_fields(text)
            line = msgspec.convert(fields, _Line, strict=False)
            # Lenient about "5" for max_tokens, but a list of strings is not a list of token ids.
            msgspec.convert({"prompt": fields.get("prompt")}, _Line)
            requests.append(_to_request(line, max_tokens, ignore_eos))
        except (ValueError, msgspec.ValidationError) as error:
            raise BenchError(f"{path}, line {number}: {error}") from None
        unused_keys.update(fields)
    if not requests:
        raise BenchError(f"{path} has no prompts")
    return requests, sorted(unused_keys.difference(_Line.__struct_fields__))


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise BenchError(
            f"{path}, line {number}: not valid {error.encoding}; save the file as UTF-8"
        ) from None


def _parse_fields(text: str) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(text.strip())
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(
            f'{error}. Each line must be one JSON value, such as {{"prompt": "Hello"}}'
        ) from None
    if isinstance(value, dict):
        return value
    objects = [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
    if any(item.keys() & {"prompt", "messages"} for item in objects):
        raise ValueError("this is a list of requests: put each on a line of its own")
    return {"messages" if objects else "prompt": value}


def _to_request(line: _Line, max_tokens: int, ignore_eos: bool) -> Request:
    if line.prompt is not None and line.messages is not None:
        raise ValueError('give "prompt" or "messages", not both')
    if not line.prompt and not line.messages:
        raise ValueError('needs a "prompt" (text or token ids) or "messages" that is not empty')
    for number, message in enumerate(line.messages or (), start=1):
        if not isinstance(message.get("role"), str) or not (message.keys() & {"content", "tool_calls"}):
            raise ValueError(f'message {number} needs a "role" and a "content"')
    return Request(
        line.max_completion_tokens or line.max_tokens or max_tokens,
        line.prompt,
        line.messages,
        ignore_eos,
        min_prompt_tokens=len(line.prompt) if isinstance(line.prompt, list) else 0,
    )
