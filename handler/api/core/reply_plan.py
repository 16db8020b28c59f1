"""How a reply to a conversation is held to its shape and taken apart: reasoning, answer and calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from radixserve.engine.text.reasoning import ReasoningParser
from radixserve.engine.types.data import Data, TextData
from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.params import Grammar, SamplingParams
from radixserve.handler.api.core.call_grammar import call_grammar
from radixserve.handler.api.core.conversation import Conversation
from radixserve.handler.api.core.events import EventParser
from radixserve.handler.api.core.template import ChatTemplate
from radixserve.handler.api.core.tools import Function, ToolPolicy
from radixserve.handler.api.parsers.formats import HERMES, CallFormat

_UNKNOWN_FORMAT = "this model's format of tool calls is unknown, so only calls in Hermes' are recognised"


@dataclass(frozen=True)
class ReplyPlan:
    prompt: Sequence[Data]
    params: SamplingParams
    field: str  # to blame for the grammar
    tools: ToolPolicy | None
    call_format: CallFormat
    takes_bare_json: bool
    warning: str = ""
    has_fallback: bool = False  # whether another plan follows, for when the grammar is refused

    def parser(self, splits_reasoning: bool) -> EventParser:
        tags = self.params.reasoning_tags if splits_reasoning else None
        call_format = self.call_format if splits_reasoning or self.tools else HERMES
        return EventParser(
            None, tags and ReasoningParser(*tags), self.tools, call_format, self.takes_bare_json
        )


def plan_reply(
    template: ChatTemplate,
    chat: Conversation,
    prompt: Sequence[Data],
    params: SamplingParams,
    tools: ToolPolicy | None,
    field: str,
) -> Iterator[ReplyPlan]:
    """The plans to try in turn. `field` asks for the grammar of `params`, if that has one."""
    wanted, own = params.grammar, template.reasoning_format
    if tools and wanted and wanted.kind != "json_schema":
        raise RequestError(field, "can't be combined with tools, unless tool_choice is none")
    if tools and params.use_beam_search:
        raise RequestError("tools", "don't go with use_beam_search, unless tool_choice is none")
    ending = prompt[-1].text.rstrip() if isinstance(prompt[-1], TextData) else ""
    is_thinking, is_shaped = ending.endswith(own.opening), bool(wanted or (tools and tools.is_forced))
    starts_turn = not chat.continues_final_message
    header = own.answer_header if starts_turn else ""
    opening, closing = own.opening, own.closing
    if is_shaped or params.thinking_token_budget is not None:
        opening, closing = template.spaced_reasoning_tags
    if wanted and not tools:
        closing += header
    tags: tuple[str, str] | None = ("" if is_thinking else opening, closing)
    if wanted and wanted.kind in ("grammar", "regex") and own.closing in str(wanted.source):
        tags = None  # it shapes the reasoning too
        if is_thinking and own.opening in str(wanted.source):
            prompt = [*prompt, TextData(closing, add_special_tokens=False)]
    elif is_shaped and not is_thinking:
        may_reason = template.own_reasoning_format and starts_turn and not ending.endswith(own.closing)
        tags = tags if may_reason else None

    # Only Harmony's framing needs the parser of calls where there are no tools.
    call_format = template.call_format if tools or own.answer_header else HERMES
    # The parsers must see their tags, which some tokenizers count as special.
    marks = own.opening + own.closing + (call_format.text + HERMES.text if tools else "")
    is_hidden = not template.tokenizer.special_ids.isdisjoint(template.tokenizer.markers_in(marks).values())
    params = replace(
        params,
        reasoning_tags=tags,
        thinking_token_budget=_binding_budget(params) if tags else None,
        skip_special_tokens=params.skip_special_tokens and not is_hidden,
    )
    plan = ReplyPlan(prompt, params, field, tools, call_format, takes_bare_json=True)
    if not tools:
        yield plan
        return
    if template.shows_calls and not template.own_call_format:
        plan = replace(plan, warning=_UNKNOWN_FORMAT)

    def held_to(grammar: Grammar | None, field: str = "tools", has_fallback: bool = False) -> ReplyPlan:
        return replace(plan, params=replace(params, grammar=grammar), field=field, has_fallback=has_fallback)

    if tools.is_forced:  # a format is for content, and forced calls come with none
        yield held_to(call_grammar(tools, template))
    elif wanted:
        grammar = call_grammar(tools, template, (field, wanted), header)
        yield replace(held_to(grammar, f"{field} or tools"), takes_bare_json=False)
    else:
        yield held_to(call_grammar(tools, template), has_fallback=True)
        any_arguments = [Function(each.name, parameters={"type": "object"}) for each in tools.functions]
        yield held_to(call_grammar(replace(tools, functions=any_arguments), template), has_fallback=True)
        yield held_to(None)


def _binding_budget(params: SamplingParams) -> int | None:
    """Watching a budget costs each step a little, so one that can't be spent is dropped."""
    budget, most = params.thinking_token_budget, params.max_tokens
    return None if budget is not None and most is not None and budget >= most else budget
