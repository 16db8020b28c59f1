"""Structured output, on llguidance, which is imported when the first grammar arrives."""

import json
import threading
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from radixserve.engine.errors import RequestError
from radixserve.engine.params import Grammar
from radixserve.engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_CHARACTERS = 256 * 1024
MAX_RESPELLED_TOKENS = 4
# One space after a comma or a colon, and nowhere else: models can't loop on whitespace, and whole runs
# of punctuation and keys are forced, which is what lets the engine jump over them.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Jump(NamedTuple):
    num_replaced: int  # tokens at the end of the reply
    token_ids: list[int]  # their new spelling, running on into the forced text


class Matcher:
    """Follows one reply through a grammar."""

    def __init__(self, matcher: "LLMatcher", vocabulary: "LLTokenizer", tokenizer: Tokenizer) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    @property
    def error(self) -> str:
        """Why the grammar can't go on, if it can't."""
        return self._matcher.get_error().strip()[:500]

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._vocabulary, self._tokenizer)

    def allowed_tokens(self, drafted: Sequence[int] = ()) -> bytes | None:
        """A bit per token id, least significant first. None if the reply can't go on after `drafted`."""
        if not drafted:
            return self._matcher.compute_bitmask()
        num_consumed = self._matcher.try_consume_tokens(list(drafted))
        goes_on = num_consumed == len(drafted) and not self.is_complete
        mask = self._matcher.compute_bitmask() if goes_on else None
        self.roll_back(num_consumed)
        return mask

    def consume(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)

    def roll_back(self, num_tokens: int) -> None:
        self._matcher.rollback(num_tokens)

    def find_jump(self, reply_tail: Sequence[int]) -> Jump:
        """The tokens that the grammar forces next, spelled as the tokenizer would spell them in context."""
        forced = self._matcher.compute_ff_tokens()
        spliced = [*reply_tail, *forced]
        if forced and self._tokenizer.special_ids.isdisjoint(spliced):
            text = self._tokenizer.join_bytes(spliced)
            respelled = self._vocabulary.tokenize_bytes(text)
            is_plain = self._tokenizer.special_ids.isdisjoint(respelled)
            if is_plain and self._tokenizer.join_bytes(respelled) == text:
                kept = 0
                while kept < len(reply_tail) and respelled[kept] == reply_tail[kept]:
                    kept += 1
                return Jump(len(reply_tail) - kept, respelled[kept:])
        return Jump(0, forced)


class GrammarCompiler:
    """Safe to use from several threads. llguidance's fuel limits bound the time that a grammar can take."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._eos_token_ids = sorted(eos_token_ids)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, grammar: Grammar) -> Matcher:
        from llguidance import LLMatcher, LLParserLimits

        vocabulary = self._load_vocabulary()
        limits = LLParserLimits(verbose_errors=False)
        compiled = LLMatcher(vocabulary, _definition(grammar), log_level=0, limits=limits)
        matcher = Matcher(compiled, vocabulary, self._tokenizer)
        matcher.allowed_tokens()  # some faults show only in the first mask
        if matcher.error:
            raise RequestError("grammar", matcher.error)
        return matcher

    def _load_vocabulary(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        with self._lock:
            if self._vocabulary is None:
                try:
                    self._vocabulary = from_tokenizer(
                        self._tokenizer.pretrained, self._tokenizer.vocab_size, self._eos_token_ids or None
                    )
                except ValueError as error:
                    raise RequestError("grammar", f"unsupported with this tokenizer: {error}") from error
            return self._vocabulary


def _definition(grammar: Grammar) -> str:
    from llguidance import LLMatcher, grammar_from

    source = grammar.source
    try:
        text = source if isinstance(source, str) else json.dumps(source, ensure_ascii=False)
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"has {len(text)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
        if grammar.kind == "json_schema":
            # A schema's own "x-guidance" options could otherwise bring unbounded whitespace back.
            schema = json.loads(text)
            if not isinstance(schema, dict):
                raise ValueError("a JSON schema must be an object")
            return LLMatcher.grammar_from_json_schema(json.dumps({**schema, "x-guidance": JSON_LAYOUT}))
        if grammar.kind == "choice":
            if not (isinstance(source, list | tuple) and source and all(isinstance(s, str) for s in source)):
                raise ValueError("a choice needs a list of one or more strings")
            choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in source)
            return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}")
        if not isinstance(source, str):
            raise ValueError(f"a {grammar.kind} must be a string")
        return grammar_from(grammar.kind, text)
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError("grammar", str(error)[:500]) from error
