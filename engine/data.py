"""The pieces that a prompt is made of."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class TextData:
    """Text, which has no length until it is tokenized."""

    text: str
    add_special_tokens: bool = True  # false for text from a chat template, which brings its own BOS


@dataclass(frozen=True)
class TokenData:
    token_ids: Sequence[int]

    def __len__(self) -> int:
        return len(self.token_ids)


Data = TextData | TokenData


def split_data(data: Sequence[Data], position: int) -> tuple[list[TokenData], list[TokenData]]:
    """Cut a tokenized prompt into its first `position` tokens and the rest, keeping their order."""
    left: list[TokenData] = []
    right: list[TokenData] = []
    start = 0
    for piece in data:
        if isinstance(piece, TextData):
            raise ValueError("text has no length: tokenize it before splitting")
        cut = position - start
        if cut >= len(piece):
            left.append(piece)
        elif cut <= 0:
            right.append(piece)
        else:
            left.append(TokenData(piece.token_ids[:cut]))
            right.append(TokenData(piece.token_ids[cut:]))
        start += len(piece)
    if not 0 <= position <= start:
        raise ValueError(f"position must be from 0 to {start}, not {position}")
    return left, right
