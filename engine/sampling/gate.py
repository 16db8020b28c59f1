"""Decides where in a reply its grammar applies: after the reasoning, and if it is lazy, from a trigger on.

It also ends reasoning that has spent its budget. Text before the grammar's start needs no mask, so it is
what the model would have written without one.
"""

import re
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

from radixserve.engine.sampling.grammar import CallGrammar
from radixserve.engine.sampling.matcher import Constraint, Jump, Matcher
from radixserve.engine.text.reasoning import bare_tag
from radixserve.engine.text.tokenizer import Tokenizer
from radixserve.engine.types.params import SamplingParams

_CLOSING_PUNCTUATION = re.compile(rb"(?<=\w)\W+\Z")


class _Phase(Enum):
    UNDECIDED = auto()  # whether it opens a block of reasoning
    REASONING = auto()
    CLOSING = auto()  # the rest of the closing tag is forced
    LEADING = auto()  # the answer may yet start with a leading trigger
    WAITING = auto()  # for a trigger
    SHAPED = auto()
    FREE = auto()


class _State(NamedTuple):
    phase: _Phase
    text: bytes = b""  # the latest, as far as it may be part of a tag
    num_tokens: int = 0  # of reasoning
    token_ids: tuple[int, ...] = ()  # CLOSING: to be forced. Otherwise: what the grammar has yet to consume


