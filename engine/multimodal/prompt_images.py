"""The images of one choice's prompt, as the cache, the scheduler and the forward pass see them."""

from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor

from radixserve.engine.multimodal.encoder import Encoding, ImageEncoder
from radixserve.engine.scheduler.token_layout import TokenLayout
from radixserve.engine.types.data import ImageData

_ABOVE_TOKEN_IDS = 1 << 256


class PromptImages:
    """Keeps embeddings for as long as its choice lives, so that a preemption never repeats the encoder."""

    def __init__(self, images: Mapping[int, ImageData], encoder: ImageEncoder, salt: int) -> None:
        self._images = images  # by the position of their first token
        self._encoder = encoder
        self._salt = salt
        self._encodings: dict[int, Encoding] = {}

    @property
    def failure(self) -> str | None:
        return next((each.failure for each in self._encodings.values() if each.failure), None)

    def request(self, num_cached: int) -> bool:
        """Start encoding the images that reach past the cached tokens, and say whether all are done."""
        is_done = True
        for position, image in self._images.items():
            if position + len(image) <= num_cached:
                image.tiles = None
                continue
            if position not in self._encodings:
                self._encodings[position] = self._encoder.encode(image, self._salt)
            is_done &= self._encodings[position].embeddings is not None
        return is_done

    def embeddings(self, start: int, stop: int) -> Iterator[tuple[list[int], Tensor]]:
        """For each image between two positions: where its placeholders are, and what replaces them."""
        placeholder_id = self._encoder.placeholder_id
        for position, image, first, last in _overlaps(self._images, start, stop):
            places = [position + i for i in range(first, last) if image.token_ids[i] == placeholder_id]
            num_earlier = image.token_ids[:first].count(placeholder_id)
            embeddings = self._encodings[position].embeddings
            assert embeddings is not None
            if places:
                yield places, embeddings[num_earlier : num_earlier + len(places)]


def lay_out(images: Mapping[int, ImageData], length: int, bidirectional_id: int | None) -> TokenLayout | None:
    """Of a prompt of this length. Tokens of `bidirectional_id` see the others of their image."""
    bounds: list[int] = []
    rope_positions = np.repeat(np.arange(length, dtype=np.int32)[:, None], 3, 1)
    for position, image in images.items():
        if bidirectional_id is not None:
            first = position + image.token_ids.index(bidirectional_id)
            bounds += [first, first + image.token_ids.count(bidirectional_id)]
        if image.num_columns:  # the text after it goes on from its longer side
            rows, columns = np.divmod(np.arange(len(image), dtype=np.int32), image.num_columns)
            stop, grid = position + len(image), np.stack([0 * rows, rows, columns], 1)
            rope_positions[position:stop] = rope_positions[position] + grid
            rope_positions[stop:] -= len(image) - 1 - grid.max()
    has_grids = any(image.num_columns for image in images.values())
    return TokenLayout(rope_positions if has_grids else None, tuple(bounds)) if has_grids or bounds else None


def mark_images(keys: list[int], start: int, images: Mapping[int, ImageData]) -> None:
    """Put digests in place of the images' tokens, in the cache keys from position `start` on."""
    for position, image, first, last in _overlaps(images, start, start + len(keys)):
        offset = position - start
        keys[offset + first : offset + last] = [_ABOVE_TOKEN_IDS | image.digest] * (last - first)


def _overlaps(
    images: Mapping[int, ImageData], start: int, stop: int
) -> Iterator[tuple[int, ImageData, int, int]]:
    """The images between two positions, each with the range of its own tokens that lies there."""
    for position, image in images.items():
        first, last = max(0, start - position), min(len(image), stop - position)
        if first < last:
            yield position, image, first, last
