"""Streams a call's arguments as JSON, from whichever syntax the model writes them in.

Each reader returns false if the text ends before its value does.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable

import msgspec

from radixserve.engine.sampling.notations.backend import ArgumentSyntax
from radixserve.handler.api.parsers.scanner import Emit, Reader, Scanner
from radixserve.handler.api.parsers.schema_types import type_name

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_JSON_STRUCTURE = ('"', "{", "[", "}", "]", "<", "`")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORDS_BY_TYPE = {"null": ("null", "None"), "boolean": ("true", "false", "True", "False")}
_BARE_WORD = re.compile(r"[^,:)\]}<]*")
_NOT_JSON = object()


def decode(text: str) -> object:
    """Something of no JSON type, if it isn't JSON."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return _NOT_JSON


def read_json(scanner: Scanner, emit: Emit, closers: str = "", commits: bool = True) -> Reader[bool]:
    """An object or an array, or with `closers` the rest of one. What a tag finds open is closed."""
    missing = list(closers)
    while found := (yield from scanner.until(_JSON_STRUCTURE, emit, commits)):
        if found in "<`":
            emit("".join(reversed(missing)))
            return True
        emit((yield from scanner.next()))
        if found == '"':
            while (yield from scanner.until(('"', "\\"), emit, commits)) == "\\":
                emit((yield from scanner.next()) + (yield from scanner.next()))
            emit((yield from scanner.next()))
        elif found in _CLOSERS:
            missing.append(_CLOSERS[found])
        elif len(missing) <= 1:
            return True
        else:
            missing.pop()
    return False


def read_pairs(
    scanner: Scanner, emit: Emit, syntax: ArgumentSyntax, tail: str, types_of: Callable[[str], set[str]]
) -> Reader[bool]:
    """Keys and values, up to and without the call's `tail`."""
    separator = ""
    key_end = "".join(syntax.key_closing.partition(">")[:2])
    emit("{")
    while True:
        yield from scanner.run()
        scanner.commit()
        start, scanner.ran_out = scanner.position, False
        is_at_tail = not syntax.key_opening and (yield from scanner.peek()) == tail[0]
        if is_at_tail or not (yield from scanner.take(syntax.key_opening)):
            break
        key: list[str] = []
        yield from scanner.until((key_end, "\n"), key.append, commits=False)
        if not (yield from scanner.take(syntax.key_closing)):
            break
        name = "".join(key).strip()
        emit(f"{separator}{json.dumps(name, ensure_ascii=False)}: ")
        separator = ", "
        if syntax.values == "raw":
            is_whole = yield from _read_raw(scanner, emit, syntax, types_of(name))
        else:
            is_whole = yield from _read_literal(scanner, emit, syntax.quote)
        if not is_whole:
            return False
        yield from scanner.take(syntax.separator)
    if scanner.ran_out:
        scanner.drop_cut_tag()
        return False
    scanner.position = start
    emit("}")
    return True


def _read_raw(scanner: Scanner, emit: Emit, syntax: ArgumentSyntax, types: set[str]) -> Reader[bool]:
    """A string streams, with all its spaces but the line break that the syntax puts at each end."""
    if syntax.key_closing.endswith("\n"):
        yield from scanner.exact("\n")
    endings = (syntax.value_closing.rstrip(), syntax.value_closing.strip())
    start, is_string = scanner.position, "string" in types and types <= {"string", *_WORDS_BY_TYPE}
    if is_string:
        words = (word for each in sorted(types) for word in _WORDS_BY_TYPE.get(each, ()))
        is_string = not (yield from scanner.exact(*(word + each for word in words for each in endings)))
        scanner.position = start
    if is_string:
        return (yield from _read_unescaped(scanner, emit, endings))
    pieces: list[str] = []
    if not (ending := (yield from scanner.until(endings, pieces.append))):
        return False
    scanner.position += len(ending)
    emit(_typed("".join(pieces), types))
    return True


def _typed(text: str, types: set[str]) -> str:
    spelled = _PYTHON_WORDS.get(text.strip(), text.strip())
    value = decode(spelled)
    if value is _NOT_JSON and types & {"array", "object"}:
        spelled = _from_python(spelled)
        value = decode(spelled)
    is_other = value is not _NOT_JSON and not isinstance(value, str)
    if is_other and ("string" not in types or type_name(value) in types):
        return spelled
    return json.dumps(text, ensure_ascii=False)


def _from_python(text: str) -> str:
    """Some templates print a list or a dict as Python does."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.dumps(ast.literal_eval(text), ensure_ascii=False)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text


def _read_unescaped(scanner: Scanner, emit: Emit, endings: tuple[str, ...]) -> Reader[bool]:
    emit('"')
    if ending := (yield from scanner.until(endings, lambda text: emit(_escaped(text)))):
        scanner.position += len(ending)
        emit('"')
    return bool(ending)


def _read_literal(scanner: Scanner, emit: Emit, quote: str) -> Reader[bool]:
    """A value like JSON's, but for Python's words and quotes, bare keys, and strings between `quote`s."""
    closers: list[str] = []
    comma = ""  # held back, since a closing bracket may follow
    while True:
        yield from scanner.run()
        if not (character := (yield from scanner.peek())):
            return False
        if closers and character in ",:":
            comma = (yield from scanner.next()) + " "
            continue
        if closers and character in ")]}":
            scanner.position += 1
            emit(closers.pop())
        elif character in _CLOSERS:
            emit(comma + (yield from scanner.next()).replace("(", "["))
            closers.append("}" if character == "{" else "]")
        elif quote and (yield from scanner.exact(quote)):
            emit(comma)
            if not (yield from _read_unescaped(scanner, emit, (quote,))):
                return False
        elif character in "'\"":
            emit(comma)
            if not (yield from _read_python_string(scanner, emit)):
                return False
        else:
            word = (yield from scanner.run(_BARE_WORD)).strip()
            if not (following := (yield from scanner.peek())):
                return False
            emit(comma + _typed(word, {"string"} if following == ":" else set()))
            if following == "<":  # a tag, so the model has left something open
                emit("".join(reversed(closers)))
                return True
        comma = ""
        if not closers:
            return True


def _read_python_string(scanner: Scanner, emit: Emit) -> Reader[bool]:
    """Templates write one without escapes, so a quote closes it only where a value may end."""
    quote = yield from scanner.next()
    emit('"')
    while found := (yield from scanner.until((quote, "\\"), lambda text: emit(_escaped(text)))):
        scanner.position += 1
        if found == "\\":
            code = yield from scanner.next()
            emit(
                {"'": "'", "x": "\\u00"}.get(
                    code, f"\\{code}" if code in '"\\/bfnrtu' else _escaped(f"\\{code}")
                )
            )
            continue
        spaces = yield from scanner.run()
        if (yield from scanner.peek()) in ",:)]}":
            emit('"')
            return True
        emit(_escaped(quote + spaces))
    return False


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
