"""Takes the text of a custom tool's input out of the JSON in which the model gives it."""

import json
import re

CUSTOM_INPUT = "input"

_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
_LONGEST_OPENING = 64
# The first half of a surrogate pair waits for what follows it.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}(?:\\u[dD][c-fC-F][0-9a-fA-F]{2}|(?=[^\\]|\\[^u])))*"
)


class CustomInput:
    """Arguments of any other shape, which only a call without a grammar has, are passed on as they are."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_open = self._is_other = False

    def feed(self, arguments: str) -> str:
        self._unread += arguments
        if not (self._is_open or self._is_other):
            if opening := _OPENING.match(self._unread, 0, _LONGEST_OPENING):
                self._unread, self._is_open = self._unread[opening.end() :], True
            else:
                self._is_other = len(self._unread) >= _LONGEST_OPENING or "}" in self._unread
        if self._is_other:
            text, self._unread = self._unread, ""
            return text
        found = self._is_open and _WHOLE_CHARACTERS.match(self._unread)
        if not found:
            return ""
        self._unread = self._unread[found.end() :]
        text = json.loads(f'"{found[0]}"', strict=False)
        return str(text).encode(errors="replace").decode()
