"""Splits a leading <think> block from the answer, as the text streams."""

from typing import Literal

from radixserve.handler.api.parsers.tags import END_THINK, THINK, split_before_partial_tag


class ReasoningParser:
    """The result doesn't depend on how the text is cut into pieces."""

    def __init__(self, *, opened_by_prompt: bool) -> None:
        self._part: Literal["undecided", "reasoning", "answer"] = (
            "reasoning" if opened_by_prompt else "undecided"
        )
        self._follows_tag = opened_by_prompt
        self._held = ""

    def feed(self, text: str, *, is_last: bool) -> tuple[str, str]:
        """The reasoning and the answer that `text` adds."""
        text, self._held = self._held + text, ""
        reasoning = ""
        if self._part == "undecided":
            opening = text.lstrip()
            if opening.startswith(THINK):
                text, self._part, self._follows_tag = opening.removeprefix(THINK), "reasoning", True
            elif THINK.startswith(opening) and not is_last:
                self._held = text
                return "", ""
            else:
                self._part = "answer"
        if self._part == "reasoning":
            reasoning, end_tag, text = self._skip_space_after_tag(text).partition(END_THINK)
            if end_tag:
                self._part, self._follows_tag = "answer", True
            elif not is_last:
                reasoning, self._held = split_before_partial_tag(reasoning, END_THINK)
        return reasoning, self._skip_space_after_tag(text)

    def _skip_space_after_tag(self, text: str) -> str:
        if self._follows_tag:
            text = text.lstrip()
            self._follows_tag = not text
        return text
