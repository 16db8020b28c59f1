"""Checks of a compiled grammar that need no model: random replies, random sentences and a validator."""

import contextlib
import json
import random
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import numpy as np
import referencing
import regex
from llguidance import gbnf_to_lark as gbnf

from radixserve.engine.sampling.matcher import Matcher
from radixserve.engine.text.tokenizer import Tokenizer

_MAX_REPLY_TOKENS = 3000
_FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = tokenizer.pretrained.eos_token_id
        spellings = [tokenizer.token_bytes(token_id) for token_id in range(tokenizer.vocab_size)]
        self._punctuation, self._closing = (
            [token_id for token_id, text in enumerate(spellings) if len(text) == 1 and text in letters]
            for letters in (b'",:[]{}-.0123456789tfn\\ @', b'"]},')
        )

    def random_reply(self, matcher: Matcher, rng: random.Random) -> str | None:
        """Favours punctuation, and more and more what closes a value. None if the reply doesn't end."""
        token_ids: list[int] = []
        while len(token_ids) < _MAX_REPLY_TOKENS and not matcher.error:
            if matcher.is_complete:
                return self._tokenizer.decode(token_ids, skip_special_tokens=True)
            mask = np.frombuffer(matcher.allowed_tokens() or b"", np.uint8)
            allowed = np.unpackbits(mask, bitorder="little").view(bool)
            closes = rng.random() < min(0.8, 0.15 + len(token_ids) / 400)
            favoured = self._closing if closes else self._punctuation if rng.random() < 0.6 else []
            options = [each for each in favoured if allowed[each]] or np.flatnonzero(allowed)
            if len(options):
                ends = closes and allowed[self.eos_token_id]
                token_ids.append(self.eos_token_id if ends else int(options[rng.randrange(len(options))]))
                matcher.consume(token_ids[-1])
        return None

    def accepts(self, matcher: Matcher, text: str) -> bool:
        """Whether the masks allow the text's tokens, and then its end."""
        for token_id in [*self._tokenizer.encode(text, add_special_tokens=False), self.eos_token_id]:
            if matcher.is_complete:
                return token_id == self.eos_token_id and not matcher.error
            mask = matcher.allowed_tokens()
            if not (mask and mask[token_id // 8] >> token_id % 8 & 1):
                return False
            matcher.consume(token_id)
        return not matcher.error


def violation(schema: dict[str, Any], reply: str) -> str | None:
    """`jsonschema`'s verdict, with exact `multipleOf`, and JavaScript's character classes beside Python's."""

    def multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[Exception]:
        if validator.is_type(value, "number") and Fraction(getattr(value, "text", value)) % Fraction(
            str(step)
        ):
            yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")

    def pattern(validator: Any, expression: str, value: Any, _: Any) -> Iterator[Exception]:
        text = expression.replace("[^]", r"[\s\S]")
        if isinstance(value, str) and not (
            regex.search(text, value) or regex.search(text, value, regex.ASCII)
        ):
            yield jsonschema.ValidationError(f"{value!r} does not match {expression!r}")

    draft = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    exact = jsonschema.validators.extend(draft, {"multipleOf": multiple_of, "pattern": pattern})
    validator = exact(schema, format_checker=_FORMATS, registry=referencing.Registry())  # fetches nothing
    error = next(validator.iter_errors(json.loads(reply, parse_float=_WrittenFloat)), None)
    return error and f"{error.validator} at {error.json_path}: {error.message}"


class _WrittenFloat(float):
    def __init__(self, text: str) -> None:
        self.text = text


def random_sentences(grammar: str, count: int, rng: random.Random) -> list[str]:
    """From llguidance's reading of the GBNF, which shares no code with the engine's."""
    rules = gbnf.GrammarParser().parse(grammar)
    alphabet = "".join(map(chr, [9, 10, *range(32, 127), 0xE9, *range(0x3001, 0x3100), 0x4E00, 0x1F600]))

    def expand(node: Any, depth: int) -> str:
        if depth > 40:
            raise RecursionError
        match node:
            case gbnf.LiteralNode():
                return str(json.loads(f'"{node.value}"', strict=False))
            case gbnf.RegexNode():
                return str(rng.choice(re.findall(node.rx, alphabet)))
            case gbnf.RuleRefNode():
                return expand(rules[node.name].alternatives, depth + 1)
            case gbnf.AlternativeNode():
                return expand(rng.choice(node.alternatives), depth)
            case gbnf.RepetitionNode():
                extra = int(rng.expovariate(0.4 + depth / 4))
                times = min(node.min_times + extra, node.max_times or node.min_times + extra)
                return "".join(expand(node.node, depth) for _ in range(times))
        return "".join(expand(each, depth) for each in node.nodes)

    sentences: list[str] = []
    while len(sentences) < count:
        with contextlib.suppress(RecursionError):
            sentences.append(expand(rules["root"].alternatives, 0))
    return sentences
