"""A model's tokenizer and chat template."""

import inspect
import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from radixserve.engine.data import Data, TextData
from radixserve.engine.errors import RequestError, StartupError

# Byte-level BPE spells a printable byte as itself, and the others with characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path, vocab_size: int, chat_template: str | None = None) -> None:
        try:
            self.pretrained: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self.pretrained.backend_tokenizer
        except Exception as error:
            raise StartupError(f"can't load a fast tokenizer from {folder}: {error}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocab_size = vocab_size  # the model's, which may be padded beyond the tokenizer's
        if chat_template is not None:
            self.pretrained.chat_template = _read_template(chat_template)
        self._added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in self._added.items() if token.special)
        self._decoder_name = repr(self._backend.decoder)
        self._bytes: dict[int, bytes] = {}

    @property
    def chat_template(self) -> str | None:
        templates = self.pretrained.chat_template
        return templates.get("default") if isinstance(templates, dict) else templates

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError("prompt", f"has a lone surrogate at character {error.start}") from None
        # The batch call is the one that releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_data(self, prompt: Sequence[Data]) -> list[int]:
        token_ids: list[int] = []
        for piece in prompt:
            if isinstance(piece, TextData):
                token_ids += self.encode(piece.text, piece.add_special_tokens and not token_ids)
            else:
                token_ids += piece.token_ids
        return token_ids

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        self.check_ids("tokens", token_ids)
        return str(self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def check_ids(self, field: str, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            if type(token_id) is not int or not 0 <= token_id < self.vocab_size:
                limits = f"token ids must be integers from 0 to {self.vocab_size - 1}"
                raise RequestError(field, f"{limits}, not {reprlib.repr(token_id)}")

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token adds to a text, rather than the tokenizer's own spelling of them."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def join_bytes(self, token_ids: Sequence[int]) -> bytes:
        return b"".join(map(self.token_bytes, token_ids))

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Data]:
        if not self.pretrained.chat_template:
            raise RequestError("messages", "this model has no chat template: set chat_template to give one")
        if not messages:
            raise RequestError("messages", "must hold at least one message")
        # These would steer transformers instead of the template, and one of them replaces the template.
        reserved = {"messages", *inspect.signature(self.pretrained.apply_chat_template).parameters}
        if clash := (reserved - {"documents"}) & set(template_kwargs or ()):
            raise RequestError("chat_template_kwargs", f"can't set {', '.join(sorted(clash))}")
        try:
            text = self.pretrained.apply_chat_template(
                list(messages),
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **(template_kwargs or {}),
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError("messages", f"the chat template refused them: {error}") from error
        return [TextData(text, add_special_tokens=False)]

    def _spell(self, token_id: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token_id)
        if piece is None:
            return b""
        if token_id in self.special_ids:
            return piece.encode()
        if "ByteLevel" in self._decoder_name:
            is_spelled = token_id not in self._added and set(piece) <= _BYTE_OF_CHARACTER.keys()
            return bytes(_BYTE_OF_CHARACTER[c] for c in piece) if is_spelled else piece.encode()
        if "ByteFallback" in self._decoder_name and (fallback := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(fallback[1])
        if self._backend.decoder is None:
            return f" {piece}".encode()
        # Decoders drop the space that starts a text, so decode the piece in second place.
        return str(self._backend.decoder.decode(["a", piece]))[1:].encode()


def _read_template(setting: str) -> str:
    """The setting is a Jinja template, or the path of a file that holds one."""
    import jinja2
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        source = setting if "{{" in setting or "{%" in setting else Path(setting).read_text("utf-8-sig")
        render_jinja_template([], chat_template=source)  # with no conversations, this only compiles it
    except (OSError, UnicodeError, jinja2.TemplateSyntaxError) as error:
        raise StartupError(f"setting chat_template: {error}") from error
    return source
