"""What a request asks of generation."""

import math
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal

from radixserve.engine.types.errors import RequestError

# Below this, sampling is greedy for all purposes, and dividing by the temperature could overflow.
MIN_TEMPERATURE = 1e-5
MAX_CHOICES = 64
MAX_BEAMS = 32
MAX_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024
MAX_PHRASES = 256
MAX_PHRASE_LENGTH = 1024

_INTEGER_RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (0, math.inf),
    "min_tokens": (0, math.inf),
    "thinking_token_budget": (0, math.inf),
    "n": (1, MAX_CHOICES),
    "best_of": (1, MAX_BEAMS),
    "priority": (-(2**31), 2**31 - 1),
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
    "length_penalty": (-10, 10),
    "pin_seconds": (0, 86_400),
}


@dataclass(frozen=True)
class Grammar:
    """A shape that the reply must have.

    `source` is a JSON schema as a dict, a regular expression, a list of strings to choose from, or a
    grammar in Lark or GBNF notation. With `strict`, a schema is refused unless all of it can be enforced.
    """

    kind: Literal["json_schema", "regex", "choice", "grammar"]
    source: Any
    strict: bool = False


@dataclass(frozen=True)
class Draft:
    """Tokens that the caller expects the reply to start with.

    `distributions` gives, for each token, the sparse distribution that it was drawn from, and turns on
    rejection sampling. `acceptance_threshold` is lossy: a token is accepted as soon as the model gives it
    that share of its probability in the draft.
    """

    token_ids: Sequence[int]
    distributions: Sequence[Mapping[int, float]] | None = None
    acceptance_threshold: float | None = None

    def __post_init__(self) -> None:
        if self.acceptance_threshold is not None:
            _check_number("draft.acceptance_threshold", self.acceptance_threshold, numbers.Real, 1e-9, 1)
        if self.distributions is None:
            return
        if len(self.distributions) != len(self.token_ids):
            counts = f"{len(self.distributions)} for {len(self.token_ids)} tokens"
            raise RequestError("draft.distributions", f"there must be one for each token, not {counts}")
        for index, (token_id, distribution) in enumerate(
            zip(self.token_ids, self.distributions, strict=True)
        ):
            name = f"draft.distributions[{index}]"
            for probability in distribution.values():
                _check_number(name, probability, numbers.Real, 0, 1)
            if not distribution.get(token_id):
                raise RequestError(name, f"gives no probability to the drafted token {token_id}")
            if abs((total := sum(distribution.values())) - 1) > 1e-3:
                raise RequestError(name, f"must sum to 1, not {total:.4f}")


_NOT_WITH_BEAMS = ("temperature", "stop", "grammar", "prediction", "draft")
_OTHER_TYPES: dict[str, type] = {
    "logit_bias": Mapping,
    "bad_words": Sequence,
    "stop": Sequence,
    "reasoning_tags": Sequence,
    "stop_token_ids": Sequence,
    "allowed_token_ids": Sequence,
    "grammar": Grammar,
    "prediction": str,
    "adapter": str,
    "draft": Draft,
}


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
    include_stop_str_in_output: bool = False
    # Around leading reasoning, to which neither `stop` nor `grammar` applies. The first is "" if the prompt
    # opens it. Spaces around a tag are written where the tag is forced, and otherwise don't matter.
    reasoning_tags: tuple[str, str] | None = None
    thinking_token_budget: int | None = None  # the closing tag is forced after this many tokens of reasoning
    stop_token_ids: Sequence[int] = ()
    allowed_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives to list beside each token
    prompt_logprobs: int | None = None
    grammar: Grammar | None = None
    prediction: str | None = None  # text that the reply is expected to repeat much of
    draft: Draft | None = None
    pin_seconds: float = 0  # how long to keep the prompt safe from eviction
    priority: int = 0  # within a tenant, a lower one goes first
    use_beam_search: bool = False
    best_of: int | None = None  # the number of beams, of which the best `n` are returned
    length_penalty: float | None = None  # a beam's score is its logprob over its length to this power
    adapter: str | None = None  # the name of a subfolder of `lora.path`

    def __post_init__(self) -> None:
        for each in fields(self):
            if (value := getattr(self, each.name)) is None:  # as in a request body, None means the default
                default = each.default if each.default_factory is MISSING else each.default_factory()
                object.__setattr__(self, each.name, default)
            elif each.name in _INTEGER_RANGES:
                _check_number(each.name, value, numbers.Integral, *_INTEGER_RANGES[each.name])
            elif each.name in _REAL_RANGES:
                _check_number(each.name, value, numbers.Real, *_REAL_RANGES[each.name])
            elif not isinstance(value, kind := _OTHER_TYPES.get(each.name, object)):
                raise RequestError(each.name, f"must be a {kind.__name__}, not {reprlib.repr(value)}")
        for name in ("logit_bias", "stop_token_ids"):
            if (count := len(getattr(self, name))) > MAX_LISTED_TOKENS:
                raise RequestError(name, f"takes at most {MAX_LISTED_TOKENS} tokens, not {count}")
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError("allowed_token_ids", "must not be empty")
        for bias in self.logit_bias.values():
            _check_number("logit_bias", bias, numbers.Real, -100, 100)
        for name in ("stop", "bad_words"):
            object.__setattr__(self, name, _checked_phrases(name, getattr(self, name)))
        if (tags := self.reasoning_tags) is not None and not ([*map(type, tags)] == [str, str] and tags[1]):
            raise RequestError("reasoning_tags", "must be an opening and a closing tag")
        if self.prediction and self.draft:
            raise RequestError("draft", "give either a draft or a prediction, not both")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens", f"must be at most max_tokens ({self.max_tokens})")
        self._check_beams()

    def _check_beams(self) -> None:
        if not self.use_beam_search:
            for name, neutral in (("best_of", self.n), ("length_penalty", 1)):
                if getattr(self, name) not in (None, neutral):
                    raise RequestError(name, "needs use_beam_search")
        elif self.n > (self.best_of or MAX_BEAMS):
            raise RequestError("n", f"must be at most the number of beams, {self.best_of or MAX_BEAMS}")
        elif given := [name for name in _NOT_WITH_BEAMS if getattr(self, name)]:
            raise RequestError(given[0], "doesn't go with use_beam_search")
        elif self.logprobs is not None or self.prompt_logprobs is not None:
            raise RequestError("logprobs", "don't go with use_beam_search")
        elif self.thinking_token_budget is not None:
            raise RequestError("thinking_token_budget", "doesn't go with use_beam_search")


def _check_number(name: str, value: Any, kind: type, lowest: float, highest: float) -> None:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if is_number and lowest <= value <= highest:
        return
    noun = "an integer" if kind is numbers.Integral else "a number"
    bounds = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
    raise RequestError(name, f"must be {noun} {bounds}, not {reprlib.repr(value)}")


def _checked_phrases(name: str, value: str | Sequence[str]) -> tuple[str, ...]:
    phrases = (value,) if isinstance(value, str) else tuple(value)
    if len(phrases) > MAX_PHRASES:
        raise RequestError(name, f"takes at most {MAX_PHRASES} strings, not {len(phrases)}")
    if not all(isinstance(phrase, str) and len(phrase) <= MAX_PHRASE_LENGTH for phrase in phrases):
        raise RequestError(name, f"takes strings of at most {MAX_PHRASE_LENGTH} characters")
    return tuple(phrase for phrase in phrases if phrase)
