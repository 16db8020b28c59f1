"""Load a model's tokenizer from its files."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from radixserve.engine.types.errors import StartupError

_VOCABULARY_FILES = ("tokenizer.json", "*.model", "vocab.*", "tekken.json")


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """One of transformers' fast tokenizers."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if _needs_mistrals_regex(tokenizer.backend_tokenizer):
            options = {"trust_remote_code": trust_remote_code, "fix_mistral_regex": True}
            tokenizer = AutoTokenizer.from_pretrained(folder, **options)
        # Where it finds no vocabulary, transformers makes one of the special tokens and goes on.
        if tokenizer.backend_tokenizer.get_vocab_size() <= len(tokenizer.added_tokens_decoder) + 1:
            raise ValueError(f"its files hold no vocabulary that {type(tokenizer).__name__} reads")
    except Exception as error:  # a tokenizer's own code may raise anything
        if not any(path for pattern in _VOCABULARY_FILES for path in folder.glob(pattern)):
            advice = "copy tokenizer.json and tokenizer_config.json from the model that it was made from"
            raise StartupError(f"{folder} has no tokenizer files: {advice}") from error
        raise StartupError(f"can't load a fast tokenizer from {folder}: {error}") from error
    drop_vocabulary_copies(tokenizer)
    return tokenizer


def drop_vocabulary_copies(tokenizer: Any) -> None:
    """transformers' own classes keep the lists that they built the backend from, at 400 bytes a token.

    Without them a tokenizer works as before, but Whisper's can't save its vocabulary in the older format.
    """
    if type(tokenizer).__module__.startswith("transformers."):
        for name in ("_vocab", "_vocab_scores", "_merges"):
            vars(tokenizer).pop(name, None)


def _needs_mistrals_regex(backend: Any) -> bool:
    """Some of Mistral's tokenizers were converted with another's rule for splitting text.

    transformers suspects every large vocabulary in an older Mistral checkpoint, though some are borrowed
    from other families. Mistral's own is byte-level, and begins with its special tokens.
    """
    is_suspected = getattr(backend, "fix_mistral_regex", None) is False
    is_byte_level = backend.decoder is not None and backend.decoder.decode(["aĠb"]) == "a b"
    return is_suspected and is_byte_level and 0 in backend.get_added_tokens_decoder()
