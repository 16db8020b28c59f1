"""From an image file to upright RGB pixels."""

import base64
import io
import re
from urllib.parse import unquote

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from radixserve.engine.types.errors import RequestError

MAX_PIXELS = 64_000_000
# Processors that scale the shorter side to a fixed size would blow a thin strip up to gigabytes.
MAX_ASPECT_RATIO = 200
_STRIP_ROWS = 128
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_DATA_URL_HEAD = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_SLICE = re.compile(r".{1,65536}(?<!%)(?<!%.)|.{1,65536}", re.DOTALL)  # ends outside a %XX escape if it can


def read_data_url(url: str) -> bytes:
    """The declared media type is ignored: clients often get it wrong, and the file tells its own."""
    if not (head := _DATA_URL_HEAD.match(url)):
        raise RequestError("messages", "an image's data URL must look like data:image/png;base64,...")
    parts, left_over = [], ""
    try:
        for piece in _SLICE.finditer(url, head.end()):  # in one go, it would hold the GIL and stall streams
            encoded = left_over + "".join(unquote(piece[0]).split())
            cut = len(encoded) - len(encoded) % 4
            parts.append(base64.b64decode(encoded[:cut], validate=True))
            left_over = encoded[cut:]
        parts.append(base64.b64decode(left_over + "=" * (-len(left_over) % 4), validate=True))
    except ValueError:
        raise RequestError("messages", "an image's data URL is not valid base64") from None
    return b"".join(parts)


def decode_image(content: bytes) -> Image.Image:
    """An animation gives its first frame."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            _check_size(*image.size)  # only the header has been read so far
            return to_rgb(image)
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError("messages", f"an image has more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise RequestError("messages", "an image is not a readable JPEG, PNG, WebP or GIF file") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise RequestError("messages", f"an image is broken: {error}") from error


def to_rgb(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it on a white page."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255 instead of scaling
        levels = np.asarray(image).clip(0, 0xFFFF)
        if "transparency" in image.info:
            levels[levels == image.info["transparency"]] = 0xFFFF
        image = Image.fromarray((levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        page = Image.new("RGB", image.size, None)
        for top in range(0, image.height, _STRIP_ROWS):  # in one go, it would hold the GIL and stall streams
            strip = image.crop((0, top, image.width, min(top + _STRIP_ROWS, image.height))).convert("RGBA")
            page.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip), (0, top))
        return page
    image = image.convert("RGB")
    image.info.clear()
    return image


def _check_size(width: int, height: int) -> None:
    size = f"an image is {width}x{height} pixels"
    if width * height > MAX_PIXELS:
        raise RequestError("messages", f"{size}, which is more than {MAX_PIXELS:,}")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise RequestError("messages", f"{size}: one side may be at most {MAX_ASPECT_RATIO} times the other")
