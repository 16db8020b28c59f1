"""Requests for a vector: their tokens on the way in, and the vector's last touches on the way out."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from radixserve.engine.models.families.encoders import EncoderFamily
from radixserve.engine.multimodal.source import ModelSource
from radixserve.engine.requests.request import Pooling, Request
from radixserve.engine.scheduler.token_layout import TokenLayout
from radixserve.engine.text.truncation import Encoded, encode_within
from radixserve.engine.types.data import Prompt, TextData, TextPair, TokenData
from radixserve.engine.types.errors import ContextLengthError, RequestError
from radixserve.engine.types.params import SamplingParams
from radixserve.engine.types.tasks import PoolingParams

BuildRequest = Callable[[list[int], SamplingParams], Request]


class PoolingBuilder:
    def __init__(self, source: ModelSource, max_model_len: int) -> None:
        assert source.config.pooling is not None
        self._config, self._tokenizer, self._limit = source.config.pooling, source.tokenizer, max_model_len
        self._encoder = source.config.family if isinstance(source.config.family, EncoderFamily) else None
        self._size = self._config.vector_size(source.config.pretrained.hidden_size)
        self._has_types = "token_type_ids" in source.tokenizer.pretrained.model_input_names

    def build(self, build: BuildRequest, prompt: Prompt, params: PoolingParams) -> Request:
        config, prefix = self._config, self._find_prefix(params.prompt_name)
        if params.dimensions and (params.task != "embed" or params.dimensions > self._size):
            raise RequestError("dimensions", f"must be at most {self._size}, and is for embeddings only")
        token_ids, types, _ = self._tokenize(prompt, prefix, params.truncate_prompt_tokens)
        own = SamplingParams(max_tokens=0, seed=0, priority=params.priority, adapter=params.adapter)
        request = build(token_ids, own)
        num_skipped = 0
        if prefix and not config.includes_prompt:
            prefix_ids = self._tokenizer.encode(prefix)
            num_skipped = len(prefix_ids) - (prefix_ids[-1] in self._tokenizer.special_ids)
        rows = config.rows(len(token_ids), num_skipped)
        reranks = params.task == "rerank"
        activation = (None if config.scores_are_logits else "sigmoid") if reranks else config.probabilities
        is_whole = self._encoder is not None or rows.start < len(token_ids) - 1
        pooling = Pooling(rows, is_whole, params.dimensions, "normalize" if config.normalizes else activation)
        if self._encoder is None:
            return replace(request, pooling=pooling)
        columns = np.zeros((len(token_ids), 3), np.int32)
        columns[:, 0], columns[:, 1] = self._encoder.position_ids(token_ids), types if self._has_types else 0
        return replace(request, pooling=pooling, layout=TokenLayout(columns, (0, len(token_ids))))

    def _find_prefix(self, name: str | None) -> str:
        prompts = self._config.prompts
        if name is not None and name not in prompts:
            raise RequestError("prompt_name", f"this model's prompts are: {', '.join(prompts) or 'none'}")
        return prompts.get(name or self._config.default_prompt or "") or ""

    def _tokenize(self, prompt: Prompt, prefix: str, truncation: int | None) -> Encoded:
        limit = self._limit if truncation in (None, -1) else truncation or 0
        if limit > self._limit:
            raise RequestError("truncate_prompt_tokens", f"must be at most this model's limit, {self._limit}")
        match prompt:
            case [TokenData(token_ids)]:
                if prefix:
                    raise RequestError("prompt", "must be text, as the model puts a prompt before it")
                kept = list(token_ids[:limit])
                encoded = Encoded(kept, [0] * len(kept), len(token_ids) > limit)
            case [TextData(text)]:
                encoded = encode_within(self._tokenizer, [self._cased(prefix + text)], limit)
            case [TextPair(first, second)]:
                texts = [self._cased(prefix + first), self._cased(second)]
                encoded = encode_within(self._tokenizer, texts, limit)
            case _:
                raise RequestError("prompt", "must be one text, a pair of texts, or token ids")
        if encoded.was_cut and truncation is None:
            advice = "shorten it, or give truncate_prompt_tokens"
            raise ContextLengthError(
                "prompt", f"is too long. This model's maximum context length is {limit} tokens: {advice}"
            )
        return encoded

    def _cased(self, text: str) -> str:
        return text.lower() if self._config.lowercases else text
