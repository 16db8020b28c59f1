"""Decodes a client's JSON, within limits.

The decoder holds the GIL for as long as it runs, and so stops every stream. The limits keep that short, and
are checked beforehand, a slice at a time: no JSON library limits the number of values.
"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from radixserve.engine.types.gc_pause import without_garbage_collection

JsonObject = dict[str, Any]

MAX_DEPTH = 256
MAX_VALUES = 2**21
MAX_CONTAINERS = 2**18
MAX_KEYS = 2**20
MAX_KEYS_IN_AN_OBJECT = 2**15  # a key of a large object costs several times as much

_SLICE_CHARACTERS = 2**15
_LONG_HOLD_SECONDS = 0.05
_BRACKET = re.compile(r"([][{}])")


@contextmanager
def holding_the_gil() -> Iterator[None]:
    """After a long hold, pause for a step to end, so that the next hold doesn't stall the same step.

    Garbage collection waits too, or a body of many arrays would set off a walk of the whole prefix cache.
    """
    started = time.thread_time()
    try:
        with without_garbage_collection():
            yield
    finally:
        if time.thread_time() - started > _LONG_HOLD_SECONDS:
            time.sleep(_LONG_HOLD_SECONDS)


def decode_json(text: str, shape: Any = Any) -> Any:
    """Raises ValueError, with the reason."""
    _check_limits(text)
    try:
        with holding_the_gil():
            return msgspec.json.decode(text, type=shape)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None


def _check_limits(text: str) -> None:
    num_commas = num_containers = num_keys = 0
    keys_by_depth = [0]  # of each container that is open
    for structure in _outside_strings(text):
        for run in _BRACKET.split(structure):
            if run in ("[", "{"):
                keys_by_depth.append(0)
                num_containers += 1
                if len(keys_by_depth) > 1 + MAX_DEPTH:
                    raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
            elif run in ("]", "}"):
                keys_by_depth.pop()
                if not keys_by_depth:
                    return  # malformed, and the decoder will say where
            else:
                keys_by_depth[-1] += run.count(":")
                if keys_by_depth[-1] > MAX_KEYS_IN_AN_OBJECT:
                    raise ValueError(f"one of its objects has more than {MAX_KEYS_IN_AN_OBJECT:,} keys")
        num_commas += structure.count(",")
        num_keys += structure.count(":")
        if num_commas >= MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES:,} values")
        if num_containers > MAX_CONTAINERS:
            raise ValueError(f"it has more than {MAX_CONTAINERS:,} arrays and objects")
        if num_keys > MAX_KEYS:
            raise ValueError(f"it has more than {MAX_KEYS:,} keys")


def _outside_strings(text: str) -> Iterator[str]:
    is_in_string = False
    open_escape = ""
    for start in range(0, len(text), _SLICE_CHARACTERS):
        piece = open_escape + text[start : start + _SLICE_CHARACTERS]
        piece = piece.replace("\\\\", "").replace('\\"', "")
        open_escape = "\\" if piece.endswith("\\") else ""
        runs = piece.split('"')
        yield "".join(runs[is_in_string::2])
        is_in_string ^= len(runs) % 2 == 0
