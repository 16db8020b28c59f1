"""The pieces that a prompt is made of."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor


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


@dataclass(frozen=True)
class TextPair:
    """A query and a document, which a reranker reads together."""

    first: str
    second: str


@dataclass(frozen=True, eq=False)
class AudioData:
    """One window of a recording."""

    features: "NDArray[np.float32]"  # log-mel, [frames, bins]


@dataclass(frozen=True)
class ImageFile:
    """A JPEG, PNG, WebP or GIF file, which has no length until it is read."""

    content: bytes = field(repr=False)
    detail: Literal["auto", "low", "high"] = "auto"


@dataclass(eq=False)
class ImageData:
    """An image that has been read. `ImageEncoder` gives the embeddings of its placeholders."""

    file: ImageFile
    token_ids: Sequence[int]  # placeholders, and the tokens that the model wants around them
    digest: int  # of its pixels, its shape and the preprocessing settings
    tiles: "Tensor | None" = None  # the preprocessed pixels, if they are at hand
    num_columns: int = 0  # of the grid that its tokens form, if RoPE turns them by their rows and columns

    def __len__(self) -> int:
        return len(self.token_ids)


SizedData = TokenData | ImageData
Data = TextData | ImageFile | SizedData
Prompt = Sequence[Data | TextPair | AudioData]


def split_data(data: Sequence[Data], position: int) -> tuple[list[SizedData], list[SizedData]]:
    """Cut a tokenized prompt into its first `position` tokens and the rest, keeping their order."""
    left: list[SizedData] = []
    right: list[SizedData] = []
    start = 0
    for piece in data:
        if isinstance(piece, TextData | ImageFile):
            raise ValueError("text and image files have no length: tokenize them before splitting")
        cut = position - start
        if cut >= len(piece):
            left.append(piece)
        elif cut <= 0:
            right.append(piece)
        elif isinstance(piece, ImageData):
            raise ValueError(f"position {position} is inside an image")
        else:
            left.append(TokenData(piece.token_ids[:cut]))
            right.append(TokenData(piece.token_ids[cut:]))
        start += len(piece)
    if not 0 <= position <= start:
        raise ValueError(f"position must be from 0 to {start}, not {position}")
    return left, right
