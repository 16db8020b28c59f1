"""What a request asks of generation."""

import math
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from radixserve.engine.errors import RequestError

MAX_CHOICES = 64
MAX_LOGPROBS = 20
MAX_PHRASES = 256
MAX_PHRASE_LENGTH = 1024

_INTEGER_RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (0, math.inf),
    "min_tokens": (0, math.inf),
    "n": (1, MAX_CHOICES),
    "top_k": (-1, math.inf),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
_REAL_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


@dataclass(frozen=True)
class Grammar:
    """A shape that the reply must have.

    `source` is a JSON schema as a dict, a regular expression, a list of strings to choose from, or a
    grammar in Lark or GBNF notation.
    """

    kind: Literal["json_schema", "regex", "choice", "grammar"]
    source: Any


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate.

    `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty` default to the model's generation
    config. Without `max_tokens`, a reply may fill the context.
    """

    max_tokens: int | None = None
    min_tokens: int = 0
    n: int = 1
    temperature: float | None = None
    top_k: int | None = None  # 0 and -1 keep every token
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    bad_words: str | Sequence[str] = ()
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives to list beside each token
    prompt_logprobs: int | None = None
    grammar: Grammar | None = None

    def __post_init__(self) -> None:
        for name, bounds in _INTEGER_RANGES.items():
            _check_number(name, getattr(self, name), numbers.Integral, *bounds)
        for name, bounds in _REAL_RANGES.items():
            _check_number(name, getattr(self, name), numbers.Real, *bounds)
        for bias in self.logit_bias.values():
            _check_number("logit_bias", bias, numbers.Real, -100, 100)
        for name in ("stop", "bad_words"):
            object.__setattr__(self, name, _checked_phrases(name, getattr(self, name)))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens", f"must be at most max_tokens ({self.max_tokens})")


def _check_number(name: str, value: Any, kind: type, lowest: float, highest: float) -> None:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if value is None or (is_number and lowest <= value <= highest):
        return
    noun = "an integer" if kind is numbers.Integral else "a number"
    bounds = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
    raise RequestError(name, f"must be {noun} {bounds}, not {reprlib.repr(value)}")


def _checked_phrases(name: str, value: str | Sequence[str] | None) -> tuple[str, ...]:
    phrases = (value,) if isinstance(value, str) else tuple(value or ())
    if len(phrases) > MAX_PHRASES:
        raise RequestError(name, f"takes at most {MAX_PHRASES} strings, not {len(phrases)}")
    if not all(isinstance(phrase, str) and len(phrase) <= MAX_PHRASE_LENGTH for phrase in phrases):
        raise RequestError(name, f"takes strings of at most {MAX_PHRASE_LENGTH} characters")
    return tuple(phrase for phrase in phrases if phrase)
