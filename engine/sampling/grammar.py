"""Compiles grammars with llguidance, which is imported when the first one arrives."""

import functools
import json
import re
import subprocess
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from radixserve.engine.sampling.matcher import Matcher
from radixserve.engine.sampling.notations import trial
from radixserve.engine.sampling.notations.backend import ArgumentSyntax, SchemaSource, Source, parser_limits
from radixserve.engine.text.tokenizer import Tokenizer
from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.params import Grammar

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_GRAMMAR_CHARACTERS = 256 * 1024
_TRIAL_WALL_SECONDS = 20
_TOKEN_NAME = re.compile(r"<[^<>\n]{1,100}>")
_TOKEN_NUMBERS = re.compile(r"<\[([0-9^*][0-9,-]*)")


@dataclass(frozen=True)
class GrammarWithSchemas(Grammar):
    """Lark that refers to JSON schemas as @schema_0, @schema_1 and so on. Each has a label for messages."""

    schemas: Mapping[str, Grammar] = field(default_factory=dict)


@dataclass(frozen=True)
class CallGrammar(GrammarWithSchemas):
    """With triggers it is lazy: the reply is free until it holds one, and the grammar matches from there."""

    triggers: tuple[str, ...] = ()
    leading_triggers: tuple[str, ...] = ()  # that count only at the answer's start
    checks_stops: bool = True  # false if whoever parses the reply tells whether a stop has cut it short


@dataclass(frozen=True)
class Arguments(Grammar):
    """The JSON schema of a tool's arguments."""

    syntax: ArgumentSyntax | None = None
    lark_by_property: Mapping[str, str] = field(default_factory=dict)  # grammars for strings
    is_optional: bool = False  # whether a schema that is malformed gives only a warning


class Definition(NamedTuple):
    text: str  # llguidance's form of a grammar, which any process may safely compile
    warnings: tuple[str, ...]  # what it doesn't enforce


class GrammarCompiler:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._eos_token_ids = sorted(eos_token_ids)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()

    def define(self, grammar: Grammar, tenant: str) -> Definition:
        try:
            outcome = _tried_definition(json.dumps(self._source(grammar)), tenant)
        except (ValueError, TypeError, RecursionError) as error:
            raise RequestError("grammar", str(error)[:1000]) from error
        if isinstance(outcome, str):
            raise RequestError("grammar", outcome[:1000])
        return outcome

    def compile(self, definition: Definition) -> Matcher:
        from llguidance import LLMatcher

        vocabulary = self._load_vocabulary()
        compiled = LLMatcher(vocabulary, definition.text, log_level=0, limits=parser_limits(definition.text))
        # Some faults show only in the first mask. Jumps and drafts roll back, which some Lark options forbid.
        allowed = int.from_bytes(compiled.compute_bitmask(), "little")
        compiled.rollback(compiled.try_consume_tokens([max(0, allowed.bit_length() - 1)]))
        names_tokens = not all(
            each.isdigit() and int(each) in self._tokenizer.marker_ids
            for each in _TOKEN_NUMBERS.findall(definition.text)
        )
        matcher = Matcher(compiled, vocabulary, self._tokenizer, may_retokenize=not names_tokens)
        if matcher.error:
            raise RequestError("grammar", matcher.error)
        return matcher

    def _source(self, grammar: Grammar) -> Source:
        text, schemas = "", grammar.schemas if isinstance(grammar, GrammarWithSchemas) else {}
        match grammar.kind, grammar.source:
            case "json_schema", _:
                schemas = {"": grammar}
            case "choice", choices:
                text = _as_text(choices, MAX_GRAMMAR_CHARACTERS)
                if not (
                    isinstance(choices, list | tuple) and choices and all(isinstance(s, str) for s in choices)
                ):
                    raise ValueError("a choice needs a list of one or more strings")
            case "regex" | "grammar", str():
                text = _as_text(grammar.source, MAX_GRAMMAR_CHARACTERS)
            case _:
                raise ValueError("must be a json_schema, a choice, or the text of a regex or a grammar")
        room, sources = MAX_GRAMMAR_CHARACTERS - len(text), []
        for label, schema in schemas.items():
            own = schema if isinstance(schema, Arguments) else Arguments(schema.kind, schema.source)
            room -= sum(map(len, own.lark_by_property.values()))
            sources.append(
                SchemaSource(
                    label=label,
                    text=_as_text(schema.source, room),
                    strict=schema.strict,
                    syntax=own.syntax,
                    lark_by_property=dict(own.lark_by_property),
                    is_optional=own.is_optional,
                )
            )
            room -= len(sources[-1]["text"])
        token_ids = self._named_tokens(text) if grammar.kind == "grammar" and not schemas else {}
        for syntax in {each["syntax"] for each in sources if each["syntax"]}:
            token_ids |= self._tokenizer.markers_in("".join(map(str, syntax)))
        return Source(
            kind=grammar.kind,
            text=text,
            schemas=sources,
            token_ids=token_ids,
            eos_token_ids=self._eos_token_ids,
        )

    def _named_tokens(self, text: str) -> dict[str, int]:
        encode = self._tokenizer.encode
        spellings = {name: encode(name, add_special_tokens=False) for name in _TOKEN_NAME.findall(text)}
        return {name: token_ids[0] for name, token_ids in spellings.items() if len(token_ids) == 1}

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


def _as_text(source: Any, room: int) -> str:
    """Piece by piece, so that a huge value is refused before it is written out."""
    pieces = []
    for piece in (
        [source] if isinstance(source, str) else json.JSONEncoder(ensure_ascii=False).iterencode(source)
    ):
        if (room := room - len(piece)) < 0:
            raise ValueError(f"is too long: the limit is {MAX_GRAMMAR_CHARACTERS} characters")
        piece.encode()  # refuses a lone surrogate
        pieces.append(piece)
    return "".join(pieces)


@functools.lru_cache(maxsize=128)
def _tried_definition(source: str, _tenant: str) -> Definition | str:
    """A definition that is known to compile quickly and without a crash, or why there is none.

    It is remembered by tenant, or a quick reply would tell that another tenant has sent this grammar.
    """
    try:
        process = subprocess.run(
            trial.command(), input=source, capture_output=True, text=True, timeout=_TRIAL_WALL_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"took more than {_TRIAL_WALL_SECONDS} s to compile") from None
    if process.returncode:
        limits = f"nested too deeply, or needs more than {trial.CPU_SECONDS} s of CPU to compile"
        return f"is too complex: it is {limits}"
    result = json.loads(process.stdout)
    if "error" in result:
        return str(result["error"])
    return Definition(result["definition"], tuple(result["warnings"]))
