import io

import numpy as np
import pytest
import soundfile

from radixserve.engine import RequestError
from radixserve.engine.audio.files import read_audio

RATE = 16_000
# It starts loud, so a length that is guessed from the first MP3 frame is too short.
SOUND = np.concatenate(
    [np.random.default_rng(0).uniform(-0.5, 0.5, RATE), 0.3 * np.sin(np.arange(3 * RATE) / 9)]
)


def encoded(kind, samples=SOUND, rate=RATE, subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG"])
def test_samples_are_the_mean_of_the_channels(kind):
    content = encoded(kind, np.stack([SOUND, SOUND / 2], 1))
    expected = soundfile.read(io.BytesIO(content))[0].mean(1)
    np.testing.assert_allclose(read_audio(content, RATE)[: len(SOUND)], expected, atol=1e-4)


def test_an_mp3_without_its_length_is_read_to_the_end():
    content = encoded("MP3").replace(b"Xing", bytes(4))
    assert len(read_audio(content, RATE)) / RATE == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3"])
def test_tags_need_not_be_utf8(kind):
    with soundfile.SoundFile(file := io.BytesIO(), "w", RATE, 1, format=kind) as recording:
        recording.title = "cafe"
        recording.write(SOUND)
    latin1 = file.getvalue().replace(b"cafe", "café".encode("latin-1"))
    assert latin1 != file.getvalue()
    np.testing.assert_array_equal(read_audio(latin1, RATE), read_audio(file.getvalue(), RATE))


@pytest.mark.parametrize("kind", ["MP3", "OGG"])
def test_joined_files_are_read_whole(kind):
    assert len(read_audio(encoded(kind) + encoded(kind), RATE)) / RATE == pytest.approx(8, abs=0.3)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "can't be read"),
        (encoded("AIFF"), "can't be read"),
        (encoded("WAV", SOUND[:0]), "no sound"),
        (encoded("WAV", rate=1), "1800 seconds"),
        (encoded("WAV", rate=10**8), "768,000"),
    ],
    ids=["empty", "another format", "no samples", "long", "fast"],
)
def test_refusals(content, words):
    with pytest.raises(RequestError, match=words):
        read_audio(content, RATE)
