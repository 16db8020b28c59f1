"""Incremental detokenizing, with stop strings."""

import codecs

from radixserve.engine.text.reasoning import ReasoningParser
from radixserve.engine.text.stop_strings import StopStrings, without_marks

_NO_STOPS = StopStrings()


class TextStream:
    """Turns a reply's bytes into text that is safe to send: whole characters, and no part of a stop."""

    def __init__(self, stops: StopStrings = _NO_STOPS, prompt_tail: bytes = b"") -> None:
        self._stops = stops
        self._reasoning = ReasoningParser(*stops.reasoning_tags) if stops.reasoning_tags else None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(prompt_tail)  # keeps only a character that the prompt left unfinished
        self._held = ""
        self._has_bytes = False
        self._num_answered = 0  # characters, as is the next
        self.num_released = 0
        self.stop_string: str | None = None  # once one is found
        self.num_cut_bytes = 0  # of the stop, and of what came with it

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def num_decoded(self) -> int:
        return self.num_released + len(self._visible(self._held))

    def push(self, data: bytes, may_stop: bool = True, mark: str = "") -> str:
        """Add a token's bytes, or its mark if it is hidden, and return the text that this releases."""
        self._has_bytes |= bool(data)
        added = self._decoder.decode(data)
        text, num_searched = self._held + added + mark, len(self._held)
        end = self._safe_length(text, num_searched, added, may_stop) if self._stops else len(text)
        self._held = "" if self.stopped else text[end:]
        released = self._visible(text[:end])
        self.num_released += len(released)
        return released

    def flush(self) -> str:
        """The text still held back when the reply ends."""
        if self.stopped or not self._has_bytes:  # what the prompt left unfinished is no part of the reply
            return ""
        return self._visible(self._held) + self._decoder.decode(b"", final=True)

    def _safe_length(self, text: str, num_searched: int, added: str, may_stop: bool) -> int:
        answer, may_open_reasoning = added, False
        if self._reasoning:
            _, answer = self._reasoning.feed(added, is_last=False)
            undecided = self._reasoning.undecided
            # Spaces may precede the opening tag, but a stop at a line break shouldn't wait to see.
            answer, may_open_reasoning = added if undecided.isspace() else answer, bool(undecided.strip())
        self._num_answered += len(answer)
        answer_start = max(0, len(text) - self._num_answered)
        matches = [
            *self._stops.anywhere.matches(text, 0, num_searched),
            *self._stops.in_answer.matches(text, answer_start, len(text) - len(answer)),
        ]
        if matches and may_stop:
            end, start = min(matches)
            self.stop_string = self._stops.unmarked.get(text[start:end], text[start:end])
            cut = end if self._stops.are_included else start
            self.num_cut_bytes = len(self._visible(text[cut:]).encode()) + len(self._decoder.getstate()[0])
            return cut
        if may_open_reasoning:
            return 0
        return min(
            self._stops.anywhere.partial_start(text, 0),
            self._stops.in_answer.partial_start(text, answer_start),
        )

    def _visible(self, text: str) -> str:
        return without_marks(text) if self._stops.marks else text
