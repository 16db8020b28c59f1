"""Tokenizes a text or a pair up to a limit, at a cost that follows the limit and not the text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from radixserve.engine.text.tokenizer import Tokenizer
from radixserve.engine.types.errors import RequestError

_MARGIN = 64  # tokens before a cut in the text, which is far more than the cut can change


class Encoded(NamedTuple):
    token_ids: list[int]
    token_types: list[int]
    was_cut: bool


def encode_within(tokenizer: Tokenizer, texts: Sequence[str], limit: int) -> Encoded:
    """With the special tokens. Of a pair, the longer text is cut first, as in transformers."""
    backend = tokenizer.pretrained.backend_tokenizer
    num_special = backend.num_special_tokens_to_add(len(texts) == 2)
    if (room := limit - num_special) < len(texts):
        raise RequestError("truncate_prompt_tokens", f"leaves no room beside {num_special} special tokens")
    encodings = [_encode_start(tokenizer, text, limit) for text in texts]
    if was_cut := sum(map(len, encodings)) > room:
        *shorter, longest = sorted(encodings, key=len)
        for each in shorter:
            each.truncate(room // 2)
        longest.truncate(room - sum(map(len, shorter)))
    whole = backend.post_process(*encodings)
    return Encoded(whole.ids, whole.type_ids, was_cut)


def _encode_start(tokenizer: Tokenizer, text: str, count: int) -> Any:
    size = 6 * (count + _MARGIN)
    while len(encoding := tokenizer.encoding(text[:size], False)) < count + _MARGIN and size < len(text):
        size *= 4
    return encoding
