"""Incremental detokenizing, with stop strings."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Turns a reply's bytes into text that is safe to send: whole characters, and no part of a stop."""

    def __init__(self, stops: Sequence[str] = (), prompt_tail: bytes = b"") -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(prompt_tail)  # keeps only a character that the prompt left unfinished
        self._held = ""
        self._has_bytes = False
        self.num_released = 0  # characters
        self.stopped = False

    @property
    def num_decoded(self) -> int:
        return self.num_released + len(self._held)

    def push(self, data: bytes, may_stop: bool = True) -> str:
        """Add bytes, and return the text that they release. At a stop, `stopped` is set."""
        self._has_bytes |= bool(data)
        num_searched = len(self._held)
        text = self._held + self._decoder.decode(data)
        end = len(text)
        if self._stops:
            matches = [
                (start + len(stop), start)
                for stop in self._stops
                if (start := text.find(stop, max(0, num_searched - len(stop) + 1))) >= 0
            ]
            self.stopped = may_stop and bool(matches)
            end = min(matches)[1] if self.stopped else self._possible_stop_start(text)
        self._held = "" if self.stopped else text[end:]
        self.num_released += end
        return text[:end]

    def flush(self) -> str:
        """The text still held back when the reply ends."""
        if self.stopped or not self._has_bytes:  # what the prompt left unfinished is no part of the reply
            return ""
        return self._held + self._decoder.decode(b"", final=True)

    def _possible_stop_start(self, text: str) -> int:
        for start in range(len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)
