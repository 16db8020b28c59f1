"""Tokenizes and checks requests. Whatever takes long is done here, outside the step."""

import functools
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from radixserve.engine.cache.kv_cache import MIN_SHARED_TOKENS
from radixserve.engine.multimodal.encoder import ImageEncoder
from radixserve.engine.multimodal.prompt_images import lay_out
from radixserve.engine.multimodal.source import ModelSource
from radixserve.engine.requests.encoder_decoder import EncoderDecoderBuilder
from radixserve.engine.requests.ngram_index import NgramIndex
from radixserve.engine.requests.pooling import PoolingBuilder
from radixserve.engine.requests.request import Request, salt_of
from radixserve.engine.sampling.beam_search import BeamSettings
from radixserve.engine.sampling.gate import behind_gate
from radixserve.engine.sampling.grammar import GrammarCompiler
from radixserve.engine.sampling.logits_processors import LogitsProcessors
from radixserve.engine.text.stop_strings import StopStrings
from radixserve.engine.types.data import AudioData, Data, ImageData, Prompt, TextData, TokenData
from radixserve.engine.types.errors import ContextLengthError, RequestError, StartupError
from radixserve.engine.types.params import MAX_BEAMS, SamplingParams
from radixserve.engine.types.tasks import PoolingParams, check_task

_NEUTRAL_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_REMEMBERED_FAMILIES = 16  # a call's prompts arrive together


