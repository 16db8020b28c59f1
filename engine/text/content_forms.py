"""Whether a vision model's chat template takes each role's content as a string, as parts, or as either."""

from collections.abc import Callable, Sequence
from typing import Any

from radixserve.engine.text.message_parts import Message, with_parts, with_string
from radixserve.engine.types.errors import RequestError

_USER = {"role": "user", "content": "Hello"}
_CALL_ID = "a12345678"  # Mistral's templates want nine characters
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": "look", "arguments": {}}}
# The messages before and after one of each role, in the shortest chat that has it.
_SURROUNDINGS: dict[str, tuple[list[Message], list[Message]]] = {
    "system": ([], [_USER]),
    "developer": ([], [_USER]),
    "assistant": ([_USER], [_USER]),
    "tool": ([_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], []),
}


class ContentForms:
    """A template may fail on the wrong form, drop it without a word, or print a list as Python would."""

    def __init__(self, render: Callable[[Sequence[Message]], str]) -> None:
        self._render = render
        self._of_user = self._probe("user", [], [])
        self._by_role: dict[str, tuple[bool, bool]] = {}
        for role, sides in _SURROUNDINGS.items():
            forms = self._probe(role, *([self.fit(each, "") for each in side] for side in sides))
            self._by_role[role] = forms if any(forms) else self._of_user

    def fit(self, message: Message, placeholder: str) -> Message:
        """Its content changes form only if the template needs that."""
        takes_string, takes_parts = self._by_role.get(str(message.get("role")), self._of_user)
        if not takes_parts:
            return with_string(message, placeholder)
        return message if takes_string else with_parts(message)

    def _probe(self, role: str, before: list[Message], after: list[Message]) -> tuple[bool, bool]:
        def shows(content: Any) -> bool:
            try:
                text = self._render(
                    [*before, {"role": role, "content": content, "tool_call_id": _CALL_ID}, *after]
                )
            except RequestError:
                return False
            return "probe" in text and "'probe'" not in text

        return shows("probe"), shows([{"type": "text", "text": "probe"}])
