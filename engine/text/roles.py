"""Catches a mistyped role, which most chat templates print or drop without a word."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from radixserve.engine.types.data import Data, TextData
from radixserve.engine.types.errors import RequestError

_USUAL_ROLES = ("system", "user", "assistant", "tool")


def check_roles(messages: Sequence[Mapping[str, Any]], template: str, prompt: Sequence[Data]) -> None:
    """Another role passes if the template names it, or prints it and it is no near miss of a usual one."""
    for index, message in enumerate(messages):
        role = message.get("role")
        if not isinstance(role, str):
            raise RequestError(f"messages[{index}].role", "is required")
        if role in _USUAL_ROLES or f"'{role}'" in template or f'"{role}"' in template:
            continue
        word = role.strip().lower()
        if word.isalpha() and (meant := difflib.get_close_matches(word, _USUAL_ROLES, n=1, cutoff=0.75)):
            raise RequestError(f"messages[{index}].role", f"{role!r} is unknown: did you mean {meant[0]!r}?")
        if not (word and any(word in piece.text.lower() for piece in prompt if isinstance(piece, TextData))):
            raise RequestError(f"messages[{index}].role", f"the chat template doesn't know {role[:40]!r}")
