"""A request that has been tokenized and checked, and is ready to schedule."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radixserve.engine.lora.library import AdapterUse
from radixserve.engine.multimodal.encoder import ImageEncoder
from radixserve.engine.multimodal.prompt_images import mark_images
from radixserve.engine.requests.ngram_index import NgramIndex
from radixserve.engine.sampling.beam_search import BeamSettings
from radixserve.engine.sampling.decoding_rules import DecodingRules
from radixserve.engine.sampling.grammar import Definition
from radixserve.engine.sampling.logits_processors import LogitsProcessors
from radixserve.engine.sampling.matcher import Constraint
from radixserve.engine.scheduler.token_layout import TokenLayout
from radixserve.engine.text.stop_strings import StopStrings
from radixserve.engine.types.data import ImageData, SizedData, TokenData
from radixserve.engine.types.outputs import FinishReason
from radixserve.engine.types.params import SamplingParams


class ReplySoFar(NamedTuple):
    """Where a choice goes on from, after another engine has begun it."""

    token_ids: list[int]
    num_withdrawn_tokens: int  # further ones that were sent, and will be replaced
    num_sent_characters: int
    finish_reason: FinishReason | None


class EncoderInput(NamedTuple):
    values: NDArray[Any]  # token ids, or audio features
    length: int  # of the encoder's output
    size: int  # the positions that it takes at the start of the sequence


class Pooling(NamedTuple):
    rows: range  # the positions whose states make the vector
    is_whole: bool  # as a `Sequence` has it
    dimensions: int | None
    finish: Literal["normalize", "softmax", "sigmoid", None]

    def finished(self, vector: NDArray[np.float32]) -> NDArray[np.float32]:
        values = vector[: self.dimensions].astype(np.float64)
        if self.finish == "normalize":
            values /= max(np.sqrt(np.square(values).sum()), 1e-12)
        elif self.finish:
            values = np.exp(
                values
                - (np.logaddexp.reduce(values) if self.finish == "softmax" else np.logaddexp(values, 0))
            )
        return values.astype(np.float32)


@dataclass(frozen=True, eq=False, slots=True)
class Request:
    request_id: str
    prompt_ids: list[int]
    params: SamplingParams  # with the model's defaults filled in
    seed: int  # the caller's, or a random one
    max_length: int  # of the prompt and the reply together
    tenant: str
    salt: int
    ending_token_ids: frozenset[int]
    stop_strings: StopStrings
    processors: LogitsProcessors
    grammar_definition: Definition | None
    family: str  # the same for the prompts of one call, so that a replica can reuse their matcher
    matcher: Constraint | None  # at the grammar's start; each choice follows a copy
    predicted_ids: list[int]  # the caller's prediction or draft
    ngram_index: NgramIndex | None  # of the prediction, or else of the prompt if a drafter looks there
    edits_logits: bool
    reads_reply: bool  # whether a step depends on more of the reply than the device can supply
    arrival_time: float = field(default_factory=time.monotonic)
    images: Mapping[int, ImageData] = field(default_factory=dict)  # by the position of their first token
    image_encoder: ImageEncoder | None = None
    layout: TokenLayout | None = None
    distinct_prompt_ids: NDArray[np.int64] | None = None  # for a repetition penalty
    boundaries: tuple[int, ...] = ()  # as a `Sequence` has them
    replies_so_far: Sequence[ReplySoFar] = ()  # for each choice of a request that is resumed
    beams: BeamSettings | None = None
    pooling: Pooling | None = None
    encoder_input: EncoderInput | None = None
    rules: DecodingRules | None = None
    adapter: AdapterUse | None = None

    @property
    def decoder_start(self) -> int:
        return self.encoder_input.size if self.encoder_input else 0

    @property
    def num_prompt_tokens(self) -> int:
        """As the caller counts them. With an encoder, they are its own."""
        return self.encoder_input.length if self.encoder_input else len(self.prompt_ids)

    @property
    def given_ids(self) -> list[int]:
        """The prompt without the padding and the decoder's start that follow an encoder's input."""
        return self.prompt_ids[: self.encoder_input.length] if self.encoder_input else self.prompt_ids

    @property
    def warnings(self) -> list[str]:
        """What the request asks for that won't be enforced."""
        return list(self.grammar_definition.warnings) if self.grammar_definition else []

    def data(self) -> list[SizedData]:
        """The prompt, piece by piece."""
        pieces: list[SizedData] = []
        start = 0
        for position, image in self.images.items():
            pieces += [TokenData(self.prompt_ids[start:position]), image]
            start = position + len(image)
        return [*pieces, TokenData(self.prompt_ids[start:])]

    def cache_keys(self) -> list[int]:
        """The prompt as the prefix cache knows it."""
        keys = list(self.prompt_ids)
        mark_images(keys, 0, self.images)
        if self.adapter:
            self.adapter.mark(keys, 0)
        return keys


def salt_of(tenant: str, cache_salt: str | None) -> int:
    """Part of the disk cache's format. No text holds the byte 0xff, so no `cache_salt` forges a tenant."""
    parts = [] if cache_salt is None else [cache_salt.encode(errors="surrogatepass")]
    if tenant:
        parts = [b"", tenant.encode(errors="surrogatepass"), *parts]
    return int.from_bytes(hashlib.sha256(b"\xff".join(parts)).digest()) if parts else 0
