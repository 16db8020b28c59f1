"""Finds tool calls in a reply, as the text streams.

A call is a JSON object with a `name`, and `arguments` or `parameters`. Hermes and Qwen put it between
<tool_call> tags, anywhere. Llama 3, and our own grammar, start the reply with it.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

import msgspec

from radixserve.engine.text.reasoning import split_before_partial_tag
from radixserve.handler.api.parsers.tags import END_TOOL_CALL, PYTHON_TAG, TOOL_CALL

_BEFORE_CALL = re.compile(rf"(?:{TOOL_CALL}|{re.escape(PYTHON_TAG)}|[\s\[])*")
_AFTER_CALL = re.compile(rf"(?:{END_TOOL_CALL}|[\s\],;])*")
_UP_TO_ARGUMENTS = re.compile(
    r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass
class CallDelta:
    index: int
    name: str | None  # given in a call's first delta only
    arguments: str = ""


class _Nesting:
    """How deep inside JSON brackets the text is."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = False
        self._escaped = False

    def advance(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped = character == "\\"
            self._in_string = character != '"'
        elif character == '"':
            self._in_string = True
        else:
            self.depth += (character in "{[") - (character in "}]")


class ToolCallParser:
    """What turns out not to call one of `names` stays content. How the text is cut makes no difference.

    Each state consumes what it can of the unread text, and returns the next state, or None to wait.
    """

    def __init__(self, names: Collection[str]) -> None:
        self.num_calls = 0
        self._names = names
        self._state: Callable[[], object] = self._read_opening
        self._unread = ""
        self._is_last = False
        self._opening = ""  # the tags and spaces before an object that may be a call
        self._candidate = ""  # that object, so far
        self._nesting = _Nesting()
        self._content = ""
        self._deltas: list[CallDelta] = []

    @property
    def is_inside_arguments(self) -> bool:
        return self._state == self._read_arguments

    def feed(self, text: str, *, is_last: bool) -> tuple[str, list[CallDelta]]:
        """The content and the pieces of calls that `text` adds."""
        self._unread += text
        self._is_last = is_last
        self._content, self._deltas = "", []
        while callable(next_state := self._state()):
            self._state = next_state
        return self._content, self._deltas

    def _read_content(self) -> object:
        before, tag, after = self._unread.partition(TOOL_CALL)
        self._unread = tag + after
        if not tag and not self._is_last:
            before, self._unread = split_before_partial_tag(before, TOOL_CALL)
        self._content += before
        return self._read_opening if tag else None

    def _read_opening(self) -> object:
        opening, rest = _split(_BEFORE_CALL, self._unread)
        if not self._is_last and (TOOL_CALL.startswith(rest) or PYTHON_TAG.startswith(rest)):
            return None
        self._unread = rest
        if not rest.startswith("{"):
            self._content += opening
            return self._read_content
        self._opening, self._candidate, self._nesting = opening, "", _Nesting()
        return self._read_candidate

    def _read_candidate(self) -> object:
        while self._unread:
            self._candidate += self._take_until(lambda depth, character: depth == 0 or character == "{")
            header = self._nesting.depth == 2 and _UP_TO_ARGUMENTS.fullmatch(self._candidate)
            if header and self._start_call(_decode(header[1]), "{"):
                return self._read_arguments
            if self._nesting.depth == 0:
                return self._settle_candidate()
        return self._settle_candidate() if self._is_last else None

    def _settle_candidate(self) -> object:
        """Judge a whole object whose keys didn't come in the usual order."""
        call = _decode(self._candidate)
        if isinstance(call, dict):
            no_arguments: object = {} if call.keys() <= {"name", "type"} else None
            arguments = call.get("arguments", call.get("parameters", no_arguments))
            spelled = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            if isinstance(arguments, dict | str) and self._start_call(call.get("name"), spelled):
                return self._read_closing
        self._content += self._opening + self._candidate
        return self._read_content

    def _read_arguments(self) -> object:
        if arguments := self._take_until(lambda depth, _: depth == 1):
            if not self._deltas:
                self._deltas.append(CallDelta(self.num_calls - 1, None))
            self._deltas[-1].arguments += arguments
        return self._read_rest_of_call if self._nesting.depth == 1 else None

    def _read_rest_of_call(self) -> object:
        self._take_until(lambda depth, _: depth == 0)
        return self._read_closing if self._nesting.depth == 0 else None

    def _read_closing(self) -> object:
        _, self._unread = _split(_AFTER_CALL, self._unread)
        return None if END_TOOL_CALL.startswith(self._unread) else self._read_opening

    def _start_call(self, name: object, arguments: str) -> bool:
        if not isinstance(name, str) or name not in self._names:
            return False
        self._deltas.append(CallDelta(self.num_calls, name, arguments))
        self.num_calls += 1
        return True

    def _take_until(self, is_end: Callable[[int, str], bool]) -> str:
        """Consume JSON up to and including the character at which `is_end` holds, or all that there is."""
        length = 0
        for character in self._unread:
            length += 1
            self._nesting.advance(character)
            if is_end(self._nesting.depth, character):
                break
        taken, self._unread = self._unread[:length], self._unread[length:]
        return taken


def _split(pattern: re.Pattern[str], text: str) -> tuple[str, str]:
    length = match.end() if (match := pattern.match(text)) else 0
    return text[:length], text[length:]


def _decode(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None