class _Gate:
    """A request's transitions between phases. It keeps no state, so it holds along any draft."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._budget = params.thinking_token_budget
        calls = params.grammar if isinstance(params.grammar, CallGrammar) else CallGrammar("grammar", "")
        self._triggers = [*map(self._cue, calls.triggers)]
        self._leading_triggers = tuple(map(_stem, calls.leading_triggers))
        self.checks_stops = calls.checks_stops
        self.shapes_answer = params.grammar is not None and not (self._triggers or self._leading_triggers)
        opening, closing = params.reasoning_tags or ("", "")
        self._opening, self._opening_ids = bare_tag(opening).encode(), tuple(tokenizer.spell(opening))
        self._closing, self._spaced_closing = bare_tag(closing).encode(), closing.encode()
        first = tokenizer.spell(bare_tag(closing))[:1]
        is_marked = first and first[0] in tokenizer.marker_ids
        self._closing_cue = tokenizer.token_bytes(first[0]) if is_marked else _stem(bare_tag(closing))
        self._mask_bytes = 4 * -(-tokenizer.vocab_size // 32)
        self._without_eos = self._mask((1 << tokenizer.vocab_size) - 1 - sum(1 << i for i in eos_token_ids))

    def start(self, grammar: Matcher | None) -> _State:
        if self._opening:
            return _State(_Phase.UNDECIDED)
        return self._reason(b"", 0, grammar) if self._closing else self._answer(b"", grammar)

    def step(self, state: _State, token_id: int, grammar: Matcher | None) -> _State:
        """The `grammar` is at its start, and is left there."""
        added = self._tokenizer.token_bytes(token_id)
        text, token_ids = state.text + added, (*state.token_ids, token_id)
        match state.phase:
            case _Phase.UNDECIDED if self.shapes_answer:
                if token_ids == self._opening_ids:
                    return self._reason(b"", 0, grammar)
                may_open = token_ids == self._opening_ids[: len(token_ids)]
                return _State(_Phase.UNDECIDED if may_open else _Phase.SHAPED, token_ids=token_ids)
            case _Phase.UNDECIDED:
                if (text := text.lstrip()).startswith(self._opening):
                    return self._reason(text.removeprefix(self._opening), 0, grammar)
                may_open = self._opening.startswith(text)
                return _State(_Phase.UNDECIDED, text) if may_open else self._answer(text, grammar)
            case _Phase.REASONING:
                return self._reason(text, state.num_tokens + 1, grammar)
            case _Phase.CLOSING:
                rest = state.token_ids[1:]
                return state._replace(token_ids=rest) if rest else self._answer(b"", grammar)
            case _Phase.LEADING:
                return self._answer(text, grammar)
            case _Phase.WAITING:
                return self._wait(text, len(state.text), grammar)
            case _Phase.SHAPED:
                return state._replace(token_ids=token_ids)
        return state

    def allowed_tokens(self, state: _State, grammar: Matcher | None) -> bytes | None:
        if state.phase is _Phase.CLOSING:
            return self._mask(1 << state.token_ids[0])
        if grammar and state.phase is _Phase.SHAPED:
            return grammar.allowed_tokens(state.token_ids)
        if not (grammar and self.shapes_answer):
            return None
        if state.phase is _Phase.REASONING:
            return self._without_eos
        allowed = int.from_bytes(grammar.allowed_tokens(state.token_ids) or b"", "little")
        return self._mask(allowed | 1 << self._opening_ids[len(state.token_ids)])

    def _reason(self, text: bytes, num_tokens: int, grammar: Matcher | None) -> _State:
        if self.shapes_answer and (start := text.rfind(self._closing_cue)) >= 0:
            ending = self._spaced_closing[self._spaced_closing.index(self._closing) :]
            if ending.startswith(text[start:]):
                return self._force(ending[len(text) - start :], grammar)
        _, closing, answer = text.partition(self._closing)
        if closing:
            return self._answer(answer, grammar)
        if self._budget is None or num_tokens < self._budget:
            return _State(_Phase.REASONING, text[-len(self._spaced_closing) :], num_tokens)
        rests = (
            tag[length:]
            for tag in (self._closing, self._spaced_closing)
            for length in range(len(tag) - 1, 0, -1)
            if text.endswith(tag[:length])
        )
        return self._force(next(rests, self._spaced_closing), grammar)

    def _force(self, text: bytes, grammar: Matcher | None) -> _State:
        token_ids = self._spell(text)
        return _State(_Phase.CLOSING, token_ids=token_ids) if token_ids else self._answer(b"", grammar)

    def _answer(self, text: bytes, grammar: Matcher | None) -> _State:
        """`text` is all of the answer so far."""
        text = text.lstrip()
        if grammar is None:
            return _State(_Phase.FREE)
        if self.shapes_answer or (
            text.startswith(self._leading_triggers) and grammar.accepts(self._spell(text))
        ):
            return _State(_Phase.SHAPED, token_ids=self._spell(text))
        if any(trigger.startswith(text) for trigger in self._leading_triggers):
            return _State(_Phase.LEADING, text)
        return self._wait(text, 0, grammar)

    def _wait(self, text: bytes, num_searched: int, grammar: Matcher | None) -> _State:
        starts = (text.find(each, max(0, num_searched - len(each) + 1)) for each in self._triggers)
        for start in sorted(starts):
            if start >= 0 and grammar and grammar.accepts(token_ids := self._spell(text[start:])):
                return _State(_Phase.SHAPED, token_ids=token_ids)
        return _State(_Phase.WAITING, text[-max(map(len, self._triggers), default=1) :])

    def _cue(self, trigger: str) -> bytes:
        ends_marked = self._tokenizer.spell(trigger)[-1] in self._tokenizer.marker_ids
        return trigger.encode() if ends_marked else _stem(trigger)

    def _spell(self, text: bytes) -> tuple[int, ...]:
        return tuple(self._tokenizer.spell(text.decode(errors="replace")))

    def _mask(self, bits: int) -> bytes:
        return (bits & ((1 << 8 * self._mask_bytes) - 1)).to_bytes(self._mask_bytes, "little")


def _stem(tag: str) -> bytes:
    """A tag up to its last letter. A token may join the punctuation after that with text that is wrong."""
    return _CLOSING_PUNCTUATION.sub(b"", tag.encode())


class _GatedMatcher:
    """Follows one reply through the gate, and then through the grammar."""

    def __init__(self, gate: _Gate, grammar: Matcher | None, state: _State) -> None:
        self._gate = gate
        self._grammar = grammar
        self._shaping: Matcher | None = None  # the grammar, once it has taken over
        self._num_shaped = 0  # tokens since then, which alone may be rolled back
        self._enter(state)

    @property
    def is_complete(self) -> bool:
        return self._shaping is not None and self._shaping.is_complete

    @property
    def error(self) -> str:
        return self._grammar.error if self._grammar else ""

    @property
    def batchable(self) -> Matcher | None:
        return self._shaping and self._shaping.batchable

    def copy(self) -> "_GatedMatcher":
        """Of one that has consumed nothing."""
        return _GatedMatcher(self._gate, self._grammar and self._grammar.copy(), self._state)

    def allowed_tokens(self, drafted: Sequence[int] = ()) -> bytes | None:
        if self._shaping:
            return self._shaping.allowed_tokens(drafted)
        state = self._state
        for token_id in drafted:
            state = self._gate.step(state, token_id, self._grammar)
        return self._gate.allowed_tokens(state, self._grammar)

    def consume(self, token_id: int) -> None:
        if self._shaping:
            self._shaping.consume(token_id)
            self._num_shaped += 1
        else:
            self._enter(self._gate.step(self._state, token_id, self._grammar))

    def roll_back(self, num_tokens: int) -> None:
        assert self._shaping
        self._shaping.roll_back(num_tokens)
        self._num_shaped -= num_tokens

    def could_end_with(self, num_replaced: int, replacement: bytes) -> bool:
        if not (self._gate.shapes_answer and self._gate.checks_stops):
            return True
        if self._shaping is None or num_replaced > self._num_shaped:
            return False
        return self._shaping.could_end_with(num_replaced, replacement)

    def find_jump(self, reply_tail: Sequence[int]) -> Jump:
        if self._shaping:
            return self._shaping.find_jump(reply_tail[max(0, len(reply_tail) - self._num_shaped) :])
        return Jump(0, list(self._state.token_ids) if self._state.phase is _Phase.CLOSING else [])

    def _enter(self, state: _State) -> None:
        if state.phase is _Phase.SHAPED and self._grammar:
            self._shaping = self._grammar
            for token_id in state.token_ids:
                self._grammar.consume(token_id)
            state = _State(_Phase.SHAPED)
        self._state = state


def behind_gate(
    grammar: Matcher | None, params: SamplingParams, tokenizer: Tokenizer, eos_token_ids: Collection[int]
) -> Constraint | None:
    """What a reply is held to: the plain grammar, if that applies from the first token."""
    has_gate = isinstance(params.grammar, CallGrammar) or (
        params.reasoning_tags and (grammar or params.thinking_token_budget is not None)
    )
    if not has_gate:
        return grammar
    gate = _Gate(params, tokenizer, eos_token_ids)
    return _GatedMatcher(gate, grammar, gate.start(grammar))
