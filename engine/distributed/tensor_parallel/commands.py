"""Rank 0's commands to the others, as one array of integers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

STOP = "stop"
# But for the first, each is a method of `Follower`.
_NAMES = (
    *(STOP, "allocate", "forward", "replay", "copy_pages", "write_block_tables", "move_tokens"),
    *("replay_drafts", "send_pages", "receive_pages", "install_adapter"),
)

Command = Sequence[Any]  # a name, then its arguments: integers, and lists or tables of them


def encode(commands: Sequence[Command]) -> NDArray[np.int32]:
    parts: list[Any] = []
    for name, *arguments in commands:
        parts.append([_NAMES.index(name), len(arguments)])
        for array in (np.asarray(each, np.int32) for each in arguments):
            parts += [[array.ndim, *array.shape], array.ravel()]
    return np.concatenate(parts, dtype=np.int32)


def decode(words: NDArray[np.int32]) -> Iterator[Command]:
    def take(count: int) -> NDArray[np.int32]:
        nonlocal words
        taken, words = words[:count], words[count:]
        return taken

    while len(words):
        name, num_arguments = take(2)
        shapes = (take(int(take(1)[0])) for _ in range(num_arguments))
        yield _NAMES[name], *(take(int(shape.prod())).reshape(shape).tolist() for shape in shapes)
