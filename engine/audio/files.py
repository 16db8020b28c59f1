"""Decodes a recording: WAV, FLAC, MP3 or Ogg, with any channels."""

import io
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from radixserve.engine.types.errors import RequestError, StartupError

MAX_BYTES = 25 * 2**20
MAX_SECONDS = 30 * 60
_MAX_SAMPLES = MAX_SECONDS * 2 * 48_000  # of all channels, as silence compresses to nothing
_MAX_RATE = 768_000
# FFmpeg's other formats include playlists, which would have it open files and URLs.
_OPTIONS = {"format_whitelist": "wav,flac,mp3,ogg"}


def check_extra() -> None:
    if not find_spec("av"):
        raise StartupError("a model that transcribes needs the extra: pip install 'radixserve[audio]'")


def read_audio(content: bytes, rate: int) -> NDArray[np.float32]:
    """The mean of its channels, resampled."""
    import av

    if len(content) > MAX_BYTES:
        raise RequestError("file", f"has {len(content):,} bytes, and the limit is {MAX_BYTES:,}")
    try:
        parts = list(_decode(content, rate))
    except RequestError:
        raise
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise RequestError("file", f"can't be read as WAV, FLAC, MP3 or Ogg: {reason}") from None
    if not parts:
        raise RequestError("file", "holds no sound")
    return np.concatenate(parts)


def _decode(content: bytes, rate: int) -> Iterator[NDArray[np.float32]]:
    import av

    resampler, num_frames = av.AudioResampler("flt", rate=rate), 0
    with av.open(io.BytesIO(content), "r", options=_OPTIONS) as file:
        for block in chain(*map(file.decode, file.streams.audio[:1]), [None]):  # None flushes the resampler
            if block is not None:
                num_frames += block.samples
                _check_size(num_frames, block.sample_rate, block.layout.nb_channels)
            for each in resampler.resample(block):
                yield each.to_ndarray().reshape(each.samples, -1).mean(1, np.float32)


def _check_size(num_frames: int, rate: int, num_channels: int) -> None:
    if rate > _MAX_RATE:
        raise RequestError("file", f"has {rate:,} samples a second, and the limit is {_MAX_RATE:,}")
    if num_frames > (limit := min(MAX_SECONDS * rate, _MAX_SAMPLES // num_channels)):
        raise RequestError("file", f"is longer than the limit, {limit // rate} seconds")
