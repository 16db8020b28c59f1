"""Compiles grammars with llguidance, which is imported when the first one arrives."""

import functools
import json
import subprocess
import sys
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from radixserve.engine.sampling import grammar_trial
from radixserve.engine.sampling.matcher import Matcher
from radixserve.engine.text.tokenizer import Tokenizer
from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.params import Grammar

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_GRAMMAR_CHARACTERS = 256 * 1024
# One space after a comma or a colon, and nowhere else: models can't loop on whitespace, and whole runs
# of punctuation and keys are forced, which is what lets the engine jump over them.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TRIAL_WALL_SECONDS = 10


class GrammarCompiler:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._eos_token_ids = sorted(eos_token_ids)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, definition: str) -> Matcher:
        """`definition` comes from `define_grammar`."""
        from llguidance import LLMatcher, LLParserLimits

        vocabulary = self._load_vocabulary()
        compiled = LLMatcher(vocabulary, definition, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher = Matcher(compiled, vocabulary, self._tokenizer)
        # Some faults show only in the first mask. Jumps and drafts roll back, which some Lark options forbid.
        allowed = int.from_bytes(matcher.allowed_tokens() or b"", "little")
        matcher.allowed_tokens([max(0, allowed.bit_length() - 1)])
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


def define_grammar(grammar: Grammar, tenant: str) -> str:
    """A form of the grammar that any process may safely compile."""
    try:
        return _tried_definition(*_notation_and_text(grammar), tenant)
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError("grammar", str(error)[:500]) from error


def _notation_and_text(grammar: Grammar) -> tuple[str, str]:
    source = grammar.source
    text = source if isinstance(source, str) else json.dumps(source, ensure_ascii=False)
    text.encode()  # refuses a lone surrogate
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"has {len(text)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
    match grammar.kind:
        case "json_schema":
            if not isinstance(schema := json.loads(text), dict):
                raise ValueError("a JSON schema must be an object")
            # A schema's own "x-guidance" options could otherwise bring unbounded whitespace back.
            return "json_schema", json.dumps({**schema, "x-guidance": JSON_LAYOUT})
        case "choice":
            if not (isinstance(source, list | tuple) and source and all(isinstance(s, str) for s in source)):
                raise ValueError("a choice needs a list of one or more strings")
            choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in source)
            return "lark", f"start: CHOICE\nCHOICE: {choices}"
        case "regex" | "grammar" if isinstance(source, str):
            return grammar.kind, source
    raise ValueError("must be a json_schema, a choice, or the text of a regex or a grammar")


@functools.lru_cache(maxsize=128)
def _tried_definition(notation: str, text: str, _tenant: str) -> str:
    """llguidance's form of a grammar that is known to compile quickly and without a crash.

    It is remembered by tenant, or a quick reply would tell that another tenant has sent this grammar.
    """
    command = [sys.executable, "-P", grammar_trial.__file__]
    try:
        trial = subprocess.run(
            command,
            input=json.dumps([notation, text]),
            capture_output=True,
            text=True,
            timeout=_TRIAL_WALL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"took more than {_TRIAL_WALL_SECONDS} s to compile") from None
    if trial.returncode or not trial.stdout:
        limits = f"nested too deeply, or needs more than {grammar_trial.CPU_SECONDS} s of CPU to compile"
        raise ValueError(f"is too complex: it is {limits}")
    result: dict[str, str] = json.loads(trial.stdout)
    if "error" in result:
        raise ValueError(result["error"])
    return result["definition"]
