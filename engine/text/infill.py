"""Prompts for fill-in-the-middle, in the tokens that a model was trained with."""

from typing import NamedTuple

from radixserve.engine.text.tokenizer import Tokenizer

_PREFIX, _SUFFIX = "{0}", "{1}"
_DEEPSEEK = [f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end")]
_LAYOUTS = (
    ("<|fim_prefix|>", _PREFIX, "<|fim_suffix|>", _SUFFIX, "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", _PREFIX, "<fim_suffix>", _SUFFIX, "<fim_middle>"),  # StarCoder, Granite 3
    (_DEEPSEEK[0], _PREFIX, _DEEPSEEK[1], _SUFFIX, _DEEPSEEK[2]),
    ("<|code_prefix|>", _PREFIX, "<|code_suffix|>", _SUFFIX, "<|code_middle|>"),  # GLM
    ("[SUFFIX]", _SUFFIX, "[PREFIX]", _PREFIX),  # Codestral
)
# What follows a middle in training, where a chat model's end of sequence doesn't.
_ENDINGS = "<|endoftext|><|fim_pad|><fim_pad><|file_sep|><file_sep><|file_separator|>"


class Infill(NamedTuple):
    layout: str
    ending_ids: list[int]

    def prompt(self, prefix: str, suffix: str) -> str:
        return self.layout.format(prefix, suffix)


def find_infill(tokenizer: Tokenizer) -> Infill | None:
    for parts in _LAYOUTS:
        layout = "".join(parts)
        if tokenizer.markers_in(layout).keys() >= set(parts) - {_PREFIX, _SUFFIX}:
            return Infill(layout, sorted(tokenizer.markers_in(layout + _ENDINGS).values()))
    return None
