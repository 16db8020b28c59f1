"""Turns image files into pieces of a prompt, with transformers' processor."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from PIL import Image
from torch import Tensor

from radixserve.engine.models.families.vision import VISION_ARCHITECTURES
from radixserve.engine.multimodal.processors import load_processor
from radixserve.engine.text.image_files import decode_image
from radixserve.engine.types.data import ImageData, ImageFile
from radixserve.engine.types.errors import ContextLengthError, RequestError, StartupError

MAX_IMAGES = 32
_MAX_REMEMBERED_FILES = 1024
# Tiles are far larger than their files. Beyond this, those of a queued request are made again on its turn.
_MAX_HELD_TILE_BYTES = 2**29


class ImageReader:
    """Safe to use from several threads. With `remembers`, a file seen before is not even decoded."""

    def __init__(self, folder: Path, config: Any, context_length: int, remembers: bool) -> None:
        self._architecture = VISION_ARCHITECTURES[config.model_type]
        try:
            self._processor = load_processor(folder, config, self._architecture)
        except Exception as error:
            raise StartupError(f"can't load the image processor from {folder}: {error}") from error
        self.placeholder: str = self._processor.image_token
        self.margin = self._architecture.margin
        self.placeholder_id: int = config.image_token_id
        self.chat_template = self._processor.chat_template
        self._settings = self._processor.image_processor.to_json_string()
        self._context_length = context_length
        self._capacity = _MAX_REMEMBERED_FILES if remembers else 0
        self._lock = threading.Lock()
        self._known: OrderedDict[tuple[int, str, bytes], ImageData] = OrderedDict()
        self._held_tiles: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def read(self, files: Sequence[ImageFile], salt: int) -> list[ImageData]:
        """The images of one prompt."""
        if len(files) > MAX_IMAGES:
            raise RequestError("messages", f"hold {len(files)} images, but at most {MAX_IMAGES} are allowed")
        images = []
        for file in files:
            images.append(self._read_one(file, salt))
            if sum(map(len, images)) > self._context_length:
                problem = f"their images overflow the context of {self._context_length} tokens"
                advice = 'send fewer, or detail "low"'
                raise ContextLengthError.of("messages", f"{problem}: {advice}", self._context_length)
        return images

    def take_tiles(self, image: ImageData) -> Tensor:
        """The vision tower's input, a tile in each row, which the image then lets go of."""
        tiles, image.tiles = image.tiles, None
        if tiles is None:
            _, tiles = self._preprocess(decode_image(image.file.content), self._options(image.file))
        return tiles

    def _read_one(self, file: ImageFile, salt: int) -> ImageData:
        # Salted like the prefix cache, or a quick reply would tell that another tenant has sent this file.
        key = (salt, file.detail, hashlib.sha256(file.content).digest())
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
                return replace(self._known[key], file=file)
        picture, options = decode_image(file.content), self._options(file)
        token_ids, tiles = self._preprocess(picture, options)
        digest = hashlib.sha256(f"{self._settings} {options} {picture.size}".encode())
        digest.update(picture.tobytes())
        image = ImageData(file, token_ids, int.from_bytes(digest.digest()))
        if self._architecture.takes == "patches":
            image.num_columns = tiles.shape[2] // self._processor.image_processor.merge_size
        with self._lock:
            self._known[key] = replace(image, file=ImageFile(b""))
            if len(self._known) > self._capacity:
                self._known.popitem(last=False)
            if tiles.nbytes + sum(held.nbytes for held in self._held_tiles.values()) <= _MAX_HELD_TILE_BYTES:
                image.tiles = self._held_tiles[id(tiles)] = tiles
        return image

    def _options(self, file: ImageFile) -> Mapping[str, Any]:
        return self._architecture.low_detail_options if file.detail == "low" else {}

    def _preprocess(self, picture: Image.Image, options: Mapping[str, Any]) -> tuple[Sequence[int], Tensor]:
        try:
            inputs = self._processor(
                text=self.placeholder,
                images=[picture],
                add_special_tokens=False,
                return_tensors="pt",
                **options,
            )
        except ValueError as error:
            raise RequestError(
                "messages", f"the model's image processor refused an image: {error}"
            ) from error
        token_ids = inputs["input_ids"][0].tolist()
        margin = len(self._processor.tokenizer.encode(self.margin, add_special_tokens=False))
        return tuple(token_ids[margin : len(token_ids) - margin]), inputs["pixel_values"].flatten(0, -4)
