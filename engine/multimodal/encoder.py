"""Runs the vision tower in the background, a tile at a time."""

import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from radixserve.engine.multimodal.tower import VisionTower
from radixserve.engine.types.data import ImageData
from radixserve.engine.types.faults import catch_fault

if TYPE_CHECKING:  # it needs Pillow, which the engine runs without
    from radixserve.engine.multimodal.reader import ImageReader


class Encoding:
    """One image on its way to embeddings. The work goes on only while somebody holds this object."""

    def __init__(self, image: ImageData) -> None:
        self.image = image
        self.embeddings: Tensor | None = None
        self.failure: str | None = None
        self.tiles: list[Tensor] = []
        self.tile_embeddings: dict[int, Tensor] = {}


class ImageEncoder:
    """Call `encode` from the engine's thread. Workers hold encodings weakly, so dropping one cancels it."""

    def __init__(self, reader: "ImageReader", tower: VisionTower) -> None:
        self.placeholder_id = reader.placeholder_id
        self.tower = tower
        self.encodings: weakref.WeakValueDictionary[tuple[int, int], Encoding] = weakref.WeakValueDictionary()
        self._reader = reader
        self._workers = ThreadPoolExecutor(_count_workers(tower.device), "radixserve-images")

    def encode(self, image: ImageData, salt: int) -> Encoding:
        """Requests that need one picture at the same time share its encoding."""
        encoding = self.encodings.get((salt, image.digest))
        if encoding is None or encoding.failure:
            encoding = self.encodings[salt, image.digest] = Encoding(image)
            self._submit(self._split, weakref.ref(encoding))
        elif encoding.image is not image:
            image.tiles = None
        return encoding

    def _submit(self, task: Callable[..., None], reference: weakref.ref[Encoding], *arguments: int) -> None:
        def run() -> None:
            fault = catch_fault("Encoding an image", lambda: task(reference, *arguments))
            if fault and (encoding := reference()):
                encoding.failure = f"encoding an image failed: {fault.reason}"

        self._workers.submit(run)

    def _split(self, reference: weakref.ref[Encoding]) -> None:
        if encoding := reference():
            encoding.tiles = list(self._reader.take_tiles(encoding.image))
            for index in range(len(encoding.tiles)):
                self._submit(self._embed, reference, index, len(encoding.tiles))

    def _embed(self, reference: weakref.ref[Encoding], index: int, num_tiles: int) -> None:
        if not (encoding := reference()) or encoding.failure:
            return
        tile = encoding.tiles[index]
        del encoding  # or two busy workers would keep a cancelled image alive for each other
        embeddings = self.tower.embed(tile)
        if not (encoding := reference()):
            return
        finished = encoding.tile_embeddings
        finished[index] = embeddings
        if len(finished) == num_tiles:
            embeddings = torch.cat([finished[each] for each in range(num_tiles)])
            if len(embeddings) != (expected := encoding.image.token_ids.count(self.placeholder_id)):
                raise ValueError(f"the tower gave {len(embeddings)} embeddings for {expected} placeholders")
            encoding.tiles, encoding.tile_embeddings, encoding.embeddings = [], {}, embeddings


def _count_workers(device: torch.device) -> int:
    """On CPU the engine keeps torch to one thread, so tiles side by side are what fills the cores."""
    if device.type != "cpu":
        return 1
    from radixserve.kernels.cpu.cores import usable_cores

    return usable_cores()
