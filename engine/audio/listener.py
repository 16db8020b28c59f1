"""Transcribes a recording window by window, as Whisper was trained to."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np

from radixserve.engine.audio.files import check_extra, read_audio
from radixserve.engine.models.config import ModelConfig
from radixserve.engine.text.tokenizer import Tokenizer
from radixserve.engine.types.data import AudioData, Prompt, TokenData
from radixserve.engine.types.errors import RequestError, StartupError
from radixserve.engine.types.params import SamplingParams

_FRAMES_PER_TIMESTAMP = 2
_LEAST_ADVANCE = 100  # frames, so that the work is bounded by the length of the recording
MAX_PROMPT_CHARACTERS = 2**14


@dataclass(frozen=True)
class Segment:
    start: float  # in seconds
    end: float
    text: str
    token_ids: list[int]


@dataclass
class Transcription:
    language: str  # its code, such as "en"
    duration: float
    text: str = ""
    segments: list[Segment] = field(default_factory=list)


# Yields each request for the engine, is sent that reply's tokens, and returns the result.
Transcribing = Generator[tuple[Prompt, SamplingParams], list[int], Transcription]


class Listener:
    """Safe to use from several threads."""

    def __init__(self, folder: Path, config: ModelConfig, tokenizer: Tokenizer) -> None:
        from transformers import WhisperFeatureExtractor

        check_extra()
        try:
            self._extractor = WhisperFeatureExtractor.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise StartupError(f"can't load the feature extractor of {folder}: {error}") from error
        if "no_timestamps_token_id" not in config.generation:
            raise StartupError("unsupported model: its generation_config.json has no no_timestamps_token_id")
        self._generation, self._tokenizer, self._ending_ids = (
            config.generation,
            tokenizer,
            config.eos_token_ids,
        )
        self._languages = {
            name.strip("<|>"): each for name, each in (config.generation.get("lang_to_id") or {}).items()
        }
        self._first_timestamp = config.generation["no_timestamps_token_id"] + 1
        self._frame_seconds = self._extractor.hop_length / self._extractor.sampling_rate
        self._max_context = config.pretrained.max_target_positions // 2 - 1

    def transcribe(
        self,
        content: bytes,
        params: SamplingParams,
        task: Literal["transcribe", "translate"] = "transcribe",
        language: str | None = None,
        prompt: str | None = None,
        timestamps: bool = False,
    ) -> Transcribing:
        """Without `timestamps`, a recording that fits one window is one segment."""
        known, start = self._languages or {"en": 0}, [self._generation["decoder_start_token_id"]]
        if language is not None and language not in known:
            raise RequestError("language", f"must be one of {', '.join(known)}")
        if task == "translate" and not self._languages:
            raise RequestError("model", "knows only English, and can't translate")
        context, extractor = self._context(prompt), self._extractor
        samples, size = read_audio(content, extractor.sampling_rate), extractor.nb_max_frames
        padding = "longest" if len(samples) > extractor.n_samples else "max_length"
        (features,) = extractor(
            samples, sampling_rate=extractor.sampling_rate, truncation=False, padding=padding
        ).input_features
        if not np.isfinite(features).all():
            raise RequestError("file", "has samples that are not finite, or far outside -1 to 1")

        def window(first: int) -> AudioData:
            frames = features[:, first : first + size].T
            return AudioData(np.ascontiguousarray(np.pad(frames, ((0, size - len(frames)), (0, 0)))))

        if language is None and self._languages:
            detecting = SamplingParams(max_tokens=1, temperature=0, priority=params.priority)
            (found,) = yield [window(0), TokenData(start)], detecting
            language = next(name for name, token_id in known.items() if token_id == found)
        if language and self._languages:
            start += [known[language], self._generation["task_to_id"][task]]
        if not timestamps and padding == "max_length":
            start.append(self._first_timestamp - 1)
        result = Transcription(language or "en", len(samples) / extractor.sampling_rate)
        seek, num_frames = 0, max(1, len(samples) // extractor.hop_length)
        while seek < num_frames:
            reply = yield [window(seek), TokenData(context + start)], params
            reply = [each for each in reply if each not in self._ending_ids]
            seek += self._add_segments(result, reply, seek, min(size, num_frames - seek))
        token_ids = [each for segment in result.segments for each in segment.token_ids]
        return replace(result, text=self._decode(token_ids).strip())

    def _context(self, prompt: str | None) -> list[int]:
        """Whisper takes a prompt as what was said before, and has room for its end."""
        if not prompt:
            return []
        if len(prompt) > MAX_PROMPT_CHARACTERS:
            raise RequestError("prompt", f"takes at most {MAX_PROMPT_CHARACTERS:,} characters")
        token_ids = self._tokenizer.encode(" " + prompt.strip(), add_special_tokens=False)
        if max(token_ids) >= min(self._ending_ids):
            raise RequestError("prompt", "must not hold special tokens")
        if (marker := self._generation.get("prev_sot_token_id")) is None:
            raise RequestError("prompt", "needs a prev_sot_token_id in the model's generation config")
        return [marker, *token_ids[-self._max_context :]]

    def _add_segments(self, result: Transcription, reply: list[int], seek: int, num_frames: int) -> int:
        """Give the frames that are done with. A segment that the window's end has cut is heard again."""
        frames = [(each - self._first_timestamp) * _FRAMES_PER_TIMESTAMP for each in reply]
        cuts = [index for index, pair in enumerate(pairwise(frames), 1) if min(pair) >= 0]
        is_whole = not cuts or [each >= 0 for each in frames[-2:]] == [False, True]
        for first, stop in pairwise([0, *cuts, *[len(reply)] * is_whole]):
            stamps = [each for each in frames[first:stop] if each >= 0]
            start, end = (stamps[0] if cuts else 0), (stamps[-1] if stamps and stamps[-1] else num_frames)
            times = (
                round(min((seek + each) * self._frame_seconds, result.duration), 2) for each in (start, end)
            )
            result.segments.append(
                Segment(next(times), next(times), self._decode(reply[first:stop]), reply[first:stop])
            )
        return num_frames if is_whole else max(frames[cuts[-1] - 1], _LEAST_ADVANCE)

    def _decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode([each for each in token_ids if each < min(self._ending_ids)])
