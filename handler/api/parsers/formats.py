"""How each family writes tool calls and reasoning. The parser and the grammar both follow these."""

import json
from dataclasses import dataclass, replace

from radixserve.engine.sampling.notations.backend import ArgumentSyntax

NAME, ID = "{name}", "{id}"


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening`, then each one's head, arguments and `tail` between `separator`s, then `closing`.

    Spaces are as the chat template writes them. The grammar insists on that, and the parser doesn't.
    """

    markers: tuple[str, ...]  # at which calls may start
    heads: tuple[str, ...]  # the first is the template's, and the others are what the model also writes
    tail: str = ""
    opening: str = ""
    separator: str | None = ""  # None if a reply has one call at most
    closing: str = ""
    syntax: ArgumentSyntax | None = None  # None for a JSON object
    id_pattern: str = ""
    history_id: str = ""  # the id that a template expects of an earlier call, where ID counts the calls
    framing: tuple[str, ...] = ()  # that is no part of the reply's text
    hint: str = ""  # by which to know a template that can't write calls itself

    @property
    def text(self) -> str:
        """All its fixed text, in which to look for special tokens."""
        pieces = (*self.heads, self.tail, self.opening, self.closing, *self.framing, *(self.syntax or ()))
        return "".join(map(str, pieces))

    @property
    def is_json(self) -> bool:
        """Whether a call is one JSON object, name included."""
        return '"name"' in self.heads[0]

    def spell_name(self, name: str) -> str:
        return json.dumps(name, ensure_ascii=False)[1:-1] if self.is_json else name


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    answer_header: str = ""  # between the closing tag and an answer that is no call
    is_inline: bool = False  # whether the template takes earlier reasoning only as part of the content


_JSON_HEAD = '{"name": "{name}", "arguments": '
_LLAMA_HEADS = ('{"name": "{name}", "parameters": ', '{"type": "function", "name": "{name}", "parameters": ')
_PYTHON_TAG = "<|python_tag|>"
_CHANNELS = ("commentary", "analysis")
_CONTENT_TYPES = (" json", " <|constrain|>json", "")
_FINAL = "<|channel|>final<|message|>"
_DEEPSEEK_MARKER, _DEEPSEEK_CALL, _DEEPSEEK_SEP, _DEEPSEEK_END, _DEEPSEEK_CLOSING = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace("_", "\u2581")
    for name in ("calls_begin", "call_begin", "sep", "call_end", "calls_end")
)


def _json_list(marker: str, space: str = "", closing: str = "", hint: str = "") -> CallFormat:
    return CallFormat((marker,), (_JSON_HEAD,), "}", f"{marker}{space}[", ", ", f"]{closing}", hint=hint)


def _xml(marker: str, closing: str, key_closing: str, value_closing: str) -> CallFormat:
    syntax = ArgumentSyntax("raw", "<parameter=", key_closing, value_closing)
    head = f"{marker}\n<function={NAME}>\n"
    return CallFormat((marker,), (head,), f"</function>\n{closing}", separator="\n", syntax=syntax)


def _glm(space: str) -> CallFormat:
    syntax = ArgumentSyntax("raw", "<arg_key>", f"</arg_key>{space}<arg_value>", f"</arg_value>{space}")
    head = f"<tool_call>{NAME}{space}"
    return CallFormat(("<tool_call>",), (head,), "</tool_call>", separator=space, syntax=syntax)


# Also for models whose templates know no tools. Its parser is tried for every model.
HERMES = CallFormat(("<tool_call>",), (f"<tool_call>\n{_JSON_HEAD}",), "}\n</tool_call>", separator="\n")
LLAMA = CallFormat(
    (_PYTHON_TAG,), (*_LLAMA_HEADS, *(_PYTHON_TAG + head for head in _LLAMA_HEADS)), "}", separator="; "
)
# What any model may start its reply with, having left out its marker.
BARE_JSON = replace(LLAMA, markers=(), heads=(_JSON_HEAD, *_LLAMA_HEADS))

# Where one's first head starts with another's, it comes first.
CALL_FORMATS = {
    "hermes": HERMES,
    "qwen_xml": _xml("<tool_call>", "</tool_call>", ">\n", "\n</parameter>\n"),
    "seed": _xml("<seed:tool_call>", "</seed:tool_call>", ">", "</parameter>\n"),
    "glm_4_5": _glm("\n"),
    "glm_4_7": _glm(""),
    "mistral_v3": _json_list("[TOOL_CALLS]", space=" "),
    "mistral_nemo": _json_list("[TOOL_CALLS]"),
    "mistral_v11": CallFormat(
        ("[TOOL_CALLS]",),
        (f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]", f"[TOOL_CALLS]{NAME}[ARGS]"),
        id_pattern="[a-zA-Z0-9]{9}",
    ),
    "mistral_v13": CallFormat(("[TOOL_CALLS]",), (f"[TOOL_CALLS]{NAME}[ARGS]",)),
    "granite_3": _json_list("<|tool_call|>", hint="<|tool_call|>"),
    "nemotron": _json_list("<TOOLCALL>", closing="</TOOLCALL>"),
    "deepseek_v3": CallFormat(
        (_DEEPSEEK_MARKER,),
        (f"{_DEEPSEEK_CALL}function{_DEEPSEEK_SEP}{NAME}\n```json\n",),
        f"\n```{_DEEPSEEK_END}",
        opening=_DEEPSEEK_MARKER,
        separator="\n",
        closing=_DEEPSEEK_CLOSING,
    ),
    "deepseek_v3_1": CallFormat(
        (_DEEPSEEK_MARKER,),
        (f"{_DEEPSEEK_CALL}{NAME}{_DEEPSEEK_SEP}",),
        _DEEPSEEK_END,
        opening=_DEEPSEEK_MARKER,
        closing=_DEEPSEEK_CLOSING,
    ),
    "kimi": CallFormat(
        ("<|tool_calls_section_begin|>",),
        (f"<|tool_call_begin|>functions.{NAME}:{ID}<|tool_call_argument_begin|>",),
        "<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
        id_pattern="[0-9]{1,5}",
        history_id=f"functions.{NAME}:{ID}",
    ),
    "gemma_4": CallFormat(
        ("<|tool_call>",),
        (f"<|tool_call>call:{NAME}{{",),
        "}<tool_call|>",
        syntax=ArgumentSyntax("quoted", key_closing=":", separator=",", quote='<|"|>', sorts_keys=True),
    ),
    "lfm2": CallFormat(
        ("<|tool_call_start|>",),
        (f"{NAME}(",),
        ")",
        opening="<|tool_call_start|>[",
        separator=", ",
        closing="]<|tool_call_end|>",
        syntax=ArgumentSyntax("python", key_closing="=", separator=", "),
        hint="List of tools: ",
    ),
    "harmony": CallFormat(
        ("to=functions.", *(f"<|channel|>{channel} to=" for channel in _CHANNELS)),
        tuple(
            f"{header}{content_type}<|message|>"
            for channel in _CHANNELS
            for header in (
                f" to=functions.{NAME}<|channel|>{channel}",
                f"<|channel|>{channel} to=functions.{NAME}",
            )
            for content_type in _CONTENT_TYPES
        ),
        separator=None,
        framing=(
            *(f"<|channel|>{channel}<|message|>" for channel in ("final", *_CHANNELS)),
            "<|channel|>final <|constrain|>json<|message|>",
            *("<|start|>assistant ", "<|start|>assistant", "<|end|>", "<|call|>", "<|return|>"),
        ),
    ),
    "llama_3": LLAMA,
}

THINK = ReasoningFormat("<think>", "</think>")
# A template has the first whose opening tag it holds.
REASONING_FORMATS = (
    ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", answer_header=_FINAL),
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]", is_inline=True),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    THINK,
)
