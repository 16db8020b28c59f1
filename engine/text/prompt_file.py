"""Reads a user's JSONL file of prompts."""

import io
import json
from pathlib import Path
from typing import Annotated, Any

import msgspec

_Positive = Annotated[int, msgspec.Meta(ge=1)]


class PromptFileError(ValueError):
    """Its message names the file, and the line if one is at fault."""


class PromptLine(msgspec.Struct):
    """Has either a `prompt` or `messages`."""

    prompt: str | list[Annotated[int, msgspec.Meta(ge=0)]] | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    cache_salt: str | None = None
    tenant: str | None = None
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None


class _Lines(json.JSONDecoder):
    """`json.loads` turns bytes into text, and this leaves each line to be decoded on its own."""

    def decode(self, text: str) -> io.StringIO:  # type: ignore[override]
        # Not splitlines(), which also splits at characters that JSON allows inside a string.
        return io.StringIO(text, newline=None)


def read_prompt_file(path: Path) -> tuple[dict[int, PromptLine], set[str]]:
    """Return the prompts by line number, and every key that the file uses, so that a typo can be shown."""
    lines = {}
    keys: set[str] = set()
    for number, text in enumerate(_read_lines(path), start=1):
        if not text.strip():
            continue
        try:
            fields = _parse_fields(text)
            lines[number] = _checked(msgspec.convert(fields, PromptLine, strict=False))
            # Lenient about "5" for max_tokens, but a list of strings is not a list of token ids.
            msgspec.convert({"prompt": fields.get("prompt")}, PromptLine)
        except (ValueError, msgspec.ValidationError) as error:
            raise PromptFileError(f"{path}, line {number}: {error}") from None
        keys.update(fields)
    if not lines:
        raise PromptFileError(f"{path} has no prompts")
    return lines, keys


def _read_lines(path: Path) -> list[str]:
    try:
        return list(json.loads(path.read_bytes(), cls=_Lines))
    except OSError as error:
        raise PromptFileError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise PromptFileError(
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


def _checked(line: PromptLine) -> PromptLine:
    if line.prompt is not None and line.messages is not None:
        raise ValueError('give "prompt" or "messages", not both')
    if not line.prompt and not line.messages:
        raise ValueError('needs a "prompt" (text or token ids) or "messages" that is not empty')
    for number, message in enumerate(line.messages or (), start=1):
        if not isinstance(message.get("role"), str) or not (message.keys() & {"content", "tool_calls"}):
            raise ValueError(f'message {number} needs a "role" and a "content"')
    return line
