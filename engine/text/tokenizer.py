"""A model's tokenizer and chat template."""

import inspect
import re
import reprlib
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from transformers.convert_slow_tokenizer import bytes_to_unicode

from radixserve.engine.text.tokenizer_files import load_tokenizer
from radixserve.engine.types.data import Data, ImageData, ImageFile, SizedData, TextData, TokenData
from radixserve.engine.types.errors import ContextLengthError, RequestError, StartupError

if TYPE_CHECKING:  # it needs Pillow, which the engine runs without
    from radixserve.engine.text.content_forms import ContentForms

_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}  # byte-level BPE
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_TEXT_ONLY = "hold an image, but this model is served for text only"
_SLICE_CHARACTERS = 2**16
_TOKENS_PER_CUT = 64  # far more than cutting a text in two can add
_QUICKLY_DECODED_TOKENS = 4096


class ImageSource(Protocol):
    """What a model that takes images adds to its tokenizer."""

    placeholder: str
    margin: str
    chat_template: str | None

    def read(self, files: Sequence[ImageFile], salt: int) -> list[ImageData]: ...


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(
        self,
        folder: Path,
        vocab_size: int,
        chat_template: str | None = None,
        images: ImageSource | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.pretrained = load_tokenizer(folder, trust_remote_code)
        self._backend = self.pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocab_size = vocab_size  # the model's, which may be padded beyond the tokenizer's
        if chat_template is not None:
            self.pretrained.chat_template = _read_template(chat_template)
        elif images and images.chat_template:
            self.pretrained.chat_template = images.chat_template
        self._images = images
        self._added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in self._added.items() if token.special)
        self.special_ids_by_text = {self._added[token_id].content: token_id for token_id in self.special_ids}
        # Tokens that mark structure. To llguidance, and so to a grammar, none of them is text.
        self._markers = {
            token.content: token_id
            for token_id, token in self._added.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        self.marker_ids = frozenset(self._markers.values())
        self.is_byte_level = self._decode_piece("Ã©") == "é"
        self._has_byte_fallback = self._decode_piece("<0x41>") == "A"
        self._cached_bytes = cache(self._token_bytes)

    @property
    def takes_images(self) -> bool:
        return self._images is not None

    @property
    def chat_template(self) -> str | None:
        templates = self.pretrained.chat_template
        return templates.get("default") if isinstance(templates, dict) else templates

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self.encoding(text, add_special_tokens).ids)

    def encoding(self, text: str, add_special_tokens: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError("prompt", f"has a lone surrogate at character {error.start}") from None
        # The batch call is the one that releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding

    def markers_in(self, text: str) -> dict[str, int]:
        return {marker: token_id for marker, token_id in self._markers.items() if marker in text}

    def spell(self, text: str) -> list[int]:
        """The tokens of a short text inside a reply, where SentencePiece adds no space."""
        token_ids: list[int] = []
        markers = self.markers_in(text)
        pattern = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
        for index, piece in enumerate(re.split(f"({pattern})", text) if markers else [text]):
            token_ids += [markers[piece]] if index % 2 else self._spell_plain(piece)
        return token_ids

    def encode_data(self, prompt: Sequence[Data], salt: int = 0) -> list[int]:
        return [token_id for piece in self.tokenize(prompt, salt) for token_id in piece.token_ids]

    def refuse_far_too_long(self, prompt: Sequence[Data], max_tokens: int) -> None:
        """Tokenize a long text in slices, and only until it clearly can't fit. A near miss passes."""
        texts = [piece.text for piece in prompt if isinstance(piece, TextData)]
        if sum(map(len, texts)) <= max(max_tokens, _SLICE_CHARACTERS):
            return
        count = 0
        for text in texts:
            for start in range(0, len(text), _SLICE_CHARACTERS):
                count += len(self.encode(text[start : start + _SLICE_CHARACTERS], False)) - _TOKENS_PER_CUT
                if count > max_tokens:
                    raise ContextLengthError.of("prompt", f"has over {count} tokens", max_tokens)

    def tokenize(self, prompt: Sequence[Data], salt: int = 0) -> list[SizedData]:
        """Give each piece its tokens. That means decoding and preprocessing any images, which is slow."""
        if not self._images and any(isinstance(piece, ImageFile | ImageData) for piece in prompt):
            raise RequestError("messages", _TEXT_ONLY)
        files = [piece for piece in prompt if isinstance(piece, ImageFile)]
        images = iter(self._images.read(files, salt) if self._images else ())
        pieces: list[SizedData] = []
        for piece in prompt:
            if isinstance(piece, TextData):
                pieces.append(TokenData(self._encode_after(pieces, piece)))
            else:
                pieces.append(next(images) if isinstance(piece, ImageFile) else piece)
        return pieces

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        self.check_ids("tokens", token_ids)
        if len(token_ids) > _QUICKLY_DECODED_TOKENS:  # only the batch call releases the GIL
            return str(self._backend.decode_batch([list(token_ids)], skip_special_tokens)[0])
        return str(self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def check_ids(self, field: str, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            if type(token_id) is not int or not 0 <= token_id < self.vocab_size:
                limits = f"token ids must be integers from 0 to {self.vocab_size - 1}"
                raise RequestError(field, f"{limits}, not {reprlib.repr(token_id)}")

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token adds to a text, rather than the tokenizer's own spelling of them."""
        return self._cached_bytes(token_id)

    def join_bytes(self, token_ids: Sequence[int]) -> bytes:
        return b"".join(map(self._cached_bytes, token_ids))

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[Data]:
        """Content is a string or a list of parts, as docs/images.md shows. No image is read yet."""
        if not self.pretrained.chat_template:
            raise RequestError("messages", "this model has no chat template: set chat_template to give one")
        if not messages:
            raise RequestError("messages", "must hold at least one message")
        # These would steer transformers instead of the template, and one of them replaces the template.
        reserved = {"messages", *inspect.signature(self.pretrained.apply_chat_template).parameters}
        if clash := (reserved - {"documents"}) & set(template_kwargs or ()):
            raise RequestError("chat_template_kwargs", f"can't set {', '.join(sorted(clash))}")
        from radixserve.engine.text.message_parts import take_images, with_string

        messages, files = take_images(messages)
        options = {"tools": tools, "add_generation_prompt": add_generation_prompt, **(template_kwargs or {})}
        if continue_final_message:
            options |= {"add_generation_prompt": False, "continue_final_message": True}
        if self._images:
            return self._render_with_images(messages, files, self._images, options)
        if files:
            raise RequestError("messages", _TEXT_ONLY)
        text = self._apply_template([with_string(each, "") for each in messages], options)
        return [TextData(text, add_special_tokens=False)]

    def _render_with_images(
        self,
        messages: Sequence[Mapping[str, Any]],
        files: Sequence[ImageFile],
        images: ImageSource,
        options: Mapping[str, Any],
    ) -> list[Data]:
        from radixserve.engine.text.message_parts import PlaceholderGuard

        guard = PlaceholderGuard(placeholder := images.placeholder)
        messages = [self._content_forms.fit(each, placeholder) for each in guard.hide(messages)]
        text = self._apply_template(messages, guard.hide(options))
        text = text.replace(placeholder, images.margin + placeholder + images.margin)
        first, *rest = map(guard.reveal, text.split(placeholder))
        if len(rest) != len(files):
            raise RequestError(
                "messages", f"the chat template shows {len(rest)} of their {len(files)} images"
            )
        # Templates that were written for a processor may leave BOS to the tokenizer.
        has_bos = self.pretrained.bos_token and first.startswith(self.pretrained.bos_token)
        prompt: list[Data] = [TextData(first, add_special_tokens=not has_bos)]
        for file, text in zip(files, rest, strict=True):
            prompt += [file, TextData(text, add_special_tokens=False)]
        return prompt

    @cached_property
    def _content_forms(self) -> "ContentForms":
        from radixserve.engine.text.content_forms import ContentForms

        return ContentForms(lambda messages: self._apply_template(messages, {}))

    def _apply_template(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        try:
            return str(self.pretrained.apply_chat_template(list(messages), tokenize=False, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError("messages", f"the chat template refused them: {error}") from error

    def _encode_after(self, earlier: Sequence[SizedData], piece: TextData) -> list[int]:
        if self._images and earlier and isinstance(earlier[-1], ImageData):
            # On its own, SentencePiece would give it the space that starts a text.
            token_ids = self.encode(self._images.placeholder + piece.text, add_special_tokens=False)
            return token_ids[
                token_ids.index(self.pretrained.convert_tokens_to_ids(self._images.placeholder)) + 1 :
            ]
        return self.encode(piece.text, piece.add_special_tokens and not any(earlier))

    def _spell_plain(self, text: str) -> list[int]:
        for start in ("", "\n") if text else ():
            token_ids = self.encode(start + text, add_special_tokens=False)
            for first in range(min(3, len(token_ids))):
                if self.join_bytes(token_ids[first:]) == text.encode():
                    return token_ids[first:]
        return self.encode(text, add_special_tokens=False)

    def _token_bytes(self, token_id: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token_id)
        if piece is None:
            return b""
        if token_id in self.special_ids:
            return piece.encode()
        if self.is_byte_level:
            is_spelled = token_id not in self._added and set(piece) <= _BYTE_OF_CHARACTER.keys()
            return bytes(_BYTE_OF_CHARACTER[c] for c in piece) if is_spelled else piece.encode()
        if self._has_byte_fallback and (fallback := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(fallback[1])
        return self._decode_piece(piece).encode()

    def _decode_piece(self, piece: str) -> str:
        if self._backend.decoder is None:
            return f" {piece}"
        # Decoders drop the space that starts a text, so decode the piece in second place.
        return str(self._backend.decoder.decode(["a", piece]))[1:]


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
