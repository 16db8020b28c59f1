"""What the engine says about a request as it runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FinishReason = Literal["stop", "length"]
GRAMMAR_FAILURE = "the grammar can't go on"  # starts the one error that is the request's own doing
ADAPTER_FAILURE = "the adapter can't be loaded"


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log-probability under the model, before temperature, penalties or filters."""

    token_id: int
    bytes: bytes
    logprob: float | None  # finite; None for a prompt's first token, which nothing predicts
    top_logprobs: Sequence["TokenLogprob"] = ()
    rank: int | None = None  # of a prompt's token: 1 if it was the likeliest

    @property
    def token(self) -> str:
        """The token's text, with bytes that are only part of a character written as escapes."""
        return self.bytes.decode(errors="backslashreplace")


@dataclass(frozen=True, slots=True)
class Alternatives(Sequence[TokenLogprob]):
    """The likeliest tokens, as columns. An object for each would fill the steps with garbage collections."""

    token_ids: tuple[int, ...]
    spellings: tuple[bytes, ...]
    logprobs: tuple[float, ...]

    def __len__(self) -> int:
        return len(self.token_ids)

    def __iter__(self) -> Iterator[TokenLogprob]:
        return map(TokenLogprob, self.token_ids, self.spellings, self.logprobs)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]


@dataclass(slots=True)
class ChoiceDelta:
    """What one choice has added since its last delta."""

    index: int
    token_ids: list[int] = field(default_factory=list)
    decoded_text: str = ""
    logprobs: list[TokenLogprob] | None = None
    finish_reason: FinishReason | None = None
    # A grammar's jump may retokenize tokens that were already sent. `token_ids` then replaces that many of
    # them, and `extra_prefix` is the part of the new spelling that the reader hasn't seen.
    num_replaced_tokens: int = 0
    extra_prefix: str = ""
    stop_string: str | None = None  # that ended the choice

    @property
    def text(self) -> str:
        """The text to append to the reply."""
        return self.extra_prefix + self.decoded_text


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # prompt tokens that weren't computed for this request
    completion_tokens: int  # over all choices
    queue_seconds: float  # from arrival until first scheduled
    prefill_seconds: float  # from then until the first token
    decode_seconds: float  # from then until the end
    pinned_tokens: int = 0  # of the prompt; 0 if no pin was asked for or the quota is used up
    accepted_draft_tokens: int = 0
    rejected_draft_tokens: int = 0


@dataclass(slots=True)
class RequestStreamOutput:
    """One message of a request's stream. The last has no choices, and either `usage` or `error`."""

    request_id: str
    choices: list[ChoiceDelta] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] | None = None  # whole, in the request's first message
    usage: Usage | None = None
    error: str | None = None
    vector: "NDArray[np.float32] | None" = None  # all that a request with `PoolingParams` gives
