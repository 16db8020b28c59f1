"""Requests to an encoder-decoder model: the encoder's input, padded to whole pages, then the decoder's."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radixserve.engine.models.families.encoders import EncoderDecoderFamily
from radixserve.engine.multimodal.source import ModelSource
from radixserve.engine.requests.pooling import BuildRequest
from radixserve.engine.requests.request import EncoderInput, Request
from radixserve.engine.sampling.decoding_rules import DecodingRules, Timestamps
from radixserve.engine.scheduler.token_layout import TokenLayout
from radixserve.engine.types.data import AudioData, Prompt, TextData, TokenData
from radixserve.engine.types.errors import ContextLengthError, RequestError, StartupError
from radixserve.engine.types.params import SamplingParams

# Of a generation config. Each would change transformers' tokens.
_NOT_FOLLOWED = (
    "bad_words_ids",
    "encoder_no_repeat_ngram_size",
    "sequence_bias",
    "exponential_decay_length_penalty",
)


class EncoderDecoderBuilder:
    def __init__(self, source: ModelSource, max_model_len: int) -> None:
        config = source.config
        assert isinstance(config.family, EncoderDecoderFamily)
        self._limits = config.family.limits(source.settings.max_model_len)
        self._tokenizer, self._page_size = source.tokenizer, source.settings.page_size
        self._generation, self._ending_ids = config.generation, tuple(config.eos_token_ids)
        self._num_mel_bins = getattr(config.pretrained, "num_mel_bins", 0)
        start_id = self._generation.get(
            "decoder_start_token_id", getattr(config.pretrained, "decoder_start_token_id", None)
        )
        if start_id is None:
            raise StartupError("unsupported model: it has no decoder_start_token_id")
        self._start_id: int = start_id
        if max_model_len < source.context_length:
            raise StartupError(f"setting kv_cache_tokens: one request may need {source.context_length}")
        if key := next((key for key in _NOT_FOLLOWED if self._generation.get(key)), None):
            raise StartupError(f"unsupported model: its generation config sets {key}")

    def build(self, build: BuildRequest, prompt: Prompt, params: SamplingParams) -> Request:
        for name in ("prediction", "draft", "prompt_logprobs", "grammar"):
            if getattr(params, name) is not None:
                raise RequestError(name, "doesn't go with an encoder-decoder model")
        values, length, given = self._read(prompt)
        request = build(given, params)
        asked = (
            self._generation.get("max_length")
            if params.max_tokens is None
            else len(given) + params.max_tokens
        )
        max_length = min(asked or self._limits[1], self._limits[1])
        size = -(-length // self._page_size) * self._page_size
        inputs = values.tolist() if values.ndim == 1 else []
        columns = np.arange(-size, len(given), dtype=np.int32)[:, None] + np.array([0, length, 0], np.int32)
        rules = self._rules(given, max_length, params.ignore_eos)
        return replace(
            request,
            prompt_ids=[*inputs, *[0] * (size - len(inputs)), *given],
            max_length=size + max_length,
            # No KV is then shared between different inputs, though one may be the start of the other.
            salt=int.from_bytes(hashlib.sha256(f"{request.salt} ".encode() + values.tobytes()).digest()),
            layout=TokenLayout(columns, (0, size + 1)),
            encoder_input=EncoderInput(values, length, size),
            rules=rules,
            reads_reply=request.reads_reply or rules is not None,
        )

    def trivial_prompt(self) -> Prompt:
        if not self._num_mel_bins:
            return [TokenData([0])]
        return [AudioData(np.zeros((2 * self._limits[0], self._num_mel_bins), np.float32)), TokenData([0])]

    def _read(self, prompt: Prompt) -> tuple[NDArray[Any], int, list[int]]:
        """The encoder's input, the length of its output, and the decoder's first tokens."""
        match prompt:
            case [AudioData(features), TokenData(given)]:
                return features, self._limits[0], list(given)
            case [TextData() | TokenData() as piece]:
                token_ids = self._tokenizer.encode_data([piece])
            case _:
                raise RequestError("prompt", "must be one text, or token ids")
        if not token_ids:
            raise RequestError("prompt", "must not be empty")
        if len(token_ids) > (limit := self._limits[0]):
            raise ContextLengthError(
                "prompt",
                f"has {len(token_ids)} tokens. This model's maximum context length is {limit} tokens",
            )
        self._tokenizer.check_ids("prompt", token_ids)
        return np.array(token_ids, np.int32), len(token_ids), [self._start_id]

    def _rules(self, given: list[int], max_length: int, ignore_eos: bool) -> DecodingRules | None:
        get, timestamps = self._generation.get, None
        if (no_timestamps := get("no_timestamps_token_id")) is not None:
            if given == [self._start_id] and (languages := get("lang_to_id")):
                return DecodingRules(1, first_choices=tuple(languages.values()))
            if given[-1] != no_timestamps:
                timestamps = Timestamps(
                    no_timestamps + 1, min(self._ending_ids), get("max_initial_timestamp_index")
                )
        forced = {
            1: get("forced_bos_token_id"),
            max_length - 1: None if ignore_eos else get("forced_eos_token_id"),
        }
        rules = DecodingRules(
            num_given=len(given),
            no_repeat_ngram_size=get("no_repeat_ngram_size") or 0,
            min_length=get("min_length") or 0,
            suppressed=tuple(get("suppress_tokens") or ()),
            suppressed_first=tuple(get("begin_suppress_tokens") or ()),
            forced=tuple((length, token_id) for length, token_id in forced.items() if token_id is not None),
            timestamps=timestamps,
        )
        return None if rules == DecodingRules(len(given)) else replace(rules, ending_ids=self._ending_ids)
