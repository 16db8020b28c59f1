"""Decodes a recording: WAV, FLAC, MP3 or Ogg, at any rate and with any channels."""

import io
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from radixserve.engine.types.errors import RequestError, StartupError

MAX_BYTES = 25 * 2**20
MAX_SECONDS = 30 * 60
_MAX_SAMPLES = MAX_SECONDS * 2 * 48_000  # of all channels, as silence compresses to nothing
_BLOCK_SAMPLES = 2**18


def check_extra() -> None:
    if not all(map(find_spec, ("soundfile", "soxr"))):
        raise StartupError("a model that transcribes needs the extra: pip install 'radixserve[audio]'")


def read_audio(content: bytes, rate: int) -> NDArray[np.float32]:
    """The mean of its channels, resampled."""
    import soundfile
    import soxr

    if len(content) > MAX_BYTES:
        raise RequestError("file", f"has {len(content):,} bytes, and the limit is {MAX_BYTES:,}")
    parts, num_frames = [], 0
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            resampler = soxr.ResampleStream(file.samplerate, rate, 1)
            limit = min(MAX_SECONDS * file.samplerate, _MAX_SAMPLES // file.channels)
            while len(
                block := file.read(min(_BLOCK_SAMPLES // file.channels, file.samplerate), "float32", True)
            ):
                if (num_frames := num_frames + len(block)) > limit:
                    raise RequestError(
                        "file", f"is longer than the limit, {limit // file.samplerate} seconds"
                    )
                parts.append(resampler.resample_chunk(block.mean(1)))
            parts.append(resampler.resample_chunk(np.zeros(0, np.float32), last=True))
    except soundfile.LibsndfileError as error:
        raise RequestError("file", f"can't be read as WAV, FLAC, MP3 or Ogg: {error.error_string}") from None
    samples: NDArray[np.float32] = np.concatenate(parts)
    if not len(samples) or not np.isfinite(samples).all():
        raise RequestError("file", "holds no sound, or samples that are not finite")
    return samples