class RequestBuilder:
    """Checks requests against one model. Safe to use from several threads."""

    def __init__(
        self, source: ModelSource, max_model_len: int, image_encoder: ImageEncoder | None = None
    ) -> None:
        self._tokenizer = tokenizer = source.tokenizer
        self._image_encoder, self._adapters = image_encoder, source.abilities.adapters
        self._indexes_prompts = source.settings.speculative.method == "ngram"
        self._max_model_len = max_model_len
        family, whole = source.config.family, source.config.multimodal
        self._bidirectional_id = (
            whole.image_token_id if whole and family and family.images_are_bidirectional else None
        )
        self._keeps_states = source.config.is_hybrid
        known_ids = {*source.config.eos_token_ids, tokenizer.pretrained.eos_token_id} - {None}
        self._eos_token_ids = frozenset(i for i in known_ids if 0 <= i < tokenizer.vocab_size)
        self._defaults = {**_NEUTRAL_SAMPLING, **source.config.sampling_defaults}
        self._grammars = GrammarCompiler(tokenizer, self._eos_token_ids)
        self._matcher_of_family = functools.lru_cache(_REMEMBERED_FAMILIES)(
            lambda _family, definition: self._grammars.compile(definition)
        )
        self._tasks, self._generation = source.config.tasks, source.config.generation
        self._pooling = PoolingBuilder(source, max_model_len) if source.config.pooling else None
        has_both = source.config.has_encoder and source.config.generates
        self._encoder_decoder = EncoderDecoderBuilder(source, max_model_len) if has_both else None
        try:
            SamplingParams(**self._defaults)
        except RequestError as error:
            raise StartupError(f"the model's generation_config.json is unusable: {error}") from error

    def build(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | PoolingParams,
        cache_salt: str | None,
        tenant: str,
        sibling: Request | None = None,
    ) -> Request:
        def from_ids(token_ids: list[int], own: SamplingParams) -> Request:
            lender = None if self._encoder_decoder else sibling
            return self._build(request_id, [TokenData(token_ids)], own, cache_salt, tenant, lender)

        if isinstance(params, PoolingParams):
            check_task(params.task, self._tasks)
            assert self._pooling is not None
            return self._pooling.build(from_ids, prompt, params)
        check_task("transcribe" if prompt and isinstance(prompt[0], AudioData) else "generate", self._tasks)
        if self._encoder_decoder:
            return self._encoder_decoder.build(from_ids, prompt, params)
        return self._build(request_id, cast(Sequence[Data], prompt), params, cache_salt, tenant, sibling)

    def _build(
        self,
        request_id: str,
        prompt: Sequence[Data],
        params: SamplingParams,
        cache_salt: str | None,
        tenant: str,
        sibling: Request | None = None,
    ) -> Request:
        salt = sibling.salt if sibling else salt_of(tenant, cache_salt)
        prompt_ids: list[int] = []
        images: dict[int, ImageData] = {}
        for piece in self._tokenizer.tokenize(prompt, salt):
            if isinstance(piece, ImageData):
                images[len(prompt_ids)] = piece
            prompt_ids += piece.token_ids
        self._check_prompt(prompt_ids, generates=params.max_tokens != 0)
        request = sibling or self._without_prompt(self._with_defaults(params), tenant)
        indexes_prompt = self._indexes_prompts and not request.predicted_ids
        penalizes_prompt = request.processors.repetition_penalty != 1
        max_tokens = self._max_model_len if params.max_tokens is None else params.max_tokens
        return replace(
            request,
            request_id=request_id,
            prompt_ids=prompt_ids,
            seed=secrets.randbits(63) if params.seed is None else params.seed,
            max_length=min(len(prompt_ids) + max_tokens, self._max_model_len),
            salt=salt,
            arrival_time=time.monotonic(),
            images=images,
            layout=lay_out(images, len(prompt_ids), self._bidirectional_id) if images else None,
            ngram_index=NgramIndex(prompt_ids, min_size=2) if indexes_prompt else request.ngram_index,
            boundaries=self._find_boundaries(prompt_ids) if self._keeps_states else (),
            distinct_prompt_ids=np.unique(prompt_ids) if penalizes_prompt else None,
            adapter=self._adapters.use(params.adapter, prompt_ids),
        )

    def trivial_request(self) -> tuple[Prompt, SamplingParams | PoolingParams]:
        """About the least work that goes through the whole model."""
        params = SamplingParams(temperature=1.0, seed=0, ignore_eos=True)
        if self._encoder_decoder:
            return self._encoder_decoder.trivial_prompt(), params
        if "generate" in self._tasks:
            return [TokenData([0])], params
        return [TextData("a")], PoolingParams("embed" if "embed" in self._tasks else "classify", -1)

    def adopt(self, request: Request) -> Request:
        """Take over a request that was built in another process, and came without its matcher."""
        definition = request.grammar_definition
        grammar = self._matcher_of_family(request.family, definition) if definition else None
        matcher = behind_gate(grammar, request.params, self._tokenizer, self._eos_token_ids)
        return replace(
            request, matcher=matcher, image_encoder=self._image_encoder, arrival_time=time.monotonic()
        )

    def _without_prompt(self, params: SamplingParams, tenant: str) -> Request:
        """All that follows from the parameters alone, which can take seconds."""
        if params.thinking_token_budget is not None and not params.reasoning_tags:
            raise RequestError("thinking_token_budget", "needs reasoning_tags")
        self._tokenizer.check_ids("stop_token_ids", params.stop_token_ids)
        self._tokenizer.check_ids("logit_bias", list(params.logit_bias))
        ending_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._eos_token_ids)
        bad_words = self._spell_bad_words(params.bad_words)
        processors = LogitsProcessors(
            repetition_penalty=params.repetition_penalty or 1.0,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            bias=dict(params.logit_bias),
            banned_ids=self._banned_ids(params, [phrase[0] for phrase in bad_words if len(phrase) == 1]),
            bad_phrases=[phrase for phrase in bad_words if len(phrase) > 1],
            min_tokens=min(params.min_tokens, self._max_model_len),
            ending_token_ids=sorted(ending_ids),
        )
        definition = self._grammars.define(params.grammar, tenant) if params.grammar else None
        grammar = self._grammars.compile(definition) if definition else None
        matcher = behind_gate(grammar, params, self._tokenizer, self._eos_token_ids)
        predicted_ids = self._predicted_ids(params)
        edits_by_reply = bool(processors.bad_phrases) or matcher is not None
        return Request(
            request_id="",
            prompt_ids=[],
            params=params,
            seed=0,
            max_length=0,
            tenant=tenant,
            salt=0,
            ending_token_ids=ending_ids,
            stop_strings=StopStrings(
                params.stop,
                self._tokenizer.special_ids_by_text,
                params.reasoning_tags,
                params.include_stop_str_in_output,
            ),
            processors=processors,
            grammar_definition=definition,
            family=secrets.token_hex(8),
            matcher=matcher,
            predicted_ids=predicted_ids,
            ngram_index=NgramIndex(predicted_ids, min_size=1) if predicted_ids else None,
            edits_logits=edits_by_reply or processors.has_marks or bool(processors.bias),
            reads_reply=edits_by_reply or bool(predicted_ids) or params.use_beam_search,
            beams=self._beam_settings(params) if params.use_beam_search else None,
            image_encoder=self._image_encoder,
        )

    def _banned_ids(self, params: SamplingParams, bad_ids: list[int]) -> NDArray[np.int64]:
        banned = np.unique(np.array(bad_ids, np.int64))
        if (allowed := params.allowed_token_ids) is None:
            return banned
        if len(allowed) > (vocab_size := self._tokenizer.vocab_size):
            raise RequestError("allowed_token_ids", f"takes at most {vocab_size} tokens, not {len(allowed)}")
        self._tokenizer.check_ids("allowed_token_ids", allowed)
        if not len(left := np.setdiff1d(allowed, banned)):
            raise RequestError("allowed_token_ids", "bad_words bans all of them")
        return np.setdiff1d(np.arange(vocab_size), left)

    def _find_boundaries(self, prompt_ids: list[int]) -> tuple[int, ...]:
        """Where the first and the last message end. Most chat templates end each with end-of-sequence."""
        inner = np.array(prompt_ids[1:-1])
        ends = np.flatnonzero(np.isin(inner, list(self._eos_token_ids)))
        if not len(ends):
            ends = np.flatnonzero(np.isin(inner, list(self._tokenizer.special_ids)))
        lengths = {int(end) + 2 for end in (*ends[:1], *ends[-1:])}
        if max(lengths, default=0) < len(prompt_ids) - MIN_SHARED_TOKENS:  # for the same prompt again
            lengths.add(len(prompt_ids) - 1)
        return tuple(sorted(lengths))

    def _beam_settings(self, params: SamplingParams) -> BeamSettings:
        get, penalty = self._generation.get, params.length_penalty
        if penalty is None:
            penalty = 1.0 if get("length_penalty") is None else get("length_penalty", 1.0)
        width = params.best_of or min(max(params.n, get("num_beams") or 1), MAX_BEAMS)
        return BeamSettings(width, penalty, get("early_stopping") or False)

    def _check_prompt(self, prompt_ids: list[int], generates: bool) -> None:
        if not prompt_ids:
            raise RequestError("prompt", "must not be empty")
        limit = self._max_model_len - generates
        if len(prompt_ids) > limit:
            problem = f"has {len(prompt_ids)} tokens, but at most {limit} fit"
            raise ContextLengthError.of("prompt", problem, self._max_model_len)
        self._tokenizer.check_ids("prompt", prompt_ids)

    def _with_defaults(self, params: SamplingParams) -> SamplingParams:
        values = {name: default for name, default in self._defaults.items() if getattr(params, name) is None}
        top_k = values.get("top_k", params.top_k) or 0
        values["top_k"] = top_k if 0 < top_k < self._tokenizer.vocab_size else 0
        if params.use_beam_search:
            values["temperature"] = 0.0
        return replace(params, **values)

    def _predicted_ids(self, params: SamplingParams) -> list[int]:
        if params.draft is None:
            token_ids = self._encode("prediction", params.prediction) if params.prediction else []
            self._tokenizer.check_ids("prediction", token_ids)
            return token_ids[: self._max_model_len]
        self._tokenizer.check_ids("draft.token_ids", params.draft.token_ids)
        for distribution in params.draft.distributions or ():
            self._tokenizer.check_ids("draft.distributions", list(distribution))
        return list(params.draft.token_ids[: self._max_model_len])

    def _encode(self, field_name: str, text: str) -> list[int]:
        try:
            return self._tokenizer.encode(text, add_special_tokens=False)
        except RequestError as error:
            raise RequestError(field_name, error.message) from None

    def _spell_bad_words(self, words: Sequence[str]) -> list[list[int]]:
        """A word is spelled differently after a space, so both spellings are banned."""
        spellings = {form for word in words for form in (word, " " + word.lstrip())}
        phrases = [self._encode("bad_words", form) for form in sorted(spellings)]
        return [phrase for phrase in phrases if phrase and max(phrase) < self._tokenizer.vocab_size]
