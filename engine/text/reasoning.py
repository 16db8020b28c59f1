"""Splits a leading block of reasoning from the answer, as the text streams."""

from typing import Literal


class ReasoningParser:
    """The result doesn't depend on how the text is cut into pieces."""

    def __init__(self, opening_tag: str, closing_tag: str) -> None:
        """The opening tag is empty if the prompt has opened the block."""
        self._opening_tag, self.closing_tag = bare_tag(opening_tag), bare_tag(closing_tag)
        self._part: Literal["undecided", "reasoning", "answer"] = "undecided" if opening_tag else "reasoning"
        self.has_block = self._follows_tag = not opening_tag
        self._held = ""

    @property
    def undecided(self) -> str:
        """The text so far, while it may yet turn out to open a block."""
        return self._held if self._part == "undecided" else ""

    def feed(self, text: str, *, is_last: bool) -> tuple[str, str]:
        """The reasoning and the answer that `text` adds."""
        text, self._held = self._held + text, ""
        reasoning = ""
        if self._part == "undecided":
            opening = text.lstrip()
            if opening.startswith(self._opening_tag):
                text, self._part, self._follows_tag = (
                    opening.removeprefix(self._opening_tag),
                    "reasoning",
                    True,
                )
                self.has_block = True
            elif self._opening_tag.startswith(opening) and not is_last:
                self._held = text
                return "", ""
            else:
                self._part = "answer"
        if self._part == "reasoning":
            reasoning, end_tag, text = self._skip_space_after_tag(text).partition(self.closing_tag)
            if end_tag:
                self._part, self._follows_tag = "answer", True
            elif not is_last:
                reasoning, self._held = split_before_partial_tag(reasoning, self.closing_tag)
        return reasoning, self._skip_space_after_tag(text)

    def _skip_space_after_tag(self, text: str) -> str:
        if self._follows_tag:
            text = text.lstrip()
            self._follows_tag = not text
        return text


def bare_tag(tag: str) -> str:
    """Without the spaces that a template puts around it."""
    return tag.strip() or tag


def split_before_partial_tag(text: str, tag: str) -> tuple[str, str]:
    """Cut off the end of `text` if more text could turn it into `tag`."""
    starts = range(max(0, len(text) - len(tag)), len(text))
    start = next((start for start in starts if tag.startswith(text[start:])), len(text))
    return text[:start], text[start:]
