"""Reads a text that arrives in pieces as if it were whole.

A reader is a generator, which yields when it can't decide without more text. So no result depends on how
the text is cut.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

Result = TypeVar("Result")
Reader = Generator[None, None, Result]
Emit = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"<[^<>\s]*>|\w+|\S")


class Scanner:
    def __init__(self) -> None:
        self.position = 0  # in the whole text; it may be set back as far as the last `commit`
        self.ran_out = False  # set when the text has ended in what might have matched
        self._text = ""
        self._offset = self._committed = 0
        self._is_last = False

    def feed(self, text: str, is_last: bool) -> None:
        self._text = self._text[self._committed - self._offset :] + text
        self._offset, self._is_last = self._committed, is_last

    def commit(self) -> None:
        self._committed = self.position

    def drop_cut_tag(self) -> None:
        """If the text has run out, all that is left of it is a part of a tag."""
        if self.ran_out:
            self.position = self._offset + len(self._text)

    def since(self, start: int) -> str:
        return self._text[start - self._offset : self._index]

    def peek(self) -> Reader[str]:
        """The next character, or "" at the end."""
        while self._index == len(self._text) and not self._is_last:
            yield
        return self._text[self._index : self._index + 1]

    def next(self) -> Reader[str]:
        character = yield from self.peek()
        self.position += len(character)
        return character

    def exact(self, *texts: str) -> Reader[str]:
        """Take the first of them that comes next, if one does."""
        for text in texts:
            while not self._is_last and len(ahead := self._ahead(len(text))) < len(text):
                if not text.startswith(ahead):
                    break
                yield
            if self._ahead(len(text)) == text:
                self.position += len(text)
                return text
            self.ran_out |= text.startswith(self._ahead(len(text)))
        return ""

    def take(self, text: str) -> Reader[bool]:
        """Take `text` if it comes next, with any spaces before and between its words, but none after."""
        start = self.position
        for word in _WORD.findall(text):
            yield from self.run()
            if not (yield from self.exact(word)):
                self.position = start
                return False
        return True

    def run(self, pattern: re.Pattern[str] = _SPACE) -> Reader[str]:
        """Take all that a repeated class of characters matches."""
        start = self.position
        while True:
            found = pattern.match(self._text, self._index)
            self.position += len(found[0]) if found else 0
            if self._index < len(self._text) or self._is_last:
                return self.since(start)
            yield

    def until(self, markers: tuple[str, ...], emit: Emit, commits: bool = True) -> Reader[str]:
        """Hand over the text before the first marker, and return that without taking it. "" at the end."""
        pattern, beginnings, longest = _search_for(markers)
        while True:
            text, index = self._text, self._index
            found = pattern.search(text, index)
            stop = found.start() if found else len(text)
            unsure = range(max(index, len(text) - longest), min(stop + 1, len(text)))
            held = None if self._is_last else next((i for i in unsure if text[i:] in beginnings), None)
            if piece := text[index : stop if held is None else held]:
                self.position += len(piece)
                emit(piece)
            if commits:
                self.commit()
            if held is None and (found or self._is_last):
                return found[0] if found else ""
            yield

    @property
    def _index(self) -> int:
        return self.position - self._offset

    def _ahead(self, length: int) -> str:
        return self._text[self._index : self._index + length]


@lru_cache(maxsize=256)
def _search_for(markers: tuple[str, ...]) -> tuple[re.Pattern[str], set[str], int]:
    longest_first = sorted(markers, key=len, reverse=True)
    beginnings = {marker[:length] for marker in markers for length in range(1, len(marker))}
    return (
        re.compile("|".join(map(re.escape, longest_first)) or "(?!)"),
        beginnings,
        max(map(len, ("", *markers))),
    )
