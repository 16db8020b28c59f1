"""The /completions endpoint."""

import codecs
from collections.abc import Sequence

from radixserve.engine.core.interface import AnyEngine
from radixserve.engine.types.data import TextData, TokenData
from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.outputs import ChoiceDelta, TokenLogprob
from radixserve.handler.api.core.errors import renamed_fields
from radixserve.handler.api.core.generation import Generation, ReplyKind
from radixserve.handler.api.openai.sampling import max_tokens_field, requested_grammar, sampling_params
from radixserve.handler.api.openai.schema import CompletionBody, JsonObject

DEFAULT_MAX_TOKENS = 16  # as at OpenAI
MAX_TOTAL_CHOICES = 1024

_KIND = ReplyKind("cmpl", whole_object="text_completion", chunk_object="text_completion")
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def start_completion(
    engine: AnyEngine,
    model_name: str,
    body: CompletionBody,
    prompts: Sequence[TextData | TokenData],
    tenant: str,
) -> Generation:
    grammar_field, grammar = requested_grammar(body)
    if body.max_tokens is None:
        body.max_tokens = max(DEFAULT_MAX_TOKENS, body.min_tokens)
    generation = Generation(_KIND, model_name, body, engine.settings.max_reply_bytes)
    with renamed_fields({"grammar": grammar_field, "max_tokens": max_tokens_field(body)}):
        prompt_logprobs = body.logprobs if body.echo else None
        params = sampling_params(
            body,
            engine.max_model_len,
            grammar=grammar,
            logprobs=body.logprobs,
            prompt_logprobs=prompt_logprobs,
        )
        request = None
        for prompt in prompts:
            engine.tokenizer.refuse_far_too_long([prompt], engine.max_model_len)
            request = engine.prepare(
                generation.next_request_id(), [prompt], params, body.cache_salt, tenant, request
            )
            echo = None
            if body.echo:
                echo = (
                    prompt.text if isinstance(prompt, TextData) else engine.tokenizer.decode(prompt.token_ids)
                )
            formats = [CompletionChoice(echo, body.logprobs is not None) for _ in range(params.n)]
            generation.add_prompt(request, formats, echoed_bytes=len(echo or ""))
    return generation


def split_prompts(body: CompletionBody) -> list[TextData | TokenData]:
    items = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    token_ids = [item for item in items if isinstance(item, int)]
    if len(token_ids) == len(items):
        return [TokenData(token_ids)]
    if token_ids:
        raise RequestError("prompt", "mixes token ids with prompts: put each prompt's ids in a list")
    if len(items) * body.num_choices > MAX_TOTAL_CHOICES:
        raise RequestError("prompt", f"the number of prompts times n must be at most {MAX_TOTAL_CHOICES}")
    return [
        TextData(item, body.add_special_tokens) if isinstance(item, str) else TokenData(item)
        for item in items
        if not isinstance(item, int)
    ]


class CompletionChoice:
    def __init__(self, echo: str | None, wants_logprobs: bool) -> None:
        self._echo = echo  # None once it has been sent
        self._wants_logprobs = wants_logprobs
        self._offset = 0
        self._decoder = _Utf8Decoder("replace")

    def chunk(self, delta: ChoiceDelta, prompt_logprobs: Sequence[TokenLogprob]) -> JsonObject:
        text = delta.text
        entries: list[TokenLogprob] = []
        offsets: list[int] = []
        if self._echo is not None:
            text = self._echo + text
            entries, offsets = list(prompt_logprobs), _prompt_offsets(self._echo, prompt_logprobs)
            self._offset, self._echo = len(self._echo), None
        for entry in delta.logprobs or ():
            entries.append(entry)
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(entry.bytes))
        logprobs = _logprobs_json(entries, offsets) if self._wants_logprobs else None
        return {"text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def whole(self, total: ChoiceDelta, prompt_logprobs: Sequence[TokenLogprob]) -> JsonObject:
        return self.chunk(total, prompt_logprobs)


def _prompt_offsets(text: str, entries: Sequence[TokenLogprob]) -> list[int]:
    """Where each token starts in `text`, which lacks what the tokenizer added: a BOS, a leading space."""
    decoder = _Utf8Decoder("replace")
    offsets = []
    offset = 0
    for entry in entries:
        offsets.append(offset)
        piece = decoder.decode(entry.bytes)
        spellings = (piece, piece.removeprefix(" "))
        offset += next((len(spelling) for spelling in spellings if text.startswith(spelling, offset)), 0)
    return offsets


def _logprobs_json(entries: Sequence[TokenLogprob], offsets: list[int]) -> JsonObject:
    return {
        "tokens": [entry.token for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [None if entry.logprob is None else _alternatives(entry) for entry in entries],
        "text_offset": offsets,
    }


def _alternatives(entry: TokenLogprob) -> dict[str, float | None]:
    """The likeliest tokens and the chosen one. Of two that are spelled alike, the likelier stays."""
    alternatives: dict[str, float | None] = {}
    for candidate in (*entry.top_logprobs, entry):
        alternatives.setdefault(candidate.token, candidate.logprob)
    return alternatives
