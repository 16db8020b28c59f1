"""A request's stop strings, made ready once for all its choices."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence

from radixserve.engine.text.reasoning import bare_tag

# A special token that the reply hides stands in its text as a surrogate, which no decoded text holds.
_FIRST_MARK, _NUM_MARKS = 0xD800, 0x800
_MARK = re.compile(r"[\ud800-\udfff]")


def without_marks(text: str) -> str:
    return _MARK.sub("", text)


class _Phrases:
    def __init__(self, phrases: Iterable[str]) -> None:
        self._sorted = sorted(phrases)

    def matches(self, text: str, first: int, num_searched: int) -> Iterator[tuple[int, int]]:
        """The end and the start of each that starts at `first` or later, and ends past what was searched."""
        for phrase in self._sorted:
            if (start := text.find(phrase, max(first, num_searched - len(phrase) + 1))) >= 0:
                yield start + len(phrase), start

    def partial_start(self, text: str, first: int) -> int:
        """Where the longest end of `text` starts that more text could turn into one."""
        for start in range(first, len(text)) if self._sorted else ():
            place = bisect_left(self._sorted, tail := text[start:])
            if place < len(self._sorted) and self._sorted[place].startswith(tail):
                return start
        return len(text)


class StopStrings:
    """Stops are for the answer. Only one that holds a special token or the closing tag ends reasoning too."""

    def __init__(
        self,
        stops: Sequence[str] = (),
        special_ids: Mapping[str, int] | None = None,
        reasoning_tags: tuple[str, str] | None = None,
        are_included: bool = False,
    ) -> None:
        self.are_included = are_included  # in the text that they end
        self._num_stops = len(stops)
        self.reasoning_tags = reasoning_tags if stops else None
        self.marks: dict[int, str] = {}  # by the id of each special token that a stop holds
        joined = "\0".join(stops)
        named = {text: token_id for text, token_id in (special_ids or {}).items() if text in joined}
        marked = list(stops)
        for text in sorted(named, key=len, reverse=True):
            mark = self.marks[named[text]] = chr(_FIRST_MARK + len(self.marks) % _NUM_MARKS)
            marked = [stop.replace(text, mark) for stop in marked]
        self.unmarked = dict(zip(marked, stops, strict=True))
        anywhere = set()
        for stop, with_marks in zip(stops, marked, strict=True):
            if stop != with_marks or (reasoning_tags and bare_tag(reasoning_tags[1]) in stop):
                anywhere |= {stop, with_marks}  # a model can also spell a special token in plain ones
        self.anywhere, self.in_answer = _Phrases(anywhere), _Phrases(set(stops) - anywhere)

    def __bool__(self) -> bool:
        return self._num_stops > 0
