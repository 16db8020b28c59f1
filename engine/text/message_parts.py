"""Messages whose content is a list of text and image parts."""

import io
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from PIL import Image

from radixserve.engine.text.image_files import read_data_url, to_rgb
from radixserve.engine.types.data import ImageFile
from radixserve.engine.types.errors import RequestError

Message = Mapping[str, Any]


def take_images(messages: Sequence[Message]) -> tuple[list[Message], list[ImageFile]]:
    """Give each image part's content to a list, leaving {"type": "image"} in its place."""
    if not all(isinstance(each, Mapping) for each in messages):
        raise RequestError("messages", "each must be a mapping with a role and a content")
    files: list[ImageFile] = []

    def plain(part: Any) -> dict[str, str]:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                return {"type": "text", "text": text}
            case Image.Image():
                files.append(_image_file(part, None))
            case {"type": "image", "image": image}:
                files.append(_image_file(image, part.get("detail")))
            case {"type": "image_url", "image_url": str(url)}:
                files.append(_image_file(url, None))
            case {"type": "image_url", "image_url": {"url": str(url)} as image_url}:
                files.append(_image_file(url, image_url.get("detail")))
            case _:
                raise RequestError("messages", "each part of a content must be text or an image")
        return {"type": "image"}

    return [
        {**each, "content": [plain(part) for part in each["content"]]} if _has_parts(each) else each
        for each in messages
    ], files


def with_parts(message: Message) -> Message:
    content = message.get("content")
    return (
        {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
    )


def with_string(message: Message, placeholder: str) -> Message:
    if not _has_parts(message):
        return message
    return {**message, "content": "\n".join(part.get("text", placeholder) for part in message["content"])}


class PlaceholderGuard:
    """Hides the image placeholder in users' text while a template runs, so that only real images show it."""

    def __init__(self, placeholder: str) -> None:
        self._initial, rest = placeholder[0], placeholder[1:]
        self._mask = f"{secrets.randbits(128):040d}"  # digits pass through filters such as tojson unchanged
        # A text that ends in the placeholder's beginning may be completed by the next part.
        beginnings = "|".join(re.escape(rest[:size]) for size in range(len(rest)))
        self._pattern = re.compile(rf"{re.escape(self._initial)}(?={re.escape(rest)}|(?:{beginnings})\s*$)")

    def hide(self, value: Any) -> Any:
        return _map_strings(value, lambda text: self._pattern.sub(self._mask, text))

    def reveal(self, text: str) -> str:
        return text.replace(self._mask, self._initial)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _has_parts(message: Message) -> bool:
    return isinstance(message.get("content"), list | tuple)


def _image_file(image: Any, detail: Any) -> ImageFile:
    detail = "high" if detail == "original" else detail  # the processor decides how much the model can take
    if detail not in (None, "auto", "low", "high"):
        raise RequestError("messages", "an image's detail must be auto, low, high or original")
    if isinstance(image, str):
        image = read_data_url(image)
    elif isinstance(image, Image.Image):
        file = io.BytesIO()
        to_rgb(image).save(file, "PNG", compress_level=1)
        image = file.getvalue()
    elif not isinstance(image, bytes | bytearray | memoryview):
        raise RequestError("messages", "an image must be a file's bytes, a data URL or a PIL image")
    return ImageFile(bytes(image), detail or "auto")
