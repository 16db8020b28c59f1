"""A GGUF file's vocabulary, as the files of one of transformers' fast tokenizers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from radixserve.engine.types.errors import StartupError

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
_SPACE = "▁"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"


def _words(digits: str, marks: str = "") -> str:
    words = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}{marks}]+"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


class _Splitting(NamedTuple):
    """What the file leaves out, and only names in `tokenizer.ggml.pre`."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # that are in the vocabulary, whatever the merges would make of them
    composes: bool = False  # Unicode's NFC


_SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "phi-2", "granite-docling"), _Splitting((_GPT2,))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(
        ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2"), _Splitting((_words("{1,3}"),), True)
    ),
    **dict.fromkeys(("dbrx", "smaug-bpe", "glm4", "chatglm-bpe"), _Splitting((_words("{1,3}"),))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((_words(""),), composes=True)),
    "qwen35": _Splitting((_words("", r"\p{M}"),), composes=True),
    **dict.fromkeys(("tekken", "pixtral"), _Splitting((_cased_words(""),), True)),
    "gpt-4o": _Splitting((_cased_words("{1,3}", f"{_CONTRACTION}?"),), True),
    "deepseek-v3": _Splitting(
        (
            r"\p{N}{1,3}",
            _CJK,
            rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_BLANKS}",
        )
    ),
}
# A file names one or two tokens that end a reply, and llama.cpp knows the others by their text.
_ENDINGS = (
    *(
        "<|eot_id|>",
        "<|eom_id|>",
        "<|im_end|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<end_of_turn>",
        "<turn|>",
    ),
    *("<|endoftext|>", "<|end_of_text|>", "<|observation|>", "<|tool_response>", "<eos>"),
)


def tokenizer_files(architecture: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """By name, as text or as JSON values. `fields` are those under `tokenizer.`."""
    tokens, kinds = fields["ggml.tokens"], fields.get("ggml.token_type", ())
    is_byte_level = fields["ggml.model"] == "gpt2"
    tokenizer = _byte_level(fields) if is_byte_level else _sentencepiece(fields)
    strips = architecture == "phi3" and not is_byte_level  # the space after a token, which no file records
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                normalized=False,
                special=kind != _USER_DEFINED,
                rstrip=strips and token not in _UNSTRIPPED,
            )
            for token, kind in zip(tokens, kinds, strict=False)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    ids = {name: fields.get(f"ggml.{key}_token_id") for name, key in _NAMED_TOKENS.items()}
    named = {
        f"{name}_token": tokens[index]
        for name, index in ids.items()
        if index is not None and 0 <= index < len(tokens)
    }
    adds_bos = not is_byte_level or fields.get("ggml.pre") in ("llama3", "llama-v3", "llama-bpe", "tekken")
    added = [
        name
        for name, default in (("bos", adds_bos), ("eos", False))
        if fields.get(f"ggml.add_{name}_token", default)
    ]
    marks = [{"id": name, "ids": [ids[name]], "tokens": [named[f"{name}_token"]]} for name in added]
    template = [*["bos"] * ("bos" in added), "$A", *["eos"] * ("eos" in added)]
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=marks)
    templates = {
        "chat_template.jinja": "chat_template",
        "additional_chat_templates/tool_use.jinja": "chat_template.tool_use",
    }
    return {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **named},
        **{name: fields[key] for name, key in templates.items() if key in fields},
    }


def ending_ids(fields: Mapping[str, Any]) -> list[int]:
    pairs = zip(fields["ggml.tokens"], fields.get("ggml.token_type", ()), strict=False)
    found = {token: index for index, (token, kind) in enumerate(pairs) if token in _ENDINGS and kind != 1}
    if "<|return|>" in found:  # in Harmony, this one ends a message and not the reply
        found.pop("<|end|>", None)
    named = (fields.get(f"ggml.{key}_token_id") for key in ("eos", "eot", "eom"))
    return sorted({*found.values(), *(each for each in named if each is not None)})


def _vocabulary(fields: Mapping[str, Any]) -> dict[str, int]:
    return {token: index for index, token in enumerate(fields["ggml.tokens"])}


def _stated_merges(fields: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [
        (merge[: merge.index(" ", 1)], merge[merge.index(" ", 1) + 1 :]) for merge in fields["ggml.merges"]
    ]


def _byte_level(fields: Mapping[str, Any]) -> Any:
    if (splitting := _SPLITTINGS.get(name := fields.get("ggml.pre", "default"))) is None:
        raise StartupError(f"its pre-tokenizer is {name!r}, and not one of {', '.join(_SPLITTINGS)}")
    tokenizer = Tokenizer(
        models.BPE(_vocabulary(fields), _stated_merges(fields), ignore_merges=splitting.takes_whole_words)
    )
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence([*splits, to_bytes]),
        decoders.ByteLevel(),
    )
    return tokenizer


def _sentencepiece(fields: Mapping[str, Any]) -> Any:
    if (kind := fields["ggml.model"]) not in ("llama", "gemma4"):
        raise StartupError(f"its tokenizer is {kind!r}, and not gpt2, llama or gemma4")
    vocabulary = _vocabulary(fields)
    if kind == "gemma4":
        merges = _stated_merges(fields)
    else:  # SentencePiece joins the neighbours that make the token with the best score
        ranked = sorted(vocabulary, key=lambda token: -fields["ggml.scores"][vocabulary[token]])
        cuts = ((token[:cut], token[cut:]) for token in ranked for cut in range(1, len(token)))
        merges = [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
    unknown = fields["ggml.tokens"][fields.get("ggml.unknown_token_id", 0)]
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    adds_space = fields.get("ggml.add_space_prefix", kind == "llama")
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * adds_space, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", left=1)] * adds_space])
    return tokenizer
