import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from radixserve.engine import RequestError
from radixserve.engine.text.image_files import decode_image
from tests.engine.multimodal.pictures import noise, saved

RED, GREY, WHITE = (200, 30, 30), (90, 90, 90), (255, 255, 255)


def plain(mode, colour):
    return Image.new(mode, (8, 8), colour)


def claiming_size(width, height):
    """A PNG whose header promises pixels that its body doesn't have."""
    file = saved(plain("L", 0))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


COLOURS = {
    "jpeg": (saved(plain("RGB", RED), "JPEG"), RED),
    "grey-jpeg": (saved(plain("L", 90), "JPEG"), GREY),
    "cmyk-jpeg": (saved(plain("RGB", RED).convert("CMYK"), "JPEG"), RED),
    "webp": (saved(plain("RGB", RED), "WEBP", lossless=True), RED),
    "animated-gif": (saved(plain("RGB", RED), "GIF", save_all=True, append_images=[plain("RGB", GREY)]), RED),
    "palette": (saved(plain("P", RED)), RED),
    "one-bit": (saved(plain("1", 1)), WHITE),
    "16-bit": (saved(plain("I;16", 90 * 257)), GREY),
    "clear": (saved(plain("RGBA", (0, 0, 0, 0))), WHITE),
    "half-clear-grey": (saved(plain("LA", (0, 128))), (127, 127, 127)),
    "clear-webp": (saved(plain("RGBA", (0, 0, 0, 0)), "WEBP"), WHITE),
    "clear-palette": (saved(plain("P", RED), transparency=0), WHITE),
    "clear-gif": (saved(plain("P", RED), "GIF", transparency=0), WHITE),
    "clear-colour-key": (saved(plain("RGB", RED), transparency=RED), WHITE),
    "clear-16-bit": (saved(plain("I;16", 300), transparency=300), WHITE),
}
REFUSED = {
    "empty": (b"", "not a readable JPEG"),
    "other-format": (saved(noise(), "BMP"), "not a readable JPEG"),
    "truncated-png": (saved(noise())[:2000], "is broken"),
    "truncated-jpeg": (saved(noise(), "JPEG")[:900], "is broken"),
    "huge": (claiming_size(9000, 9000), "9000x9000 pixels, which is more than 64,000,000"),
    "beyond-pillows-limit": (claiming_size(60_000, 60_000), "more than 64,000,000 pixels"),
    "thin": (claiming_size(1, 20_000), "at most 200 times the other"),
}


@pytest.mark.parametrize("name", COLOURS)
def test_every_mode_gives_the_colour_that_a_viewer_shows(name):
    content, colour = COLOURS[name]
    image = decode_image(content)
    assert image.mode == "RGB"
    assert image.getpixel((4, 4)) == pytest.approx(colour, abs=3)


def test_a_sideways_photo_is_turned_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = saved(noise().transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert np.array_equal(decode_image(sideways), noise())


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_image_is_refused_with_the_reason(name):
    content, reason = REFUSED[name]
    with pytest.raises(RequestError, match=reason):
        decode_image(content)
