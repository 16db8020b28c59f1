"""The /completions endpoint."""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice

from radixserve.engine.text.infill import find_infill
from radixserve.engine.types.data import TextData, TokenData
from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.outputs import TokenLogprob
from radixserve.handler.api.core.events import ChoiceUpdate, Echo, Text
from radixserve.handler.api.core.jobs import generate
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.route import Call, Task
from radixserve.handler.api.openai.fields import parse_body
from radixserve.handler.api.openai.sampling import generation_job
from radixserve.handler.api.openai.schema import CompletionBody
from radixserve.handler.api.openai.writer import Writer, encoded

DEFAULT_MAX_TOKENS = 16  # as at OpenAI
MAX_TOTAL_CHOICES = 1024
MAX_REPEATED_SUFFIX = 2**25

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def complete(call: Call, fields: JsonObject) -> Task:
    body = parse_body(fields, CompletionBody)
    if body.max_tokens is None:
        body.max_tokens = max(DEFAULT_MAX_TOKENS, body.min_tokens)
    if isinstance(body.logprobs, bool):  # as chat has it
        body.logprobs = 1 if body.logprobs else None
    prompts = _split_prompts(body)
    if body.suffix:
        prompts = _with_suffix(call, body, prompts)
    job = generation_job(body, prompts, {}, logprobs=body.logprobs)
    if body.echo and body.logprobs is not None:
        count = max(body.logprobs, body.prompt_logprobs or 0)
        job = replace(job, params=replace(job.params, prompt_logprobs=count))
    if len(prompts) * body.n > MAX_TOTAL_CHOICES:
        raise RequestError("prompt", f"the number of prompts times n must be at most {MAX_TOTAL_CHOICES}")
    call = call.for_model(body.model)
    return generate(call, replace(job, echoes_prompt=body.echo), CompletionWriter(call.model_name, body))


def _with_suffix(
    call: Call, body: CompletionBody, prompts: Sequence[TextData | TokenData]
) -> list[TextData | TokenData]:
    if body.echo or body.truncate_prompt_tokens is not None:
        raise RequestError("suffix", "can't be combined with echo or truncate_prompt_tokens")
    texts = [each for each in prompts if isinstance(each, TextData)]
    if len(texts) < len(prompts):
        raise RequestError("suffix", "needs a prompt of text, not of token ids")
    if len(texts) * len(body.suffix) > MAX_REPEATED_SUFFIX:
        raise RequestError(
            "suffix", f"its characters times the prompts must be at most {MAX_REPEATED_SUFFIX:,}"
        )
    if (infill := find_infill(call.engine.tokenizer)) is None:
        raise RequestError("suffix", "is not supported by this model, which has no fill-in-the-middle tokens")
    body.stop_token_ids = [*body.stop_token_ids, *infill.ending_ids]
    return [replace(each, text=infill.prompt(each.text, body.suffix)) for each in texts]


def _split_prompts(body: CompletionBody) -> list[TextData | TokenData]:
    items = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    token_ids = [item for item in items if isinstance(item, int)]
    if len(token_ids) == len(items):
        return [TokenData(token_ids)]
    if token_ids:
        raise RequestError("prompt", "mixes token ids with prompts: put each prompt's ids in a list")
    return [
        TextData(item, body.add_special_tokens) if isinstance(item, str) else TokenData(item)
        for item in items[: MAX_TOTAL_CHOICES + 1]  # enough to be refused
        if not isinstance(item, int)
    ]


class CompletionWriter(Writer):
    def __init__(self, model_name: str, body: CompletionBody) -> None:
        super().__init__("cmpl", "text_completion", model_name, body)
        self._wants_logprobs = body.logprobs is not None
        self._offsets: dict[int, int] = defaultdict(int)  # by choice, as are the decoders
        self._decoders: dict[int, codecs.IncrementalDecoder] = defaultdict(lambda: _Utf8Decoder("replace"))
        self._echo_columns = lru_cache(1)(partial(_echo_columns, body.logprobs or 0))

    def choice(self, update: ChoiceUpdate) -> JsonObject:
        return {
            "index": update.index,
            "text": "".join([event.text for event in update.events if isinstance(event, Echo | Text)]),
            "logprobs": self._logprobs(update) if self._wants_logprobs else None,
            "finish_reason": update.finish_reason,
            **self.prompt_fields(update),
        }

    def _logprobs(self, update: ChoiceUpdate) -> JsonObject:
        index, offsets = update.index, []
        echo = next((event for event in update.events if isinstance(event, Echo)), None)
        if echo:
            self._offsets[index] = len(echo.text)
        for entry in update.logprobs:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].decode(entry.bytes))
        columns = _columns(update.logprobs, offsets)
        if echo:
            return {name: start + columns[name] for name, start in self._echo_columns(echo).items()}
        return columns


def _echo_columns(num_alternatives: int, echo: Echo) -> JsonObject:
    """The text lacks what the tokenizer added to it, a BOS or a leading space, and the offsets skip that."""
    decoder = _Utf8Decoder("replace")
    offsets = []
    offset = 0
    for entry in echo.logprobs:
        offsets.append(offset)
        piece = decoder.decode(entry.bytes)
        spellings = (piece, piece.removeprefix(" "))
        offset += next((len(each) for each in spellings if echo.text.startswith(each, offset)), 0)
    return _columns(echo.logprobs, offsets, num_alternatives)


def _columns(entries: Sequence[TokenLogprob], offsets: list[int], count: int | None = None) -> JsonObject:
    return {
        "tokens": [entry.token for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [
            None if entry.logprob is None else encoded(_alternatives(entry, count)) for entry in entries
        ],
        "text_offset": offsets,
    }


def _alternatives(entry: TokenLogprob, count: int | None) -> dict[str, float | None]:
    """The likeliest tokens and the chosen one. Of two that are spelled alike, the likelier stays."""
    alternatives: dict[str, float | None] = {}
    for candidate in (*islice(entry.top_logprobs, count), entry):
        alternatives.setdefault(candidate.token, candidate.logprob)
    return alternatives
