"""The grammar that holds tool calls to the model's own format, and their arguments to their schemas."""

from collections.abc import Iterator

from radixserve.engine.sampling.grammar import Arguments, CallGrammar
from radixserve.engine.sampling.notations.lark_writer import write_literal
from radixserve.engine.types.params import Grammar
from radixserve.handler.api.core.template import ChatTemplate
from radixserve.handler.api.core.tools import CUSTOM_INPUT, CustomTool, Function, ToolPolicy
from radixserve.handler.api.parsers.formats import BARE_JSON, ID, NAME, CallFormat

MAX_FORCED_CALLS = 16  # a weak model would otherwise repeat a call until the context is full

_PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def call_grammar(
    policy: ToolPolicy, template: ChatTemplate, answer: tuple[str, Grammar] | None = None, header: str = ""
) -> CallGrammar:
    """Calls that aren't forced take over at a marker, unless the other choice is an `answer` with a shape.

    That is given with its field, and comes after `header`.
    """
    own = template.call_format
    schemas: dict[str, Grammar] = {
        f"the parameters of {each.name!r}": _arguments(each, own, policy.is_forced)
        for each in policy.functions
    }
    writer = _Writer(policy, template.tokenizer.markers_in(own.text + header))
    if policy.is_forced:
        start = writer.calls(own, own.heads[:1], MAX_FORCED_CALLS)
        return CallGrammar("grammar", writer.lark(start), schemas=schemas, checks_stops=False)
    if answer:
        # The lexer couldn't tell a call without a marker from an answer that is an object.
        heads = tuple(head for head in own.heads if own.opening or not head.startswith("{"))
        start = (
            f"{writer.calls(own, heads[:1], MAX_FORCED_CALLS)} | {writer.text(header)} @schema_{len(schemas)}"
        )
        return CallGrammar("grammar", writer.lark(start), schemas=schemas | dict([answer]))
    start, leading = writer.calls(own, tuple(head.lstrip() for head in own.heads)), []
    if own.is_json:
        bare_heads = tuple(head for head in BARE_JSON.heads if own.opening or head not in own.heads)
        start += f" | {writer.calls(BARE_JSON, bare_heads)}"
        names = [own.spell_name(each.name) for each in policy.functions]
        leading = [head.replace(NAME, name) for head in BARE_JSON.heads for name in names]
    return CallGrammar(
        "grammar", writer.lark(start), schemas=schemas, triggers=own.markers, leading_triggers=tuple(leading)
    )


class _Writer:
    def __init__(self, policy: ToolPolicy, token_ids: dict[str, int]) -> None:
        self._policy = policy
        self._token_ids = token_ids
        self._rules: list[str] = []

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def text(self, text: str) -> str:
        return write_literal(text, self._token_ids)

    def calls(self, form: CallFormat, heads: tuple[str, ...], most: int | None = None) -> str:
        call = self._define(f"({' | '.join(self._each_call(form, heads))}) {self.text(form.tail)}")
        more = ""
        if self._policy.allows_several and form.separator is not None:
            separator = self.text(form.separator)
            more = f"({separator} {call})" + ("*" if most is None else f"{{0,{most - 1}}}")
            if form.separator.isspace() and not form.closing:  # some templates put it after every call
                more += f" {separator}?"
        return f"{self.text(form.opening)} {call} {more} {self.text(form.closing)}"

    def _each_call(self, form: CallFormat, heads: tuple[str, ...]) -> Iterator[str]:
        """Heads that start alike list the names once."""
        endings: dict[str, list[str]] = {}
        for before, _, after in (head.partition(NAME) for head in heads):
            endings.setdefault(before, []).append(
                f" /{form.id_pattern}/ ".join(map(self.text, after.split(ID)))
            )
        for before, afters in endings.items():
            ending = self._define(" | ".join(afters))
            named = (
                f"{write_literal(form.spell_name(each.name), {})} {ending} @schema_{index}"
                for index, each in enumerate(self._policy.functions)
            )
            yield f"{self.text(before)} ({' | '.join(named)})"

    def _define(self, body: str) -> str:
        self._rules.append(f"part_{len(self._rules)}: {body}")
        return f"part_{len(self._rules) - 1}"


def _arguments(function: Function, form: CallFormat, is_forced: bool) -> Arguments:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    # An object that declares no keys takes any, but a function that declares no arguments takes none.
    if (
        schema.get("properties") == {}
        and schema.keys() <= _PLAIN_OBJECT_KEYWORDS
        and not schema.get("required")
    ):
        schema["additionalProperties"] = False
    lark = {}
    if isinstance(function, CustomTool) and (grammar := function.grammar):
        pattern = {"pattern": f"^(?:{grammar.source})$"} if grammar.kind == "regex" else {}
        schema["properties"] = {CUSTOM_INPUT: {"type": "string", **pattern}}
        lark = {} if pattern else {CUSTOM_INPUT: grammar.source}
    # A tool that may never be called is no reason to refuse a request.
    strict = bool(function.strict) and is_forced
    return Arguments("json_schema", schema, strict, form.syntax, lark, is_optional=not is_forced)
